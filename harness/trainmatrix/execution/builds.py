"""Makes a run's images or environments one after another in the background, while cells run."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainmatrix.base.errors import BuildError, NotForThisPlatformError, UsageError
from trainmatrix.config.settings import Settings
from trainmatrix.execution.executor import Building, Unavailable
from trainmatrix.planning.hardware import Hardware
from trainmatrix.planning.plan import Build
from trainmatrix.runtimes import open_runtime
from trainmatrix.runtimes.interface import Environment, Runtime
from trainmatrix.stacks.needs import Needs, RuntimeOptions
from trainmatrix.stacks.requirements import parse_requirement

_CANCEL_SECONDS = 4.0


@dataclass(frozen=True)
class Built:
    build: str
    environment: Environment


BuildUpdate = Building | Built | Unavailable | Exception


def runtime_for(
    settings: Settings, hardware: Hardware, run: str, builds: Iterable[Build] = ()
) -> AbstractContextManager[Runtime]:
    """The overrides of `builds` are checked first, so a mistyped one is a usage error, not a failed build."""
    builds = list(builds)
    if settings.runtime == "path" and (other := [build.suite.name for build in builds if not build.suite.script]):
        raise UsageError(f"--runtime path is for scripts, and {other[0]} is a suite of tests. Use --runtime current.")
    if not settings.installs and any(stack.overrides for stack in settings.stacks):
        raise UsageError(
            f"--with cannot be used with --runtime {settings.runtime}, which installs nothing; "
            "install the package yourself, or use --runtime venv or docker"
        )
    for text in dict.fromkeys(text for build in builds for text in build.stack.overrides):
        parse_requirement(text, Path.cwd())
    options = RuntimeOptions(
        run=run,
        accelerator=hardware.accelerator,
        base_image=settings.base_image,
        cuda=settings.cuda,
        driver=hardware.driver,
        driver_cuda=hardware.cuda,
        gpus=hardware.gpus,
    )
    return open_runtime("path" if _asks_for_no_stack(settings, builds) else settings.runtime, options)


def _asks_for_no_stack(settings: Settings, builds: Sequence[Build]) -> bool:
    """Whether there are only scripts to run, and nothing says what to install for them."""
    if settings.runtime != "auto" or settings.cuda or any(stack.overrides for stack in settings.stacks):
        return False
    suites = [build.suite for build in builds]
    return bool(settings.script or suites) and all(
        one.script and not one.image and not one.requirements for one in suites
    )


class BuildQueue:
    def __init__(self, runtime: Runtime, builds: Mapping[str, Build], report: Callable[[BuildUpdate], None]) -> None:
        """`report` is called from another thread. After an exception, it gets no more updates."""
        self._runtime, self._report = runtime, report
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._build_all, args=(builds,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._cancelled.set()
        if self._thread.is_alive():
            self._runtime.cancel()
            self._thread.join(_CANCEL_SECONDS)

    def _build_all(self, builds: Mapping[str, Build]) -> None:
        try:
            for name, build in builds.items():
                if not self._cancelled.is_set():
                    self._report(self._build(name, build))
        except Exception as error:
            self._report(error)

    def _build(self, name: str, build: Build) -> Built | Unavailable:
        try:
            return Built(name, self._runtime.prepare(Needs.of(build), partial(self._progress, name)))
        except BuildError as error:
            return Unavailable(name, str(error), skipped=isinstance(error, NotForThisPlatformError))
        finally:
            self._report(Building(name, None))

    def _progress(self, name: str, line: str) -> None:
        self._report(Building(name, line))
