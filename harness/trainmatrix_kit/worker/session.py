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
import traceback
from collections.abc import Generator
from functools import cache
from pathlib import Path
from typing import TypedDict

import pytest

from trainmatrix_kit import plugin
from trainmatrix_kit.wire.masking import Masker
from trainmatrix_kit.wire.protocol import Skip
from trainmatrix_kit.worker.reporter import Reporter

STACK_SIGNAL = signal.SIGUSR2
_NO_AUTOLOAD = "PYTEST_DISABLE_PLUGIN_AUTOLOAD"


class SessionSettings(TypedDict):
    """What a supervisor tells a rank."""

    channel: int | None  # a socket's descriptor; the extra ranks of a resized job have none
    files: str  # the start of the names of its JUnit file, its stack file and its temporary folders
    keyword: str | None
    own_settings: bool
    skips: list[Skip]
    ended: list[str]  # the checks that earlier ranks of this cell have run
    given: list[str]  # the names of the variables that the user or the suite set
    watched: list[str]  # the modules whose origin it reports
    pytest_args: list[str]
    tests: list[str]
    script: bool  # whether to run the checks of a script, and none of the folder's tests


def run_session(settings: SessionSettings) -> int:
    files = settings["files"]
    # The file stays open, so that a rank which hangs as it exits can still write its stack.
    faulthandler.register(STACK_SIGNAL, file=os.open(f"{files}.stack", os.O_WRONLY | os.O_CREAT, 0o600))
    faulthandler.enable()
    arguments = [f"--junitxml={files}.xml", f"--basetemp={files}.tmp", "-o", f"cache_dir={files}.cache"]
    arguments = [*settings["pytest_args"], *arguments]
    plugins: list[object] = [plugin]
    if (keyword := settings["keyword"]) and settings["pytest_args"]:
        plugins.append(_Narrowed(keyword))
    elif keyword:
        arguments += ["-k", keyword]
    if settings["script"]:
        checks = Path(plugin.__file__).with_name("scripts") / "checks.py"
        arguments += [*_without_settings(checks.parent), "--import-mode=importlib", str(checks)]
    elif not settings["own_settings"]:
        arguments += _without_settings(Path.cwd())
    arguments += settings["tests"]
    if settings["channel"] is None:
        return _pytest(arguments, plugins, autoload=_has_plugins())
    given = {name: os.environ[name] for name in settings["given"] if name in os.environ}
    masker = Masker({}, os.environ, also_given=[given])
    reporter, error = Reporter(settings["channel"], settings["skips"], settings["ended"], masker), None
    try:
        code = _pytest(arguments, [*plugins, reporter], autoload=_has_plugins())
    except BaseException as raised:
        traceback.print_exc()
        code, error = int(pytest.ExitCode.TESTS_FAILED), raised
    reporter.finish(code, error, settings["watched"])
    return code


def import_plugins() -> None:
    """Let pytest import the installed plugins, before anything else does: it warns of those that it cannot rewrite."""
    if _has_plugins():
        # A plugin that cannot be imported is for the ranks to report, unless the suite's settings turn it off.
        with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
            _empty_session([_StopOnceLoaded()], autoload=True)


def warm_up() -> None:
    """Run an empty session, so that pytest's lazy imports and compilation happen before the fork."""
    for module in ("trainmatrix_kit.checks", "pdb"):
        importlib.import_module(module)
    with contextlib.redirect_stderr(io.StringIO()):
        _empty_session([], autoload=False)


def _empty_session(plugins: list[object], *, autoload: bool) -> None:
    with tempfile.TemporaryDirectory() as empty, contextlib.redirect_stdout(io.StringIO()):
        arguments = [*_without_settings(Path(empty)), f"--junitxml={empty}/junit.xml", "-p", "no:faulthandler", empty]
        _pytest(arguments, plugins, autoload=autoload)


@cache
def _has_plugins() -> bool:
    """With no plugins installed, each rank can skip pytest's search of all installed packages."""
    return bool(importlib.metadata.entry_points(group="pytest11"))


def _without_settings(folder: Path) -> list[str]:
    """Ignore settings and conftest files above the suite's folder in every runtime, as a container cannot see them."""
    return ["-c", os.devnull, f"--rootdir={folder}", f"--confcutdir={folder}"]


class _StopOnceLoaded:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self) -> Generator[None, None, None]:
        raise pytest.UsageError("the plugins are loaded")
        yield


class _Narrowed:
    """The run's -k holds together with the suite's own, where pytest would take only the last."""

    def __init__(self, keyword: str) -> None:
        self._keyword = keyword

    def pytest_configure(self, config: pytest.Config) -> None:
        config.option.keyword = " and ".join(f"({each})" for each in (config.option.keyword, self._keyword) if each)


class _AsOneRank:
    """The plugin that adjusts pytest for running as one rank."""

    def __init__(self, *, autoload: bool) -> None:
        self._turned_off = not autoload and _NO_AUTOLOAD not in os.environ
        if self._turned_off:
            os.environ[_NO_AUTOLOAD] = "1"

    def restore_autoload(self) -> None:
        if self._turned_off:
            os.environ.pop(_NO_AUTOLOAD, None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self.restore_autoload()
        # The tests must run in this process, which is the rank, and not in workers of pytest-xdist.
        if hasattr(config.option, "numprocesses"):
            config.option.numprocesses = 0
        # A path with brackets or colons would be taken for a test's name.
        if config.args_source == pytest.Config.ArgsSource.INVOCATION_DIR:
            config.args = ["."]
        return (yield)


def _pytest(arguments: list[str], plugins: list[object], *, autoload: bool) -> int:
    fixed = ["--capture=no", "-v", "--no-header", "--tb=short", "--color=no"]
    rank = _AsOneRank(autoload=autoload)
    try:
        return int(pytest.main([*fixed, *arguments], plugins=[*plugins, rank]))
    finally:
        rank.restore_autoload()


if __name__ == "__main__":
    sys.exit(run_session(json.loads(sys.argv[1])))
