"""A `python` for launchers to start, whose processes are forks of one that has imported the frameworks.

```
launcher ── stand_in.py ··· socket ··· keeper ── the fork, which runs the launcher's arguments
```
"""

import builtins
import contextlib
import fcntl
import itertools
import marshal
import os
import runpy
import select
import shlex
import socket
import subprocess
import sys
import tempfile
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from trainmatrix_kit.worker import exits, processes

# Linux passes at most this many in one message.
_MOST_DESCRIPTORS = 253


class _Request(NamedTuple):
    arguments: list[str]
    env: dict[str, str]
    folder: str
    # The numbers that the descriptors have in the stand-in.
    descriptors: list[int]


class WarmPython(NamedTuple):
    folder: Path
    listener: socket.socket

    @property
    def command(self) -> list[str]:
        """What takes the place of `python`."""
        return [sys.executable, "-I", "-S", str(Path(__file__).with_name("stand_in.py")), self.listener.getsockname()]

    def as_program(self) -> Path:
        """The command as one file. Raises OSError if the folder can hold no program."""
        program = self.folder / "python"
        program.write_text(f'#!/bin/sh\nexec {shlex.join(self.command)} "$@"\n')
        program.chmod(0o700)
        if not os.access(program, os.X_OK):
            raise PermissionError(f"{self.folder} is mounted with noexec")
        return program

    def serve_one(self, close: Callable[[], None] = lambda: None, *, shut_down: bool = True) -> None:
        """Fork for the next request. The fork calls `close` to close what only this process may hold."""
        with self.listener.accept()[0] as connection:

            def keeper() -> int:
                close()
                self.listener.close()
                return _keep(connection, self.folder, shut_down)

            processes.fork(keeper)


@contextlib.contextmanager
def open_warm_python(folder: Path) -> Iterator[WarmPython]:
    """Raises OSError if the folder can hold no socket. Only its owner may be able to enter it."""
    with socket.create_server(str(folder / "forks"), family=socket.AF_UNIX) as listener:
        yield WarmPython(folder, listener)


def _keep(connection: socket.socket, folder: Path, shut_down: bool) -> int:
    """Tell the stand-in how the fork ended, or kill the fork if the stand-in goes first."""
    processes.die_with_parent()
    received = socket.recv_fds(connection, 1, _MOST_DESCRIPTORS)[1]
    with connection.makefile("rb") as requests:
        request = _Request(*marshal.load(requests))
    late_errors = folder / f"fork-{os.getpid()}.exit"

    def child() -> int:
        os.setsid()
        processes.die_with_parent()
        connection.close()
        shared, tempfile.tempdir = os.path.join(tempfile.gettempdir(), ""), None
        _take_over(request, received)
        code = _interpret(request.arguments)
        return exits.shut_down(code, late_errors, shared) if shut_down else code

    pid = processes.fork(child)
    for descriptor in received:
        os.close(descriptor)
    with contextlib.suppress(ConnectionError), processes.child_exits() as ended:
        connection.sendall(marshal.dumps(pid))
        while (code := processes.reap().get(pid)) is None:
            if connection.fileno() in select.select([connection.fileno(), ended], [], [])[0]:
                break
            os.read(ended, 4096)
        else:
            connection.sendall(marshal.dumps((code, late_errors.read_bytes() if late_errors.exists() else b"")))
            return 0
    processes.kill_group(pid)
    return 0


def _take_over(request: _Request, received: Sequence[int]) -> None:
    """The descriptors keep their numbers, as multiprocessing passes those in its arguments."""
    above = max([*request.descriptors, *received]) + 1
    parked = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, above) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(parked, request.descriptors, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.env)
    sys.path[:0] = [path for path in request.env.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", *sys.path)]


def _interpret(arguments: Sequence[str]) -> int:
    """Does what `python ARGUMENTS...` does, and returns its exit code."""
    if not (program := _program(arguments)):
        os.execv(sys.executable, [sys.executable, *arguments])
    kind, target, rest = program
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__dict__["__builtins__"] = builtins
    sys.argv = [kind or target, *rest]
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.getcwd() if kind else os.path.dirname(os.path.realpath(target)))
    try:
        if kind == "-c":
            exec(compile(target, "<string>", "exec"), main.__dict__)
        elif kind == "-m":
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except SystemExit as exited:
        if exited.code is None or isinstance(exited.code, int):
            return exited.code or 0
        print(exited.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _program(arguments: Sequence[str]) -> tuple[str, str, Sequence[str]] | None:
    """`-c`, `-m` or nothing, then the code, module or script, and then its own arguments.

    None if there is an option that this interpreter was not started with, which only a new one can honour.
    """
    # multiprocessing gives its processes these.
    in_effect = {"-u", *subprocess._args_from_interpreter_flags()}  # type: ignore[attr-defined]
    match list(itertools.dropwhile(in_effect.__contains__, arguments)):
        case ["-c" | "-m" as kind, target, *rest]:
            return kind, target, rest
        case [script, *rest] if not script.startswith("-") and os.path.isfile(script):
            return "", script, rest
    return None
