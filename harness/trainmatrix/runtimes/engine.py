"""The connection to the Docker engine, and the labels by which this tool knows what it made."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import docker
import psutil
from docker.errors import APIError, DockerException, ImageNotFound

from trainmatrix.errors import MachineryError
from trainmatrix.runtimes.tools import without_credentials

IMAGE_LABEL = "trainmatrix.image"
RUN_LABEL = "trainmatrix.run"
OWNER_LABEL = "trainmatrix.owner"


@dataclass(frozen=True, kw_only=True)
class Engine:
    api: docker.APIClient
    version: str
    memory: int
    rootless: bool
    # Whether a path here is the same path there. Not so for a remote engine, Docker Desktop, or from a container.
    shares_files: bool
    cdi_devices: frozenset[str]
    has_nvidia_runtime: bool
    podman: bool
    data_root: Path


class NoEngineError(MachineryError):
    """No engine answers."""


def connect() -> Engine:
    try:
        api = docker.from_env(timeout=10, max_pool_size=64).api
        info, version = api.info(), api.version()
    except (DockerException, OSError) as error:
        place = without_credentials(os.environ.get("DOCKER_HOST") or "the default socket")
        if "Permission denied" in str(error):
            raise NoEngineError(f"no permission to use the Docker engine at {place}; join the docker group") from error
        raise NoEngineError(f"no Docker engine answers at {place}; start one, or use --runtime venv") from error
    if info.get("OSType", "linux") != "linux":
        raise NoEngineError("the Docker engine does not run Linux containers; switch it, or use --runtime venv")
    api.timeout = 120
    data_root = Path(info.get("DockerRootDir") or "/var/lib/docker")
    return Engine(
        api=api,
        version=version.get("Version", ""),
        memory=info.get("MemTotal", 0),
        rootless=any("rootless" in option for option in info.get("SecurityOptions") or ()),
        shares_files=info.get("Name") == socket.gethostname() and os.path.exists(data_root),
        cdi_devices=frozenset(device.get("ID", "") for device in info.get("DiscoveredDevices") or ()),
        has_nvidia_runtime="nvidia" in (info.get("Runtimes") or {}),
        podman=any("Podman" in part.get("Name", "") for part in version.get("Components") or ()),
        data_root=data_root,
    )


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


def inspect_image(engine: Engine, name: str) -> dict[str, Any] | None:
    with asking(f"look up the image {name}"):
        try:
            return engine.api.inspect_image(name)  # type: ignore[no-untyped-call]
        except ImageNotFound:
            return None


def image_variables(image: dict[str, Any]) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in (image.get("Config") or {}).get("Env") or ())


def owner() -> str:
    """This process, in a form that another one can check."""
    return f"{_process_space()}|{os.getpid()}"


def owner_lives(label: str) -> bool | None:
    """None if it cannot be seen from here."""
    space, _, pid = label.rpartition("|")
    return psutil.pid_exists(int(pid)) if space == _process_space() and pid.isdigit() else None


def _process_space() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()
