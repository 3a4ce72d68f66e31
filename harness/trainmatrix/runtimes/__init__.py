"""What holds a stack: a container engine, a uv environment or an interpreter."""

import pkgutil
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, closing, suppress

from trainmatrix.base.errors import BuildError, NoEngineError, UsageError
from trainmatrix.config.stacks import Stack
from trainmatrix.runtimes.interface import Environment, Runtime
from trainmatrix.stacks.needs import Needs, Progress, RuntimeOptions

# Each opens a Runtime from RuntimeOptions. They are named as text, so that a run imports only those that it uses.
RUNTIMES = {
    "docker": "trainmatrix.runtimes.containers.engines:open_docker",
    "podman": "trainmatrix.runtimes.containers.engines:PodmanRuntime",
    "apptainer": "trainmatrix.runtimes.containers.apptainer:ApptainerRuntime",
    "venv": "trainmatrix.runtimes.venv:VenvRuntime",
    "current": "trainmatrix.runtimes.interpreter:CurrentRuntime",
    "path": "trainmatrix.runtimes.path:PathRuntime",
}
CONTAINERS = ("docker", "podman", "apptainer")


def runtime_on(accelerator: str, choice: str) -> str:
    """The choice of runtime that is left on this accelerator. A container on a Mac is Linux, and has no mps."""
    if accelerator == "mps" and choice in CONTAINERS:
        raise UsageError("--accelerator mps cannot be reached from a container; use --runtime venv")
    return "venv" if accelerator == "mps" and choice == "auto" else choice


def demanded_by(stack: Stack) -> str | None:
    """The only runtime that can hold this stack, whatever the run's is."""
    if stack.interpreter:
        return "venv" if stack.requirements else "path"
    return "apptainer" if stack.image_is_file else None


def open_runtime(
    choice: str, options: RuntimeOptions, stacks: Collection[Stack] = (Stack(),)
) -> AbstractContextManager[Runtime]:
    return closing(_Runtimes(runtime_on(options.accelerator, choice), options, stacks))


class _Runtimes:
    """The run's own runtime, and those that single stacks demand. One of those that is absent fails only its stack."""

    def __init__(self, choice: str, options: RuntimeOptions, stacks: Collection[Stack]) -> None:
        self._options = options
        self._opened: dict[str | None, Runtime] = {}
        demands = dict.fromkeys(map(demanded_by, stacks))
        if None in demands or not demands:
            self._opened[None] = self._first_of(_in_order(options, stacks) if choice == "auto" else [choice])
        names = [runtime.name for runtime in self._opened.values()] + [*filter(None, demands)]
        self.name = "+".join(dict.fromkeys(names))

    def _first_of(self, names: Sequence[str]) -> Runtime:
        for name in names[:-1]:
            with suppress(NoEngineError):
                return self._first_of([name])
        runtime: Runtime = pkgutil.resolve_name(RUNTIMES[names[-1]])(self._options)
        return runtime

    def prepare(self, needs: Needs, progress: Progress) -> Environment:
        if (name := demanded_by(needs.stack)) not in self._opened:
            try:
                self._opened[name] = self._first_of([str(name)])
            except NoEngineError as error:
                raise BuildError(f"the image {needs.stack.image} is one for Apptainer, and {error}") from error
        if needs.stack.image and self._opened[name].name not in CONTAINERS:
            raise BuildError(f"the image {needs.stack.image} needs Docker, Podman or Apptainer, and none works here")
        return self._opened[name].prepare(needs, progress)

    def cancel(self) -> None:
        for runtime in [*self._opened.values()]:
            runtime.cancel()

    def close(self) -> None:
        for runtime in [*self._opened.values()]:
            runtime.close()


def _in_order(options: RuntimeOptions, stacks: Collection[Stack]) -> tuple[str, ...]:
    """The runtimes that `auto` tries."""
    from trainmatrix.stacks.exports import open_export

    if export := open_export(options):
        return CONTAINERS if export.has_images else ("venv",)
    has_image = any(stack.image and not stack.image_is_file for stack in stacks)
    return (*CONTAINERS, "venv") if has_image else ("docker", "venv")
