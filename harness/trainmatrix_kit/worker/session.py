"""One rank's pytest session, in a forked process or, as `python -m`, in a new one."""

import contextlib
import faulthandler
import importlib
import importlib.metadata
import io
import json
import os
import signal
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import TypedDict

import pytest

from trainmatrix_kit import plugin
from trainmatrix_kit.protocol import Skip
from trainmatrix_kit.worker.reporter import Reporter

STACK_SIGNAL = signal.SIGUSR2
_CONFIGURATIONS = ("pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")


class Orders(TypedDict):
    """What a supervisor tells a rank."""

    channel: int | None  # a socket's descriptor; a guest has none
    files: str  # the start of the names of its JUnit file, its stack file and its temporary folder
    keyword: str | None
    skips: list[Skip]
    ended: list[str]  # the checks that earlier ranks of this cell have run


def run_session(orders: Orders) -> int:
    faulthandler.enable()
    with open(f"{orders['files']}.stack", "w") as stack:
        faulthandler.register(STACK_SIGNAL, file=stack)
        arguments = [f"--junitxml={orders['files']}.xml", f"--basetemp={orders['files']}.tmp"]
        if orders["keyword"]:
            arguments += ["-k", orders["keyword"]]
        plugins = [plugin, *_installed_plugins()]
        if orders["channel"] is not None:
            plugins.append(Reporter(orders["channel"], orders["skips"], orders["ended"]))
        return _pytest(Path.cwd(), arguments, plugins)


def warm_up() -> None:
    """Run an empty session, so that what pytest imports and compiles late is there before the fork."""
    _installed_plugins()
    for module in ("trainmatrix_kit.checks", "pdb"):
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as empty, contextlib.redirect_stdout(io.StringIO()):
        _pytest(Path(empty), [f"--junitxml={empty}/junit.xml"], [])


@cache
def _installed_plugins() -> list[object]:
    """Found once, as pytest would search every installed package for them on every rank."""
    return [entry.load() for entry in importlib.metadata.entry_points(group="pytest11")]


class _RestoreAutoload:
    def pytest_configure(self) -> None:
        del os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]


def _pytest(suite: Path, arguments: list[str], plugins: list[object]) -> int:
    # Settings and conftest files above the suite's folder are out of a container's sight, so they count nowhere.
    configuration = next((str(suite / name) for name in _CONFIGURATIONS if (suite / name).is_file()), os.devnull)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    fixed = ["-c", configuration, f"--rootdir={suite}", f"--confcutdir={suite}", "--capture=no", "-v", "--no-header"]
    fixed += ["-p", "no:cacheprovider", "-p", "no:faulthandler", "--tb=short", "--color=no"]
    # A path with brackets or colons would be taken for a test's name.
    target = "." if suite == Path.cwd() else str(suite)
    return int(pytest.main([*fixed, *arguments, target], plugins=[*plugins, _RestoreAutoload()]))


if __name__ == "__main__":
    sys.exit(run_session(json.loads(sys.argv[1])))
