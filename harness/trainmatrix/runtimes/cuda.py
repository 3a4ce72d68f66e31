"""Which CUDA an image is built on, and whether this machine's driver can run it."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from trainmatrix.errors import UsageError
from trainmatrix.resources import IMAGES


@dataclass(frozen=True, kw_only=True)
class CudaTable:
    """images/cuda.toml."""

    base_image: str
    default: str
    releases: list[str]
    runtime_packages: list[str]
    least_driver: dict[str, str]


@cache
def cuda_table() -> CudaTable:
    return CudaTable(**tomllib.loads((IMAGES / "cuda.toml").read_text()))


def cuda_release(asked: str | None) -> str:
    table = cuda_table()
    if asked is None:
        return table.default
    if re.fullmatch(r"\d+\.\d+\.\d+", asked):
        return asked
    matching = [release for release in table.releases if release.startswith(f"{asked}.")]
    if not matching:
        raise UsageError(f"--cuda {asked}: give one of {', '.join(table.releases)}, or another full version")
    return matching[-1]


def default_base_image(release: str) -> str:
    return cuda_table().base_image.format(cuda=release)


def cuda_of_lock(lock: Sequence[str]) -> str | None:
    """Wheels bring their own CUDA libraries, whatever the base image has."""
    pins = dict(line.split()[0].split("==", 1) for line in lock if "==" in line.split()[0])
    return next((pins[name] for name in cuda_table().runtime_packages if name in pins), None)


def driver_problem(driver: str | None, cuda: str | None) -> str | None:
    """Completes the sentence "X ...", if the driver is too old."""
    least = cuda_table().least_driver.get(cuda.split(".")[0]) if cuda else None
    if driver is None or cuda is None or least is None or _numbers(driver) >= _numbers(least):
        return None
    return f"uses CUDA {cuda}, which needs NVIDIA driver {least} or newer, and this machine has {driver}"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
