"""Frees the locks that killed builds of operators leave behind."""

import contextlib
import glob
import os
import time

_LOCK_GRACE = 0.5


def unlock_operators() -> None:
    """A process that was killed while it compiled, in this run or an earlier one, must not hold up the next."""
    if folder := os.environ.get("TRAINMATRIX_OPERATORS"):
        remove_abandoned_locks(folder)


def remove_abandoned_locks(folder: str) -> None:
    """Remove the lock of each torch extension in `folder` whose build was killed. No other worker may use the folder.

    A torch that locks with `FileBaton`, as 2.8 does, waits for as long as that file exists. The builder holds it open,
    and makes it executable. The file of a later torch is not executable, and stays, since the kernel frees that lock.
    """
    locks = glob.glob(os.path.join(glob.escape(folder), "*", "lock")) if os.path.isdir("/proc/self") else []
    for lock in locks:
        with contextlib.suppress(OSError):
            if (found := os.stat(lock)).st_mode & 0o100 and not _is_open(os.path.realpath(lock)):
                # A builder closes its lock a moment before it removes it.
                time.sleep(_LOCK_GRACE)
                if os.stat(lock).st_ctime_ns == found.st_ctime_ns:
                    # Whoever waits for the lock would load the library next, which is old or half written.
                    for library in glob.glob(os.path.join(glob.escape(os.path.dirname(lock)), "*.so")):
                        os.remove(library)
                    os.remove(lock)


def _is_open(path: str) -> bool:
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor) == path:
                return True
    return False
