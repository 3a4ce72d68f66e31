"""Turns Ctrl-C, SIGTERM and SIGHUP into a request that the run reads when it is safe to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class Interruption:
    requested: bool = False


@contextlib.contextmanager
def catch_interruptions() -> Iterator[Interruption]:
    """A repeated signal changes nothing: CI sends a second one while the reports are being written."""
    interruption = Interruption()

    def note(*_: object) -> None:
        interruption.requested = True

    caught = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
        caught.append(signal.SIGHUP)
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in caught if on_main_thread}
    try:
        yield interruption
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
