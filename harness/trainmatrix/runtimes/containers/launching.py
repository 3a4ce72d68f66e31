"""Creating a Docker container: how it is confined, how folders get into it, and who removes it.

A folder is mounted read-only where it can be. It is copied where the container's user could not read it (mode 700),
where it has a link that leads outside, under SELinux, and where the engine sees other files than this process does.
"""

import io
import os
import socket
import stat
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil
from docker.errors import DockerException
from docker.types import DeviceRequest, LogConfig, Mount, Ulimit

from trainmatrix.base.errors import MachineryError
from trainmatrix.runtimes.containers.engine import Engine, asking
from trainmatrix.runtimes.containers.specs import CDI_KIND, HOSTNAME, HOSTS, OPERATORS, ContainerSpec, can_mount, walk

RUN_LABEL = "trainmatrix.run"
OWNER_LABEL = "trainmatrix.owner"

_REMOVAL_SECONDS = 3.0
# A container whose owner cannot be seen from here is left this long to be started.
_STARTING_SECONDS = 600

_CHUNK = 1 << 20


def owner() -> str:
    """This process, in a form that another one can check."""
    return f"{_process_space()}|{os.getpid()}"


def owner_lives(label: str) -> bool | None:
    """Whether the process in an owner label is alive, or None if it is on another machine or in a container."""
    space, _, pid = label.rpartition("|")
    return psutil.pid_exists(int(pid)) if space == _process_space() and pid.isdigit() else None


def _process_space() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()


