"""Thin sessions: each installs what it needs and calls one command. Arguments go after `--`."""

import os
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")


def install(session: nox.Session, group: str | None = None) -> None:
    session.install("-e", ".", *(nox.project.dependency_groups(PROJECT, group) if group else ()))


def become(session: nox.Session, *command: str) -> None:
    """Hand this process over to the command, if no other session was asked for.

    nox would turn every exit code into 0 or 1, and kill the command half a second after Ctrl-C, before it has
    stopped its containers and written its reports.
    """
    install(session)
    # nox has no public way to ask what else was selected.
    if sum(selected for _, selected in session._runner.manifest.list_all_sessions()) > 1:
        session.run(*command, *session.posargs)
        return
    program = str(Path(session.bin, command[0]))
    session.log(" ".join([*command, *session.posargs]))
    path = os.pathsep.join([session.bin, os.environ.get("PATH", "")])
    os.execve(program, [program, *command[1:], *session.posargs], {**os.environ, "PATH": path})


@nox.session
def matrix(session: nox.Session) -> None:
    """Build what is missing, run the matrix and write the reports: trainmatrix run."""
    become(session, "trainmatrix", "run")


@nox.session
def images(session: nox.Session) -> None:
    """Build the images or environments only: trainmatrix build."""
    become(session, "trainmatrix", "build")


@nox.session
def report(session: nox.Session) -> None:
    """Draw a run's reports again: trainmatrix report."""
    become(session, "trainmatrix", "report")


@nox.session
def lock(session: nox.Session) -> None:
    """Pin the images' requirements."""
    become(session, "python", "-m", "trainmatrix.runtimes.locks")


@nox.session
def bench(session: nox.Session) -> None:
    """Measure trainmatrix against a launch for each cell, and how it scales."""
    become(session, "python", "harness/bench")


@nox.session
def docs(session: nox.Session) -> None:
    """Write the generated pages: the command reference and the support table."""
    become(session, "python", "docs/generate.py")


@nox.session
def tests(session: nox.Session) -> None:
    """The project's own tests."""
    install(session, "test")
    session.run("pytest", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and mypy on the source."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy", "harness/trainmatrix", "harness/trainmatrix_kit", "noxfile.py", "docs/generate.py")
    # One at a time, since each is a top-level folder in its runtime and they use the same module names.
    for folder in [Path("harness/bench"), *sorted(suite.parent for suite in Path("suites").glob("*/suite.toml"))]:
        session.run("mypy", "--exclude", r"(^|/)test_[^/]*\.py$", str(folder))
