"""One container: how it is confined, and what it is given."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docker.errors import DockerException
from docker.types import DeviceRequest, LogConfig, Mount, Ulimit

from trainmatrix.runtimes.engine import OWNER_LABEL, RUN_LABEL, Engine, asking, owner
from trainmatrix.runtimes.mounts import archive, can_mount

# Made by images/Dockerfile.
USER = "10001:10001"
BIN = "/opt/venv/bin"

_HOSTNAME = "trainmatrix"
# The second entry is the form in which c10d looks its peers up, with a warning each time that it fails.
_HOSTS = [f"{_HOSTNAME}:127.0.0.1", "localhost:::ffff:127.0.0.1"]
_CDI_KIND = "nvidia.com/gpu"


@dataclass(frozen=True, kw_only=True)
class ContainerSpec:
    """`folders` maps a path in the container to the folder of this machine that appears there."""

    image: str
    command: Sequence[str]
    run: str
    folders: Mapping[str, Path]
    workdir: str = "/"
    env: Mapping[str, str]
    gpus: Sequence[str] = ()
    tty: bool = False


def shared_memory(engine: Engine) -> int:
    """A ceiling, not a reservation. Docker's own 64 MB is too little for NCCL, data loaders and Ray."""
    return max(engine.memory // 2, 1 << 30)


def gpu_requests(engine: Engine, gpus: Sequence[str]) -> list[DeviceRequest]:
    if not gpus:
        return []
    names = [f"{_CDI_KIND}={uuid}" for uuid in gpus]
    if engine.podman or engine.cdi_devices.issuperset(names):
        return [DeviceRequest(driver="cdi", device_ids=names)]
    return [DeviceRequest(driver="nvidia", device_ids=list(gpus), capabilities=[["gpu", "compute", "utility"]])]


def host_config(engine: Engine, spec: ContainerSpec, mounted: Mapping[str, Path]) -> dict[str, Any]:
    return engine.api.create_host_config(
        auto_remove=True,
        init=True,
        network_mode="none",
        extra_hosts=_HOSTS,
        cap_drop=["ALL"],
        security_opt=["no-new-privileges"],
        shm_size=shared_memory(engine),
        mounts=[Mount(target, str(path.resolve()), type="bind", read_only=True) for target, path in mounted.items()],
        device_requests=gpu_requests(engine, spec.gpus) or None,
        # NCCL and offloading pin memory. A rootless engine may not raise the limit.
        ulimits=[Ulimit(name="memlock", soft=-1, hard=-1)] if spec.gpus and not engine.rootless else None,
        # The worker's output is the protocol, which the engine need not also write to disk.
        log_config=LogConfig(type="none"),
    )


def variables(engine: Engine, spec: ContainerSpec) -> dict[str, str]:
    by_hook = any(request.driver == "nvidia" for request in gpu_requests(engine, spec.gpus))
    return {
        "HOME": "/home/trainmatrix",
        "USER": "trainmatrix",
        "LOGNAME": "trainmatrix",
        **spec.env,
        # NVIDIA's images say "all", which an engine whose default runtime is NVIDIA's would obey.
        "NVIDIA_VISIBLE_DEVICES": ",".join(spec.gpus) if by_hook else "void",
    }


@contextmanager
def created(engine: Engine, spec: ContainerSpec) -> Iterator[str]:
    """The id of a container that is ready to start. Its input closes for good when the first client leaves."""
    mounted = {target: path for target, path in spec.folders.items() if engine.shares_files and can_mount(path)}
    copied = {target: path for target, path in spec.folders.items() if target not in mounted}
    with asking("create a container"):
        container: str = engine.api.create_container(
            spec.image,
            list(spec.command),
            hostname=_HOSTNAME,
            user=USER,
            working_dir=spec.workdir,
            environment=variables(engine, spec),
            labels={RUN_LABEL: spec.run, OWNER_LABEL: owner()},
            stdin_open=True,
            tty=spec.tty,
            host_config=host_config(engine, spec, mounted),
            use_config_proxy=False,
        )["Id"]
    try:
        if copied:
            with archive(copied) as file, asking("copy the sources into a container"):
                engine.api.put_archive(container, "/", file)
        yield container
    finally:
        remove(engine, container)


def remove(engine: Engine, container: str) -> None:
    """Quiet if it is gone or going, and if the engine is: then its end of input removes it."""
    with suppress(DockerException, OSError):
        engine.api.remove_container(container, force=True, v=True)
