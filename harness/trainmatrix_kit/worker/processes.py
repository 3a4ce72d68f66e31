"""Forking, reaping and ending processes, so that none outlives the one that answers for it."""

import contextlib
import ctypes
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A process stuck in the GPU driver ignores even SIGKILL, and waiting for it would hang the whole run.
_PATIENCE = 10.0
# These remove the shared memory of processes that were killed, and then exit, so they are given a moment.
_JANITORS = (b"multiprocessing.resource_tracker", b"torch_shm_manager")
_JANITOR_PATIENCE = 1.0


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Make daemonised descendants children of this process, where `end_descendants` finds them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def finish_turns() -> None:
    """Keep a thread that wakes from taking the core of one that runs, in this process and all that it starts.

    gloo's socket thread spins on a lock that the sending thread holds. If it has pushed that thread off its core, it
    spins for a whole time slice, and with more ranks than cores that is most of what a collective costs.
    """
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def fork(child: Callable[[], int]) -> int:
    """Run `child` in a new process, which exits with what it returns and never comes back to the caller's code."""
    _flush()
    if pid := os.fork():
        return pid
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        code = child()
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


@contextlib.contextmanager
def child_exits() -> Iterator[int]:
    """A descriptor that becomes readable when a child ends."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    try:
        yield readable
    finally:
        signal.set_wakeup_fd(-1)
        os.close(readable)
        os.close(writable)


def reap() -> dict[int, int]:
    """The exit codes of the children that have ended, by process id; minus the signal for one that was killed."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return f"was killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def end_descendants(spare: Collection[int] = ()) -> None:
    """Kill and reap every process under this one, but for the children in `spare` and what is under them."""
    began = time.monotonic()
    while (doomed := _descendants(spare)) and (waited := time.monotonic() - began) < _PATIENCE:
        for pid in doomed:
            if waited < _JANITOR_PATIENCE and _is_janitor(pid):
                continue
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
        for pid in doomed:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


def _is_janitor(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        command = file.read()
        return any(name in command for name in _JANITORS)
    return False


def _descendants(spare: Collection[int]) -> list[int]:
    if not os.path.isdir("/proc/self"):
        return []
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    children: dict[int, list[int]] = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(entry))
    found = [pid for pid in children.get(os.getpid(), []) if pid not in spare]
    for pid in found:
        found.extend(children.get(pid, []))
    return found
