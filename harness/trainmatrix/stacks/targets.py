"""The Python and the platform that an environment is made for, and whether a lock has wheels for them."""

import os
import sys
import sysconfig
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import cast

from packaging.markers import Marker, default_environment
from packaging.version import Version

from trainmatrix.base.errors import BuildError, NotForThisPlatformError
from trainmatrix.base.files import digest
from trainmatrix.stacks.images import Image, name_of
from trainmatrix.stacks.pythons import Python, require_recent

_NEWEST_GLIBC = 39  # the minor version that uv has a platform for


@dataclass(frozen=True, kw_only=True)
class Target:
    """`interpreter` and `flags` tell uv what to resolve for, and `markers` is the same as requirements see it."""

    name: str
    markers: Mapping[str, str]
    interpreter: str = sys.executable
    flags: tuple[str, ...] = ()

    @property
    def platform(self) -> str:
        return f"{self.markers['sys_platform']}-{self.markers['platform_machine']}"

    @property
    def python(self) -> str:
        return self.markers["python_version"]

    def meets(self, marker: Marker | None) -> bool:
        return marker is None or marker.evaluate({"extra": "", **self.markers})


def host_target(image: Image | None) -> Target:
    """This machine, with the Python that runs trainmatrix if the image's lock has wheels for it.

    Otherwise it gets the newest Python that the lock has wheels for, which uv finds or downloads.
    """
    markers = cast(dict[str, str], default_environment())
    own, pythons = markers["python_version"], image.pythons() if image else None
    usual_build = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    # Asked for the host's own version, uv could answer with the host's free-threaded build.
    others = sorted(set(pythons or ()) - {own}, key=Version)
    if not others or (usual_build and own in (pythons or ())):
        return Target(name=digest(os.path.realpath(sys.executable), sys.version), markers=markers)
    request = f"cpython@{others[-1]}"
    return Target(name=request, markers=markers | _cpython(f"{others[-1]}.0"), interpreter=request)


def version_target(version: str) -> Target:
    """This machine, with a release of CPython that uv finds or downloads."""
    require_recent(version, "--python")
    full = version if version.count(".") == 2 else f"{version}.0"
    markers = cast(dict[str, str], default_environment()) | _cpython(full)
    return Target(name=f"cpython@{version}", markers=markers, interpreter=f"cpython@{version}")


def interpreter_target(python: Python) -> Target:
    """This machine, with an interpreter of the user's."""
    markers = cast(dict[str, str], default_environment()) | _cpython(python.version)
    return Target(name=digest(python.path, python.version), markers=markers, interpreter=python.path)


def container_target(name: str, python: str, machine: str, glibc: str) -> Target:
    """A Linux image, whatever this machine is. One with musl has no `glibc`."""
    libc = "unknown-linux-musl"
    if glibc.startswith("2."):
        # uv knows every release from 2.31 on, and before that only those of the manylinux standards.
        minor = min(int(glibc.split(".")[1]), _NEWEST_GLIBC)
        libc = f"manylinux_2_{minor if minor >= 31 else 28 if minor >= 28 else 17}"
    linux = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix", "platform_machine": machine}
    flags = ("--python-version", python, "--python-platform", f"{machine}-{libc}")
    return Target(name=name, markers=linux | _cpython(python), flags=flags)


def _cpython(version: str) -> dict[str, str]:
    return {
        "python_version": ".".join(version.split(".")[:2]),
        "python_full_version": version,
        "implementation_version": version,
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
    }


def require_wheels(image: Image, target: Target, replaced: Collection[str]) -> None:
    """The image's data says nothing about the packages in `replaced`, which come from elsewhere than its lock."""
    for package, wheels in image.wheels.items():
        if package in replaced:
            continue
        if wheels.platforms and target.platform not in wheels.platforms:
            raise NotForThisPlatformError(
                f"the locked {package} has no wheel for {target.platform}, only for {', '.join(wheels.platforms)}; "
                "a build of your own can be given with --with"
            )
        if wheels.pythons and target.python not in wheels.pythons:
            raise NotForThisPlatformError(
                f"the locked {package} has no wheel for Python {target.python}, only for {', '.join(wheels.pythons)}; "
                "choose one of those with --python, or give your own packages with --requirements"
            )


def require_cuda_build(image: Image, target: Target, cuda: str, replaced: Collection[str]) -> None:
    """An error and not a skip, because the suite does run on this platform with another --cuda."""
    older = image.cuda_locks.get(cuda.split(".")[0])
    if older and older.platforms and target.platform not in older.platforms:
        packages = [name for name in map(name_of, older.pins) if name not in replaced]
        if packages:
            raise BuildError(
                f"the {', '.join(packages)} that is locked for CUDA {cuda} has no GPU build for {target.platform}; "
                "leave out --cuda, or give such a build with --with"
            )
