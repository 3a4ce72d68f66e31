"""The connection to the Docker engine, and what kind of engine it is."""

import os
import re
import socket
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import docker
from docker.context import ContextAPI
from docker.errors import APIError, DockerException

from trainmatrix.base.errors import MachineryError, NoEngineError
from trainmatrix.base.secrets import mask_urls

IMAGE_LABEL = "trainmatrix.image"

_CONTAINERD_SOCKETS = ("/run/containerd/containerd.sock", "/var/run/containerd/containerd.sock")
_CONTAINERD_SETTINGS = Path("/etc/containerd/config.toml")


@dataclass(frozen=True, kw_only=True)
class Engine:
    api: docker.APIClient
    address: str
    # The name of the Docker context, which is also that of the engine's own builder.
    context: str
    version: str
    memory: int
    rootless: bool
    # Whether a path here is the same path there. Not so for a remote engine, Docker Desktop, or from a container.
    shares_files: bool
    cdi_devices: frozenset[str]
    has_nvidia_runtime: bool
    podman: bool
    selinux: bool
    # The folder that holds the images' layers.
    image_store: Path

    @property
    def command(self) -> list[str]:
        """The client that builds, pulls and attaches. Podman has no BuildKit for Docker's client to use."""
        return ["podman", "--url", self.address] if self.podman else ["docker"]

    @property
    def environ(self) -> dict[str, str]:
        return dict(os.environ)

    @property
    def limits(self) -> list[str]:
        return []

    def inspect(self, name: str) -> dict[str, Any] | None:
        with asking(f"look up the image {name}"):
            try:
                return self.api.inspect_image(name)  # type: ignore[no-untyped-call]
            except APIError as error:
                # A name that no image could have is a 400.
                if error.status_code not in (400, 404):
                    raise
                return None

    @property
    def drops_gpus(self) -> bool:
        """Before 5.4, Podman's Docker API ignores a request for GPUs, and starts the container without them."""
        return self.podman and [int(number) for number in re.findall(r"\d+", self.version)] < [5, 4]


def connect() -> Engine:
    address, context = _address()
    place, scheme = mask_urls(address), urlsplit(address).scheme
    if scheme == "ssh":
        raise MachineryError(
            f"the Docker engine at {place} is reached over ssh, which trainmatrix does not support; "
            "run trainmatrix on that machine, or use --runtime venv on this one"
        )
    try:
        api = docker.from_env(timeout=10, max_pool_size=64).api
        info, version = api.info(), api.version()
    except (DockerException, OSError) as error:
        if "unix" not in scheme:
            raise MachineryError(
                f"the remote Docker engine at {place} does not answer; start it, or use --runtime venv to run here"
            ) from error
        if any(map(_is_denied, (path := Path(urlsplit(address).path), path.parent))):
            raise NoEngineError(f"no permission to use the Docker engine at {place}; join the docker group") from error
        raise NoEngineError(f"no Docker engine answers at {place}; start one, or use --runtime venv") from error
    if info.get("OSType", "linux") != "linux":
        raise NoEngineError("the Docker engine does not run Linux containers; switch it, or use --runtime venv")
    api.timeout = 120
    data_root = Path(info.get("DockerRootDir") or "/var/lib/docker")
    security = ",".join(info.get("SecurityOptions") or ()).split(",")
    return Engine(
        api=api,
        address=address,
        context=context,
        version=version.get("Version", ""),
        memory=info.get("MemTotal", 0),
        rootless="name=rootless" in security,
        shares_files=info.get("Name") == socket.gethostname() and os.path.exists(data_root),
        cdi_devices=frozenset(device.get("ID", "") for device in info.get("DiscoveredDevices") or ()),
        has_nvidia_runtime="nvidia" in (info.get("Runtimes") or {}),
        podman=any("Podman" in part.get("Name", "") for part in version.get("Components") or ()),
        selinux="name=selinux" in security,
        image_store=_image_store(info, data_root),
    )


def _is_denied(path: Path) -> bool:
    return os.path.exists(path) and not os.access(path, os.X_OK if os.path.isdir(path) else os.W_OK)


def _address() -> tuple[str, str]:
    """Where Docker's own client would look for the engine, and the name of that context."""
    if host := os.environ.get("DOCKER_HOST"):
        return host, "default"
    try:
        context = ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT") or None)
    except (DockerException, ValueError) as error:
        raise MachineryError(f"Docker's context cannot be read: {error}; see `docker context ls`") from error
    if context is None or not context.Host:
        raise NoEngineError("the chosen Docker context does not exist; see `docker context ls`")
    return context.Host.removeprefix("http+"), context.Name


def _image_store(info: dict[str, Any], data_root: Path) -> Path:
    """A new Docker 29 leaves its images to the system's containerd, whose folder does not follow the data-root."""
    snapshots = ["driver-type", "io.containerd.snapshotter.v1"] in (info.get("DriverStatus") or ())
    if not snapshots or (info.get("Containerd") or {}).get("Address") not in _CONTAINERD_SOCKETS:
        return data_root
    with suppress(OSError, ValueError, KeyError):
        return Path(tomllib.loads(_CONTAINERD_SETTINGS.read_text())["root"])
    return Path("/var/lib/containerd")


@contextmanager
def asking(what: str) -> Iterator[None]:
    """Turn the SDK's errors into ours. `what` completes the sentence "the Docker engine could not ..."."""
    try:
        yield
    except APIError as error:
        reason = str(error.explanation or error)
        if "could not select device driver" in reason or "unresolvable CDI" in reason:
            reason += "; install the NVIDIA Container Toolkit and restart the engine, or use --runtime venv"
        raise MachineryError(f"the Docker engine could not {what}: {reason}") from error
    except (DockerException, OSError) as error:
        raise MachineryError(f"the Docker engine stopped answering, and could not {what}") from error
