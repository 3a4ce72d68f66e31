"""Where the operators that frameworks compile on first use are kept between runs.

A store is a folder of the cache, or a volume of an engine. Its name stands for all that a compiled operator depends on.
Only one worker uses a store at a time. That worker can therefore tell whether a build's lock has a living owner, which
it could not if the owner might be in another container.
"""

import itertools
import os
import platform
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trainmatrix.base.files import digest
from trainmatrix.stacks.cache import cache_folder, claimed
from trainmatrix.stacks.needs import RuntimeOptions

FOLDER = "operators"
STORE_NAME = re.compile(r"trainmatrix-operators-[0-9a-f]{16}-\d+")

# Each of these names a compiler, or changes what one makes.
_BUILD_VARIABLES = re.compile(r"CC|CXX|CUDA_(HOME|PATH)|NVCC_\w+|TORCH_CUDA_ARCH_LIST|(C|\w+_INCLUDE_|LIBRARY_)PATH")
_NATIVE_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".inl")
_PROCESSOR = ("model name", "flags", "Features", "CPU part")


def identity(options: RuntimeOptions, *environment: str) -> str:
    """Of an environment on this machine. The processor counts because DeepSpeed compiles with -march=native."""
    hardware = options.hardware
    cards = sorted({f"{gpu.name} {gpu.capability}" for gpu in hardware.gpus})
    return digest(*environment, hardware.accelerator, hardware.driver or "", *cards, _processor())


def _processor() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as file:
        return "".join(line for line in itertools.takewhile(str.strip, file) if line.startswith(_PROCESSOR))
    return platform.machine()


def compilers(variables: Mapping[str, str]) -> str:
    """Stands for the compilers of this machine that a build with these variables could use."""
    toolkit = variables.get("CUDA_HOME") or variables.get("CUDA_PATH") or "/usr/local/cuda"
    names = [*f"{variables.get('CC', '')} {variables.get('CXX', '')}".split(), "cc", "gcc", "c++", "g++", "nvcc"]
    # The whole PATH counts, since the first match may be a wrapper such as ccache.
    folders = [*variables.get("PATH", "").split(os.pathsep), f"{toolkit}/bin"]
    found = filter(None, (shutil.which(name, path=folder) for name in names for folder in folders))
    files = {path: path.stat() for path in (Path(each).resolve() for each in found)}
    return digest(*(f"{path} {status.st_size} {status.st_mtime_ns}" for path, status in files.items()))


def sources(folder: Path, files: Iterable[Path]) -> str:
    """Stands for the operators that a suite brings itself.

    Every checkout of a suite has the same path in a container, and ninja rebuilds only for a source that is newer.
    """
    native = sorted(file for file in files if file.suffix in _NATIVE_SOURCES and file.is_file())
    return digest(str(folder), *(digest(str(file), file.read_bytes()) for file in native if os.access(file, os.R_OK)))


@contextmanager
def claim_store(environment: str | None, variables: Mapping[str, str]) -> Iterator[str | None]:
    """The name of the first store that no other worker is using. None if nothing can be kept.

    `environment` is from `identity`, and `variables` are the worker's.
    """
    with ExitStack() as held:
        name = None
        # Some network file systems have no locks, and a run is still worth having there.
        with suppress(OSError):
            if environment:
                settings = sorted(f"{key}={text}" for key, text in variables.items() if _BUILD_VARIABLES.fullmatch(key))
                key = digest(_cache_id(), environment, *settings)
                names = (f"trainmatrix-operators-{key}-{number}" for number in itertools.count(1))
                name = next(each for each in names if held.enter_context(claimed(each)))
        yield name


def _cache_id() -> str:
    """Claims are files in the cache, so two caches that share an engine must not share its volumes."""
    link = cache_folder(FOLDER) / "id"
    with suppress(FileExistsError):
        link.symlink_to(uuid.uuid4().hex)
    return os.readlink(link)


def store_folder(name: str) -> Path:
    return cache_folder(f"{FOLDER}/{name}")


def store_variables(store: str, given: Mapping[str, str]) -> dict[str, str]:
    """The variables that send builds to the store at this path, except where `given` has chosen a place."""
    variables = {}
    if not given.get("TORCH_EXTENSIONS_DIR"):
        # The second tells the worker that the folder is its alone.
        variables["TORCH_EXTENSIONS_DIR"] = variables["TRAINMATRIX_OPERATORS"] = f"{store}/torch"
    if not given.get("TRITON_CACHE_DIR") and not given.get("TRITON_HOME"):
        variables["TRITON_CACHE_DIR"] = f"{store}/triton"
    return variables
