"""Makes the imports that every rank would otherwise make, and checks that the process is still safe to fork."""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import importlib.metadata
import json
import os
import platform
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType

from trainmatrix_kit.imports import gc_frozen
from trainmatrix_kit.wire.protocol import describe_exit
from trainmatrix_kit.worker import imported, processes

_CUDA_ERROR_NOT_INITIALIZED = 3
# jemalloc, which Arrow brings along, starts this thread again in a forked child.
_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Past the limit, print the stack and die of SIGALRM. It needs no thread, and works while C code hangs."""
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    faulthandler.unregister(signal.SIGALRM)


def preload(modules: list[str], frameworks: list[str]) -> None:
    sys.path.insert(0, os.getcwd())
    with gc_frozen():
        session = importlib.import_module("trainmatrix_kit.worker.session")
        session.import_plugins()
        for module in () if imported.absent(frameworks) else modules:
            importlib.import_module(module)
        # pytest ends each session by collecting garbage.
        gc.freeze()
        session.warm_up()
        imported.distribution_of()
        _keep_code()


def _keep_code() -> None:
    """Spare each rank the freeing of imported code as it shuts down. Code objects own nothing with a destructor."""
    kept: list[object] = [one.__code__ for one in gc.get_objects() if type(one) is FunctionType]
    # A cycle that is frozen is never collected.
    kept.append(kept)


def describe_stack(python: str | None = None) -> tuple[str, dict[str, str]]:
    """The version and the packages of this interpreter, or of another."""
    if python is None:
        return platform.python_version(), installed_packages()
    code = f"import json, {__name__} as it; print(); print(json.dumps(it.describe_stack()))"
    return json.loads(subprocess.check_output([python, "-c", code]).splitlines()[-1])


def installed_packages() -> dict[str, str]:
    packages: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        metadata = distribution.metadata
        for name in (metadata and metadata.get_all("Name")) or ():
            packages.setdefault(re.sub(r"[-_.]+", "-", name).lower(), metadata["Version"])
    return dict(sorted(packages.items()))


def why_forking_is_unsafe() -> str | None:
    if sys.platform != "linux":
        return "system libraries are not safe to fork on this platform"
    _, status = os.waitpid(processes.fork(_try_cuda), 0)
    if code := os.waitstatus_to_exitcode(status):
        initialised = code == _CUDA_ERROR_NOT_INITIALIZED
        return "an import initialised CUDA" if initialised else f"a trial fork {describe_exit(code)}"
    # Threads are counted after the trial fork, because fork-aware pools such as OpenBLAS's have stopped by then.
    if threads := _other_threads():
        return f"an import started threads ({', '.join(threads)})"
    return None


def _try_cuda() -> int:
    """The CUDA driver cannot be initialised in the child of a process that has already initialised it."""
    if "libcuda.so" not in Path("/proc/self/maps").read_text(errors="replace"):
        return 0
    code = ctypes.CDLL("libcuda.so.1").cuInit(0)
    return code if code == _CUDA_ERROR_NOT_INITIALIZED else 0


def _other_threads() -> list[str]:
    known = {thread.native_id: thread.name for thread in threading.enumerate()}
    names = set()
    for task in Path("/proc/self/task").iterdir():
        if int(task.name) != os.getpid():
            with contextlib.suppress(OSError):
                names.add(known.get(int(task.name)) or (task / "comm").read_text().strip())
    return sorted(names - _FORK_SAFE_THREADS)
