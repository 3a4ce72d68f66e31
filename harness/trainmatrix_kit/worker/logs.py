"""A rank's output, of which only the head and the tail are kept."""

import os
import time

from trainmatrix_kit.wire.masking import Masker

HEAD = 256 * 1024
TAIL = 768 * 1024
# Extra bytes kept on both sides of the omitted middle, so that a secret which spans the cut is still masked.
_MARGIN = 16 * 1024


class CappedLog:
    """A pipe that a rank writes to, and what has been read from it."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self.readable, self.writable = os.pipe()
        os.set_blocking(self.readable, False)
        self._head, self._tail, self._size = bytearray(), bytearray(), 0
        self.written = 0.0

    def read(self) -> bool:
        """Read what is available, and return whether there was anything."""
        try:
            data = os.read(self.readable, 1 << 20)
        except BlockingIOError:
            return False
        self.add(data)
        return bool(data)

    def add(self, data: bytes) -> None:
        self._size += len(data)
        self.written = time.monotonic() if data else self.written
        room = HEAD + _MARGIN - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -TAIL - _MARGIN]

    def content(self) -> bytes:
        if self._size <= HEAD + TAIL:
            return bytes(self._head + self._tail)
        whole = self._size == len(self._head) + len(self._tail)
        head = self._masker.data(bytes(self._head + self._tail[: 2 * _MARGIN] if whole else self._head))
        tail = self._masker.data(bytes(self._head[-2 * _MARGIN :] + self._tail if whole else self._tail))
        head, tail = head[:-_MARGIN][:HEAD], tail[_MARGIN:][-TAIL:]
        return head + f"\n[trainmatrix: {self._size - len(head) - len(tail):,} bytes left out]\n".encode() + tail

    def latest_line(self) -> str:
        """Without reading on. A line that has not ended may hold half a secret, so the one before it is taken."""
        end = bytes(self._head[-_MARGIN:] + self._tail[-_MARGIN:])[-_MARGIN:]
        lines = self._masker.data(end).decode(errors="replace").replace("\r", "\n").split("\n")
        whole = lines[1:-1] if self._size > _MARGIN else lines[:-1]
        return next((line.strip()[:500] for line in reversed(whole) if line.strip()), "")

    def last_line(self) -> str:
        self.read()
        lines = self._masker.data(self.content()).decode(errors="replace").strip().splitlines()
        return lines[-1].removeprefix("E ").strip()[:500] if lines else ""
