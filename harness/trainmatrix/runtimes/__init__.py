"""What holds a stack: a container engine, a uv environment or an interpreter."""

import pkgutil
from contextlib import AbstractContextManager, closing, suppress

from trainmatrix.base.errors import NoEngineError, UsageError
from trainmatrix.runtimes.interface import Runtime
from trainmatrix.stacks.needs import RuntimeOptions

# Each opens a Runtime from RuntimeOptions. They are named as text, so that a run imports only the one that it uses.
RUNTIMES = {
    "docker": "trainmatrix.runtimes.containers:open_docker",
    "venv": "trainmatrix.runtimes.venv:VenvRuntime",
    "current": "trainmatrix.runtimes.interpreter:CurrentRuntime",
    "path": "trainmatrix.runtimes.interpreter:PathRuntime",
}
# The order in which `auto` tries them.
_AUTO = ("docker", "venv")


def runtime_on(accelerator: str, choice: str) -> str:
    """The choice of runtime that is left on this accelerator. A container on a Mac is Linux, and has no mps."""
    if accelerator == "mps" and choice == "docker":
        raise UsageError("--accelerator mps cannot be reached from a container; use --runtime venv")
    return "venv" if accelerator == "mps" and choice == "auto" else choice


def open_runtime(choice: str, options: RuntimeOptions) -> AbstractContextManager[Runtime]:
    choice = runtime_on(options.accelerator, choice)
    *preferred, last = _AUTO if choice == "auto" else [choice]
    for name in preferred:
        with suppress(NoEngineError):
            return open_runtime(name, options)
    return closing(pkgutil.resolve_name(RUNTIMES[last])(options))
