"""Where a suite's packages live: a Docker image, a uv virtual environment, or the current interpreter."""

from collections.abc import Iterator
from contextlib import contextmanager

from trainmatrix.errors import UsageError
from trainmatrix.runtimes.base import Runtime, RuntimeOptions

CHOICES = ("auto", "docker", "venv", "current")


@contextmanager
def open_runtime(choice: str, options: RuntimeOptions) -> Iterator[Runtime]:
    """The runtime of that name. `auto` is Docker where an engine answers, and otherwise `venv`."""
    if choice not in CHOICES:
        raise UsageError(f"unknown runtime {choice!r}; choose from {', '.join(CHOICES)}")
    # Imported late, so that commands which start nothing do not pay for the Docker SDK.
    from trainmatrix.runtimes.current import CurrentRuntime

    if choice != "current":
        raise UsageError(f"the {choice} runtime is not there yet; use --runtime current")
    yield CurrentRuntime(options)
