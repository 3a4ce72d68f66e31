"""Joining a Ray cluster, and the connection to each of its nodes."""

import contextlib
import logging
import math
import pickle
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import ray

from trainmatrix.base.errors import MachineryError, UsageError
from trainmatrix.execution.sites.nodes.cluster import SILENT_SECONDS
from trainmatrix.execution.sites.nodes.messages import Request
from trainmatrix.execution.sites.ray import actors

_CONNECT_SECONDS = 10.0
_LISTEN_SECONDS = 0.05
_FINISH_SECONDS = 4.5
_LEAST_BYTES_A_SECOND = 100_000


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    if address != "auto":
        _require_open_port(address)
    ray.cloudpickle.register_pickle_by_value(actors)
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
        raise MachineryError(f"Cannot join the Ray cluster at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _require_open_port(address: str) -> None:
    """Ray itself goes on trying a closed port for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.scheme not in ("", "ray"):
        raise UsageError(f"--ray takes auto, HOST:PORT or ray://HOST:PORT, and not {address!r}.")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise MachineryError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. "
            "Give the address that `ray start --head` printed."
        ) from error


def on_nodes(ids: Sequence[str]) -> dict[str, str]:
    """The label selector for any of these nodes."""
    return {"ray.io/node-id": f"in({','.join(ids)})"}


class NodeConnection:
    """A connection to the process on one node. Nothing here waits: `pending` is what to wait for before `collect`."""

    def __init__(self, node: str) -> None:
        self.inbox: deque[bytes] = deque()
        # Why the connection can no longer be used.
        self.broken: str | None = None
        self._unsent: list[bytes] = []
        # When the pending call was made, and the bytes that it carries. The first call also starts the actor.
        self._asked, self._carried = math.inf, 0
        pinned = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        self._relay = ray.remote(actors.Relay).options(num_cpus=0, scheduling_strategy=pinned).remote()
        self.pending: Any = self._relay.exchange.remote([], _LISTEN_SECONDS)

    def send(self, request: Request) -> None:
        self._unsent.append(pickle.dumps(request))

    def collect(self) -> None:
        try:
            frames, last_line = ray.get(self.pending)
        except ray.exceptions.RayError as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            self.broken = f"Ray lost it ({lines[-1][:300] if lines else type(error).__name__})"
            return
        self.inbox += frames
        if last_line is not None:
            self.broken = f"trainmatrix ended there ({last_line})"
            return
        self._asked, self._carried = time.monotonic(), sum(map(len, self._unsent))
        self.pending, self._unsent = self._relay.exchange.remote(self._unsent, _LISTEN_SECONDS), []

    def note_silence(self) -> None:
        """Ray itself takes minutes to give up a call to a node that is cut off."""
        if (silent := time.monotonic() - self._asked) > SILENT_SECONDS + self._carried / _LEAST_BYTES_A_SECOND:
            self.broken = f"it has not answered for {silent:.0f} s"

    def finish(self) -> Any:
        self.broken = self.broken or "it was closed"
        return self._relay.finish.remote()


def listen(connections: Sequence[NodeConnection], seconds: float, others: Sequence[Any] = ()) -> list[Any]:
    """Wait for any of the connections or of the `others`, and return those of the `others` that are ready."""
    connections = [connection for connection in connections if not connection.broken]
    if not (awaited := [*others, *(connection.pending for connection in connections)]):
        return []
    ray.wait(awaited, timeout=seconds)
    ready = set(ray.wait(awaited, num_returns=len(awaited), timeout=0)[0])
    for connection in connections:
        connection.collect() if connection.pending in ready else connection.note_silence()
    return [other for other in others if other in ready]


def close_all(connections: Sequence[NodeConnection]) -> None:
    """Give the nodes a moment to clean up. One that takes longer goes on with it after the harness has left."""
    with contextlib.suppress(ray.exceptions.RayError, ConnectionError):
        if finishing := [connection.finish() for connection in connections if not connection.broken]:
            ray.wait(finishing, num_returns=len(finishing), timeout=_FINISH_SECONDS)
