"""Catching signals to this process, and killing a child process together with all that it started.

The watcher process of `killed_on_exit` runs this file by its path, so it imports nothing of trainmatrix.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

# Waits for a line. If its input ends without one, the process that held the other end was killed.
_WAIT = 'read -r line || exec "$@"'


@dataclass
class Interruption:
    requested: bool = False


@contextmanager
def catch_interruptions() -> Iterator[Interruption]:
    """A repeated signal changes nothing: CI sends a second one while the reports are being written."""
    interruption = Interruption()

    def note(*_: object) -> None:
        interruption.requested = True

    # The last two are how batch systems warn of a time limit.
    caught = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
        caught.append(signal.SIGHUP)
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in caught if on_main_thread}
    try:
        yield interruption
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def kill_marked(variable: str, mark: str, session: int | None = None) -> None:
    """Kill the processes in `session`, those whose `variable` is `mark`, and the descendants of both."""
    deadline = time.monotonic() + 1
    while processes := _marked(variable, mark, session):
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        if time.monotonic() > deadline:
            return
        time.sleep(0.01)


@contextmanager
def killed_on_exit(variable: str, mark: str) -> Iterator[None]:
    """If this process dies inside the block, even by SIGKILL, a watcher kills the processes with this mark."""
    # By path, because the watcher needs only psutil, and -P keeps this folder's modules from hiding Python's own.
    command = ["/bin/sh", "-c", _WAIT, "sh", sys.executable, "-P", __file__, variable, mark]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as watcher:
        try:
            yield
        finally:
            watcher.communicate(b"\n")


def _marked(variable: str, mark: str, session: int | None) -> set[psutil.Process]:
    found = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if os.getsid(pid) == session or process.environ().get(variable) == mark:
                found |= {process, *process.children(recursive=True)}
    return {process for process in found if _alive(process)}


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


if __name__ == "__main__":
    kill_marked(sys.argv[1], sys.argv[2])
