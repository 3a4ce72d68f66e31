"""What a container is asked to be, in terms that Docker, Podman and Apptainer share."""

import csv
import io
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from trainmatrix.base.errors import MachineryError
from trainmatrix.base.files import walk_sources
from trainmatrix.runtimes.interface import WorkerProcess

# Made by images/Dockerfile.
USER = "10001:10001"
BIN = "/opt/venv/bin"

OPERATORS = "/trainmatrix-operators"

HOSTNAME = "trainmatrix"
# The second entry is the form in which c10d looks its peers up, with a warning each time that it fails.
HOSTS = [f"{HOSTNAME}:127.0.0.1", "localhost:::ffff:127.0.0.1"]
CDI_KIND = "nvidia.com/gpu"
INFINIBAND = Path("/dev/infiniband")

_TOOLKIT_LIBRARIES = re.compile(r"/usr/local/cuda[^/]*/(lib64|targets/[^/]+/lib)/?")
_NOT_COPIED = ("__pycache__", ".git", ".nox")


@dataclass(frozen=True, kw_only=True)
class ContainerImage:
    tag: str
    id: str
    variables: Mapping[str, str]
    built: bool = False
    entrypoint: Sequence[str] = ()
    command: Sequence[str] = ()
    # For Apptainer: the SIF or the sandbox.
    file: str = ""

    @classmethod
    def of(cls, tag: str, inspected: Mapping[str, Any], *, built: bool = False) -> "ContainerImage":
        entrypoint, command = (
            [*filter(None, (inspected.get("Config") or {}).get(key) or ())] for key in ("Entrypoint", "Cmd")
        )
        named = f"sha256:{inspected['Id'].removeprefix('sha256:')}"
        return cls(
            tag=tag, id=named, variables=image_variables(inspected), built=built, entrypoint=entrypoint, command=command
        )


def image_variables(image: Mapping[str, Any]) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in (image.get("Config") or {}).get("Env") or ())


@dataclass(frozen=True, kw_only=True)
class ContainerSpec:
    """`folders` maps a path in the container to the folder of this machine that appears there, or a copy of it."""

    image: str
    command: Sequence[str]
    run: str
    folders: Mapping[str, Path]
    # Paths that appear at the same place. They may be large, and are not looked into.
    mounts: Sequence[Path] = ()
    # None for the image's own.
    workdir: str | None = None
    env: Mapping[str, str]
    gpus: Sequence[str] = ()
    tty: bool = False
    # Whether the image is the user's. It then keeps its own user and home.
    foreign: bool = False
    # Whether its cells span nodes. It then has this machine's network and name, and may write into `shared`.
    spans: bool = False
    shared: Path | None = None
    # The name of the store of compiled operators that it may write into, at `OPERATORS`.
    operators: str | None = None

    @property
    def has_own_files(self) -> bool:
        """Whether it uses files that may be private to the user."""
        return bool(self.mounts or self.shared)

    def infiniband(self) -> list[Path]:
        return sorted(path for path in INFINIBAND.glob("*") if path.is_char_device()) if self.spans else []

    def user(self, *, rootless: bool) -> str | None:
        """Mounted files may be private, so they are read as their owner, whom a rootless engine calls root."""
        if self.foreign:
            return None
        return USER if not self.has_own_files else "0:0" if rootless else f"{os.getuid()}:{os.getgid()}"

    def groups(self, *, rootless: bool) -> list[str]:
        return [] if not self.has_own_files else ["0"] if rootless else [*map(str, {os.getgid(), *os.getgroups()})]

    def variables(self) -> dict[str, str]:
        home = {} if self.foreign else {"HOME": "/tmp" if self.has_own_files else "/home/trainmatrix"}
        # torch asks for the user's name, and a numeric user has none.
        return {**home, "USER": "trainmatrix", "LOGNAME": "trainmatrix", **self.env}


class Launcher(Protocol):
    """Starts containers that have no network but loopback, and keep only compiled operators, unless they span."""

    def worker(self, spec: ContainerSpec) -> AbstractContextManager[WorkerProcess]: ...

    def shell(self, spec: ContainerSpec) -> int: ...

    def close(self) -> None: ...


def library_path(image: Mapping[str, str]) -> dict[str, str]:
    """An image's LD_LIBRARY_PATH without the CUDA toolkit's folders, and nothing if it has none.

    The loader reads this variable before a wheel's own RUNPATH, so the toolkit's cuBLAS would displace the one that
    the wheel was built for (pytorch #174320). What a wheel does not bring is still found through ld.so.conf.
    """
    folders = image.get("LD_LIBRARY_PATH", "").split(":")
    kept = [folder for folder in folders if not _TOOLKIT_LIBRARIES.fullmatch(folder)]
    return {} if kept == folders else {"LD_LIBRARY_PATH": ":".join(filter(None, kept))}


def walk(root: Path) -> Iterator[Path]:
    return walk_sources(root, lambda folder: folder.name in _NOT_COPIED)


def can_mount(folder: Path) -> bool:
    root = folder.resolve()
    for path in walk(root):
        if path.is_symlink() and (path.readlink().is_absolute() or not path.resolve().is_relative_to(root)):
            return False
        mode = path.stat().st_mode
        # The container has another user, so everyone must be allowed to read or run what the owner may.
        if (mode >> 6) & ~mode & (stat.S_IROTH | stat.S_IXOTH):
            return False
    return True


def mount_option(target: str, source: Path, *, writable: bool = False) -> str:
    """For Podman and Apptainer, which read it as a line of CSV."""
    csv.writer(line := io.StringIO()).writerow(
        ["type=bind", f"src={source}", f"dst={target}", *([] if writable else ["ro"])]
    )
    return f"--mount={line.getvalue().strip()}"


def bind_sources(spec: ContainerSpec, scratch: Path) -> dict[str, Path]:
    """For each path in the container, a name in `scratch` for what appears there: a link to it, or else a copy."""
    sources = {}
    for number, (target, path) in enumerate(
        sorted({**{str(each): each for each in spec.mounts if each != spec.shared}, **spec.folders}.items())
    ):
        sources[target] = scratch / str(number)
        if target not in spec.folders or can_mount(path):
            sources[target].symlink_to(path.resolve())
            continue
        try:
            for each in walk(path):
                copy = sources[target] / each.relative_to(path)
                copy.mkdir() if each.is_dir() else shutil.copyfile(each, copy)
                copy.chmod(0o755 if os.access(each, os.X_OK) else 0o644)
        except OSError as error:
            raise MachineryError(f"cannot copy {error.filename} for the container: {error.strerror}") from error
    return sources