def shared_memory(memory: int) -> int:
    """A ceiling, not a reservation. Docker's own 64 MB is too little for NCCL, data loaders and Ray."""
    return max(memory // 2, 1 << 30)


def gpu_requests(engine: Engine, gpus: Sequence[str]) -> list[DeviceRequest]:
    if not gpus:
        return []
    names = [f"{CDI_KIND}={uuid}" for uuid in gpus]
    if engine.podman or engine.cdi_devices.issuperset(names):
        return [DeviceRequest(driver="cdi", device_ids=names)]
    return [DeviceRequest(driver="nvidia", device_ids=list(gpus), capabilities=[["gpu", "compute", "utility"]])]


def host_config(engine: Engine, spec: ContainerSpec, mounted: Mapping[str, Path]) -> dict[str, Any]:
    return engine.api.create_host_config(
        auto_remove=True,
        init=True,
        network_mode="host" if spec.spans else "none",
        extra_hosts=None if spec.spans else HOSTS,
        devices=[f"{device}:{device}:rw" for device in spec.infiniband()] or None,
        cap_drop=["ALL"],
        cap_add=["DAC_OVERRIDE"] if spec.has_own_files else None,
        group_add=spec.groups(rootless=engine.rootless) or None,
        # SELinux's policy for containers denies NVIDIA's device files, and the user's own files.
        security_opt=[
            "no-new-privileges",
            *(["label=disable"] if engine.selinux and (spec.gpus or spec.spans or spec.mounts) else []),
        ],
        shm_size=shared_memory(engine.memory),
        mounts=[
            *(Mount(target, str(path.resolve()), type="bind", read_only=True) for target, path in mounted.items()),
            *([Mount(str(spec.shared), str(spec.shared.resolve()), type="bind")] if spec.shared else []),
            *([Mount(OPERATORS, spec.operators, type="volume")] if spec.operators else []),
        ],
        device_requests=gpu_requests(engine, spec.gpus) or None,
        # NCCL, InfiniBand and offloading pin memory. A rootless engine may not raise the limit.
        ulimits=[Ulimit(name="memlock", soft=-1, hard=-1)] if spec.gpus and not engine.rootless else None,
        # The worker's output is the protocol, which the engine need not also write to disk.
        log_config=LogConfig(type="none"),
    )


def variables(engine: Engine, spec: ContainerSpec) -> dict[str, str]:
    by_hook = any(request.driver == "nvidia" for request in gpu_requests(engine, spec.gpus))
    return {
        **spec.variables(),
        # NVIDIA's images say "all", which an engine whose default runtime is NVIDIA's would obey.
        "NVIDIA_VISIBLE_DEVICES": ",".join(spec.gpus) if by_hook else "void",
    }


@contextmanager
def created(engine: Engine, spec: ContainerSpec, check: Callable[[], None] = lambda: None) -> Iterator[str]:
    """The id of a container that is ready to start. Its input closes permanently when the first client leaves.

    `check` is called throughout the copying of folders, and may raise to cancel it.
    """
    mounted = {target: path for target, path in spec.folders.items() if _can_mount(engine, path)}
    copied = {target: path for target, path in spec.folders.items() if target not in mounted}
    (mounted if engine.shares_files else copied).update(
        {str(path): path for path in spec.mounts if path != spec.shared}
    )
    check()
    with asking("create a container"):
        container: str = engine.api.create_container(
            spec.image,
            list(spec.command[1:]),
            entrypoint=list(spec.command[:1]),
            healthcheck={"test": ["NONE"]},
            hostname=None if spec.spans else HOSTNAME,
            user=spec.user(rootless=engine.rootless),
            working_dir=spec.workdir,
            environment=variables(engine, spec),
            labels={RUN_LABEL: spec.run, OWNER_LABEL: owner()},
            stdin_open=True,
            tty=spec.tty,
            host_config=host_config(engine, spec, mounted),
            use_config_proxy=False,
        )["Id"]
    try:
        if spec.operators:
            with asking("prepare the volume for compiled operators"):
                engine.api.put_archive(container, "/", _writable_folder(OPERATORS))
        if copied:
            with archive(copied, check) as chunks, asking("copy the sources into a container"):
                engine.api.put_archive(container, "/", chunks)
        yield container
    finally:
        remove(engine, container)


def _writable_folder(path: str) -> bytes:
    """A tar file that opens a folder to every user. A new volume belongs to root, which the container is not."""
    entry = tarfile.TarInfo(path.removeprefix("/"))
    entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        tar.addfile(entry)
    return packed.getvalue()


def _can_mount(engine: Engine, folder: Path) -> bool:
    # Under SELinux a container can read a mount only if the user's files are labelled anew, which a copy spares them.
    if engine.selinux or not engine.shares_files:
        return False
    # Podman splits a mount's options at commas, even inside its path.
    return not (engine.podman and "," in str(folder.resolve())) and can_mount(folder)


class Containers:
    """The containers of one run. A started one removes itself when the run ends, and `close` handles the others."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._closed = False
        self._open = 0
        self._changed = threading.Condition()

    @contextmanager
    def created(self, spec: ContainerSpec) -> Iterator[str]:
        with self._changed:
            self._open += 1
        try:
            with created(self._engine, spec, self._check) as container:
                yield container
        finally:
            with self._changed:
                self._open -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Make the threads that are still filling a container give up, and wait until they have removed it."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._open, _REMOVAL_SECONDS)

    def _check(self) -> None:
        if self._closed:
            raise MachineryError("the run ended before its container was ready")


def remove(engine: Engine, container: str) -> None:
    """Ignores a container that is gone. Without the engine, a started one removes itself when its input closes."""
    with suppress(DockerException, OSError):
        engine.api.remove_container(container, force=True, v=True)


@contextmanager
def archive(folders: Mapping[str, Path], check: Callable[[], None]) -> Iterator[Iterator[bytes]]:
    """The chunks of a tar file that holds each folder at its path in the container, owned by root and read-only.

    `check` is called for each block that is written or read, and may raise to cancel the copy.
    """
    with tempfile.TemporaryFile() as file:
        try:
            with tarfile.open(fileobj=_CheckedWriter(file, check), mode="w|", dereference=True) as tar:
                for target, folder in folders.items():
                    for path in walk(folder) if folder.is_dir() else [folder]:
                        tar.add(path, Path(target, path.relative_to(folder)), recursive=False, filter=_read_only)
        except OSError as error:
            raise MachineryError(f"cannot copy {error.filename} into the container: {error.strerror}") from error
        file.seek(0)
        yield _chunks(file, check)


class _CheckedWriter(io.RawIOBase):
    def __init__(self, file: IO[bytes], check: Callable[[], None]) -> None:
        self._file, self._check = file, check

    def write(self, block: Any) -> int:
        self._check()
        return self._file.write(block)


def _chunks(file: IO[bytes], check: Callable[[], None]) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK):
        check()
        yield chunk


def _read_only(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = "root"
    entry.mode = 0o555 if entry.isdir() or entry.mode & stat.S_IXUSR else 0o444
    return entry


def orphaned_containers(engine: Engine, **filters: str) -> Iterator[str]:
    """The ids of this tool's containers whose trainmatrix has gone."""
    with asking("list its containers"):
        containers = engine.api.containers(all=True, filters={"label": OWNER_LABEL, **filters})
    for container in containers:
        lives = owner_lives(container["Labels"][OWNER_LABEL])
        never_started = container["State"] != "running" and time.time() - container["Created"] > _STARTING_SECONDS
        if lives is False or (lives is None and never_started):
            yield container["Id"]
