"""The connections between the supervisors of a cell that spans nodes: from the first node to each of the others.

They use none of the framework's collectives, and are not encrypted, as those are not either.
"""

import contextlib
import fcntl
import hmac
import json
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from trainmatrix_kit.wire.protocol import Go, Part
from trainmatrix_kit.worker.channel import Message
from trainmatrix_kit.worker.loop import Loop

#: Seconds for the nodes to connect. A connection whose other end answers nothing is given up after as many.
PATIENCE = 40

# The lengths of a message's JSON and of the bytes that follow it.
_LENGTHS = struct.Struct("!IQ")
# A node's number and the cell's token.
_GREETING = struct.Struct("!I32s")
_SIOCGIFADDR = 0x8915

Receiver = Callable[[Message, bytes], object]


class Peer:
    """Sending never waits, since two nodes that both waited for the other to read would wait for ever."""

    def __init__(self, connection: socket.socket, loop: Loop) -> None:
        self.socket, self._loop = connection, loop
        self.own_address, self.address = (
            _plain(name[0]) for name in (connection.getsockname(), connection.getpeername())
        )
        self.open = True
        self.receive: Receiver = lambda *_: None
        self._unsent: deque[memoryview] = deque()
        self._unread = bytearray()
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": PATIENCE * 1000}
        for name, value in options.items():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def listen(self, receive: Receiver) -> None:
        self.receive = receive
        if self.open:
            self._loop.readers[self.socket.fileno()] = self._read

    def send(self, message: Mapping[str, Any], content: bytes = b"") -> None:
        if self.open:
            text = json.dumps(message).encode()
            self._unsent += map(memoryview, filter(None, (_LENGTHS.pack(len(text), len(content)) + text, content)))
            self._loop.writers[self.socket.fileno()] = self._write

    def close(self) -> None:
        if self.open:
            self.open = False
            self._loop.readers.pop(self.socket.fileno(), None)
            self._loop.writers.pop(self.socket.fileno(), None)
            self.socket.close()

    def _write(self) -> None:
        try:
            while self._unsent:
                self._unsent[0] = self._unsent[0][self.socket.send(self._unsent[0]) :]
                if not self._unsent[0]:
                    self._unsent.popleft()
        except BlockingIOError:
            return
        except OSError:
            # Reading finds the connection closed, once it has taken what had arrived.
            self._unsent.clear()
        del self._loop.writers[self.socket.fileno()]

    def _read(self) -> None:
        try:
            data = self.socket.recv(1 << 22)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            return self.close()
        self._unread += data
        while len(self._unread) >= _LENGTHS.size:
            text, content = _LENGTHS.unpack_from(self._unread)
            middle = _LENGTHS.size + text
            if len(self._unread) < middle + content:
                return
            whole = bytes(self._unread[: middle + content])
            del self._unread[: middle + content]
            self.receive(json.loads(whole[_LENGTHS.size : middle]), whole[middle:])


def open_listener() -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN)


def admit(listener: socket.socket, part: Part, loop: Loop, given_up: Callable[[], bool]) -> dict[int, Peer]:
    """On the first node: the other nodes that connect in time, by number. Whoever lacks the token is turned away."""
    peers: dict[int, Peer] = {}
    strangers: dict[socket.socket, bytes] = {}

    def accept() -> None:
        with contextlib.suppress(OSError):
            connection, _ = listener.accept()
            strangers[connection] = b""
            loop.readers[connection.fileno()] = partial(identify, connection)

    def identify(connection: socket.socket) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = connection.recv(_GREETING.size - len(strangers[connection]))
        strangers[connection] += data
        if data and len(strangers[connection]) < _GREETING.size:
            return
        del loop.readers[connection.fileno()]
        node, token = _GREETING.unpack(strangers.pop(connection).ljust(_GREETING.size))
        if hmac.compare_digest(token, part["token"].encode()):
            peers[node] = Peer(connection, loop)
        else:
            connection.close()

    listener.setblocking(False)
    loop.readers[listener.fileno()] = accept
    deadline = time.monotonic() + PATIENCE
    while len(peers) < part["nodes"] - 1 and time.monotonic() < deadline and not given_up():
        loop.turn(deadline - time.monotonic())
    for connection in (listener, *strangers):
        del loop.readers[connection.fileno()]
        connection.close()
    return dict(sorted(peers.items()))


def join(go: Go, part: Part, loop: Loop) -> Peer:
    """On any other node: the connection to the first. Raises OSError if there is none."""
    connection = socket.create_connection((go["address"], go["port"]), PATIENCE / 2)
    connection.sendall(_GREETING.pack(part["node"], part["token"].encode()))
    return Peer(connection, loop)


def interface_of(address: str) -> str | None:
    """The network interface whose first IPv4 address this is."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asking:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if (
                    socket.inet_ntoa(fcntl.ioctl(asking, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24])
                    == address
                ):
                    return name
    return None


def _plain(address: str) -> str:
    """A socket that serves both kinds of address writes IPv4 in IPv6's form."""
    return address.removeprefix("::ffff:")
