"""A rank's output, of which only the head and the tail are kept."""

import os

HEAD = 256 * 1024
TAIL = 768 * 1024


class CappedLog:
    """A pipe that a rank writes to, and what has been read from it."""

    def __init__(self) -> None:
        self.readable, self.writable = os.pipe()
        os.set_blocking(self.readable, False)
        self._head, self._tail, self._size = bytearray(), bytearray(), 0

    def read(self) -> bool:
        """Take in what is waiting, and say whether there was any."""
        try:
            data = os.read(self.readable, 1 << 20)
        except BlockingIOError:
            return False
        self.add(data)
        return bool(data)

    def add(self, data: bytes) -> None:
        self._size += len(data)
        room = HEAD - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-TAIL]

    def content(self) -> bytes:
        lost = self._size - len(self._head) - len(self._tail)
        gap = f"\n[trainmatrix: {lost:,} bytes left out]\n".encode() if lost else b""
        return bytes(self._head + gap + self._tail)
