"""Forks, reaps and ends processes, so that none outlives the process that started it."""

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
_KILL_TIMEOUT = 10.0
# These helpers remove the shared memory of killed processes and then exit, so they get a grace period.
_CLEANUP_HELPERS = (b"multiprocessing.resource_tracker", b"torch_shm_manager")
_CLEANUP_GRACE = 1.0


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Make daemonised descendants children of this process, where `end_descendants` finds them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def use_batch_scheduling() -> None:
    """Keep a waking thread from preempting a running one, in this process and its descendants.

    gloo's socket thread spins on a lock that the sending thread holds. If it has preempted that thread, it spins for a
    whole time slice. With more ranks than cores, that is most of the cost of a collective.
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


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def end_descendants(keep: Collection[int] = ()) -> None:
    """Kill and reap every descendant of this process, except the children in `keep` and their descendants."""
    began = time.monotonic()
    while (remaining := _descendants(keep)) and (waited := time.monotonic() - began) < _KILL_TIMEOUT:
        for pid in remaining:
            if waited < _CLEANUP_GRACE and _is_cleanup_helper(pid):
                continue
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
        for pid in remaining:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


def busy_program() -> str:
    """Of the descendants that are working now and are not Python, the name of the one that has worked longest."""
    busy = [(0, "")]
    for pid in _descendants(()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            fields, name = stat.read().rpartition(b")")[2].split(), os.path.basename(os.readlink(f"/proc/{pid}/exe"))
            if fields[0] in (b"R", b"D") and not name.startswith("python"):
                busy.append((int(fields[11]) + int(fields[12]), name))
    return max(busy)[1]


def _is_cleanup_helper(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        command = file.read()
        return any(name in command for name in _CLEANUP_HELPERS)
    return False


def _descendants(keep: Collection[int]) -> list[int]:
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
    found = [pid for pid in children.get(os.getpid(), []) if pid not in keep]
    for pid in found:
        found.extend(children.get(pid, []))
    return found
