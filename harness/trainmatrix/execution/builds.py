"""Makes a run's images or environments one after another in the background, while cells run."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainmatrix.base.errors import BuildError, NotForThisPlatformError, UsageError
from trainmatrix.config.settings import Settings
from trainmatrix.config.stacks import Stack
from trainmatrix.execution.executor import Building, Unavailable
from trainmatrix.planning.hardware import Hardware
from trainmatrix.planning.plan import Build
from trainmatrix.runtimes import CONTAINERS, demanded_by, open_runtime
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
    """The options of `builds` are checked first, so a mistyped one is a usage error, not a failed build."""
    builds = list(builds)
    stacks = [build.stack for build in builds] or [*filter(settings.selects, settings.stacks)]
    for stack in stacks:
        _require_fit(stack, settings.runtime)
    for text in dict.fromkeys(text for build in builds for text in build.stack.overrides):
        parse_requirement(text, Path.cwd())
    choice = "path" if _asks_for_no_stack(settings, builds, stacks) else settings.runtime
    return open_runtime(choice, runtime_options(settings, hardware, run), stacks)


def runtime_options(settings: Settings, hardware: Hardware, run: str) -> RuntimeOptions:
    if missing := [path for path in settings.mounts if not os.path.exists(path)]:
        raise UsageError(f"--mount names {missing[0]}, which does not exist.")
    if settings.shared and max(settings.nodes or [1]) > 1 and not os.path.isdir(settings.shared):
        raise UsageError(f"--shared names {settings.shared}, which is not a folder.")
    # A path through a link is mounted where it leads, too.
    mounts = {place for path in settings.mounts for place in (Path(os.path.abspath(path)), path.resolve())}
    if Path("/") in mounts:
        raise UsageError("--mount / would hide the whole image. Name the folders that the tests read.")
    return RuntimeOptions(
        run=run,
        accelerator=hardware.accelerator,
        base_image=settings.base_image,
        cuda=settings.cuda,
        driver=hardware.driver,
        driver_cuda=hardware.cuda,
        gpus=hardware.gpus,
        mounts=tuple(sorted(path for path in mounts if mounts.isdisjoint(path.parents))),
        shared=settings.shared and settings.shared.absolute(),
        export=settings.export,
    )


def _require_fit(stack: Stack, runtime: str) -> None:
    """A named stack that only one runtime can hold gets that one. On the command line, the two would contradict."""
    demanded = demanded_by(stack)
    if runtime == "auto" or (demanded and stack.name):
        return
    given = {"--image": stack.image, "--requirements": stack.requirements, "--python": stack.python}
    if demanded:
        fitting = [demanded]
    elif stack.image:
        fitting = [*CONTAINERS]
    elif stack.requirements or stack.python:
        fitting = ["venv", *CONTAINERS]
    elif stack.overrides and runtime == "current":
        what = f"The stack {stack.name}" if stack.name else "--with"
        raise UsageError(
            f"{what} cannot be used with --runtime current, which installs nothing; "
            "install the package yourself, or use --runtime venv or docker"
        )
    else:
        return
    if runtime not in fitting:
        what = " ".join(f"{flag} {value}" for flag, value in given.items() if value)
        raise UsageError(f"{what} cannot be used with --runtime {runtime}. Use --runtime {' or '.join(fitting)}.")


def _asks_for_no_stack(settings: Settings, builds: Sequence[Build], stacks: Sequence[Stack]) -> bool:
    """Whether there are only scripts to run, and nothing says what to install for them."""
    own = [stack for stack in stacks if not demanded_by(stack)]
    installing = any(each.overrides or each.image or each.python or each.requirements for each in own)
    if settings.runtime != "auto" or settings.cuda or settings.export or installing:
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
