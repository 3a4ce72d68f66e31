"""Frames over a process's standard streams, which is all that srun carries.

A frame is a marked line of base64, so whatever a prolog prints there is passed over. Neither end would notice a cable
that is pulled, so each sends an empty line while it has nothing to say.
"""

import base64
import contextlib
import os
import queue
import threading
import time
from collections import deque

_MARK = b"trainmatrix:"
_BEAT_SECONDS = 2.0


class LineStream:
    """It has the methods of a `multiprocessing` connection. Sending never waits."""

    def __init__(self, reading: int, writing: int, arrived: threading.Event | None = None) -> None:
        self._arrived = arrived or threading.Event()
        self._frames: deque[bytes] = deque()
        self._ended = False
        self._heard: float | None = None
        self._unsent: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(os.dup(reading),), daemon=True).start()
        threading.Thread(target=self._write, args=(os.dup(writing),), daemon=True).start()

    @property
    def silent_for(self) -> float:
        """The seconds since the other end was last heard, and 0 until it has been."""
        return time.monotonic() - self._heard if self._heard else 0.0

    def send_bytes(self, frame: bytes, /) -> None:
        self._unsent.put(frame)

    def poll(self, seconds: float, /) -> bool:
        if seconds and not self._frames and not self._ended:
            self._arrived.wait(seconds)
            self._arrived.clear()
        return bool(self._frames) or self._ended

    def recv_bytes(self) -> bytes:
        """After `poll` has returned True."""
        if not self._frames:
            raise EOFError
        return self._frames.popleft()

    def _read(self, descriptor: int) -> None:
        pending: list[bytes] = []
        with contextlib.suppress(OSError, ValueError), open(descriptor, "rb", buffering=0) as stream:
            while data := stream.read(1 << 20):
                *ends, rest = data.split(b"\n")
                for end in ends:
                    _, marked, text = b"".join([*pending, end]).partition(_MARK)
                    pending = []
                    if marked:
                        self._frames.append(base64.b64decode(text))
                        self._arrived.set()
                pending.append(rest)
                self._heard = time.monotonic() if self._heard or self._frames else None
        self._ended = True
        self._arrived.set()

    def _write(self, descriptor: int) -> None:
        with contextlib.suppress(OSError), open(descriptor, "wb") as stream:
            while not self._ended:
                with contextlib.suppress(queue.Empty):
                    stream.write(_MARK + base64.b64encode(self._unsent.get(timeout=_BEAT_SECONDS)))
                stream.write(b"\n")
                stream.flush()
