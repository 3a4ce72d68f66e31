"""Thin sessions: each installs what it needs and calls one command. Arguments go after `--`."""

import atexit
import contextlib
import ctypes
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
PR_SET_PDEATHSIG = 1

sessions_begun: list[str] = []


def install(session: nox.Session, group: str | None = None) -> None:
    sessions_begun.append(session.name)
    session.install("-e", ".", *(nox.project.dependency_groups(PROJECT, group) if group else ()))


def launch(session: nox.Session, *command: str) -> None:
    """Install the project and run the command, which keeps its own exit code and its own way of stopping.

    `session.run` would turn every exit code into 0 or 1, pass on no SIGTERM, and kill the command half a second after
    Ctrl-C, before it has stopped its containers and written its reports.
    """
    install(session)
    # Under --install-only, `session.run` runs nothing and returns None.
    if session.run("python", "-c", "", log=False) is None:
        return
    words = [*command, *session.posargs]
    session.log(shlex.join(words))
    path = os.pathsep.join([*(session.bin_paths or ()), os.environ.get("PATH", "")])
    code, interrupted = run_with_signals(words, {**os.environ, "PATH": path})
    if interrupted:
        sys.exit(code or 130)
    if code:
        atexit.register(exit_as_the_command_did, code)
        session.error(f"{command[0]} exited with {code}")


def run_with_signals(command: list[str], env: dict[str, str]) -> tuple[int, bool]:
    """Pass signals on to the command and wait for it. Returns its exit code, and whether a signal came."""
    received: list[int] = []
    process = subprocess.Popen(command, env=env, preexec_fn=end_with_nox)

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        # A terminal sends Ctrl-C to the command as well, and a second one could cut its cleanup short.
        if number != signal.SIGINT or not in_foreground():
            process.send_signal(number)

    forwarded = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
        forwarded.append(signal.SIGHUP)
    before = {number: signal.signal(number, pass_on) for number in forwarded}
    code = process.wait()
    for number, handler in before.items():
        signal.signal(number, handler)
    return (code if code >= 0 else 128 - code), bool(received)


def end_with_nox() -> None:
    """Have Linux send SIGTERM to this process if nox is killed outright."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def exit_as_the_command_did(code: int) -> None:
    """Replace nox's exit code 1, unless other sessions ran too."""
    if len(sessions_begun) == 1:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


@nox.session
def matrix(session: nox.Session) -> None:
    """Build what is missing, run the matrix and write the reports: trainmatrix run."""
    launch(session, "trainmatrix", "run")


@nox.session
def images(session: nox.Session) -> None:
    """Build the images or environments only: trainmatrix build."""
    launch(session, "trainmatrix", "build")


@nox.session
def report(session: nox.Session) -> None:
    """Draw a run's reports again: trainmatrix report."""
    launch(session, "trainmatrix", "report")


@nox.session
def lock(session: nox.Session) -> None:
    """Pin the images' requirements."""
    launch(session, "python", "-m", "trainmatrix.stacks.locks")


@nox.session
def bench(session: nox.Session) -> None:
    """Measure trainmatrix against a launch for each cell, and how it scales."""
    launch(session, "python", "harness/bench")


@nox.session
def replay(session: nox.Session) -> None:
    """Run each bug of released-bugs.toml on the release that has it, and on one that does not."""
    launch(session, "python", "-m", "replay")


@nox.session
def docs(session: nox.Session) -> None:
    """Write the generated pages: the command reference, the support table and the released bugs."""
    launch(session, "python", "docs/generate.py")


@nox.session
def tests(session: nox.Session) -> None:
    """The project's own tests."""
    install(session, "test")
    session.run("pytest", *session.posargs)


@nox.session
def scripts(session: nox.Session) -> None:
    """`trainmatrix check` on every mistake of the catalogue, and on the healthy scripts with several seeds."""
    install(session, "test")
    session.run("python", "harness/tests/script_trial.py", *session.posargs)


@nox.session
def nodes(session: nox.Session) -> None:
    """Cells across nodes, scans and verdicts on speed, on a cluster whose hosts are namespaces of this machine."""
    install(session, "test")
    session.run("python", "harness/tests/node_trial.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, import-linter on the layers, and mypy on the source."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache")
    packages = ["harness/trainmatrix", "harness/trainmatrix_kit", "harness/replay"]
    session.run("mypy", *packages, "noxfile.py", "docs/generate.py")
    # One at a time, since each is a top-level folder in its runtime and they use the same module names.
    for folder in [Path("harness/bench"), *sorted(suite.parent for suite in Path("suites").glob("*/suite.toml"))]:
        session.run("mypy", "--exclude", r"(^|/)test_[^/]*\.py$", str(folder))
