"""The ranks of a group that are on this node. It takes orders and reports events, so the group may be elsewhere.

Orders: "start", "send", "extra-ranks", "end-extra-ranks", "share", "stacks" and "end".
Events: "message", "exited", "share", "stacks", "problem" and "ended".
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trainmatrix_kit.exchange import ANNOUNCEMENTS, SHARED_SCRATCH, write_whole
from trainmatrix_kit.launcher import ADDRESSES, WARM_PYTHON, rank_variables
from trainmatrix_kit.resizing import extra_rank_variables
from trainmatrix_kit.worker import processes
from trainmatrix_kit.worker.channel import Lines, Message
from trainmatrix_kit.worker.peers import Receiver, interface_of
from trainmatrix_kit.worker.ranks import Launcher, Rank, stacks_of
from trainmatrix_kit.worker.state import CellState
from trainmatrix_kit.worker.variables import cell_variables
from trainmatrix_kit.worker.warm_python import open_warm_python

_LARGEST_JUNIT = 64 * 1024 * 1024
# A network file system may take a moment to show a folder that another node has made.
_SHARED_SECONDS = 5.0


class NodeRanks:
    def __init__(self, cell: CellState, report: Receiver) -> None:
        self._cell, self._report = cell, report
        self._launcher = Launcher(cell.run, cell.watched.modules, cold=cell.cold, close=self._close_in_child)
        self._resources = contextlib.ExitStack()
        self._scratch = Path()
        self._group: Message = {}
        self._ranks: dict[int, Rank] = {}
        self._extra_ranks: list[Rank] = []
        self._announcements: int | None = None
        self._announced = Lines()
        self._warm_python = ""

    def obey(self, order: Message, content: bytes = b"") -> None:
        match order["kind"]:
            case "start":
                self._start(order)
            case _ if not self._group:
                pass
            case "send" if channel := self._ranks[order["rank"]].channel:
                with contextlib.suppress(ConnectionError):
                    channel.send(order["message"])
            case "extra-ranks":
                self._start_extra_ranks(order["devices"], order["folder"], order["port"])
            case "end-extra-ranks":
                for extra in self._extra_ranks:
                    if extra.code is None:
                        processes.kill_group(extra.pid)
            case "share":
                (path := self._scratch / order["path"]).parent.mkdir(parents=True, exist_ok=True)
                write_whole(path, content)
            case "stacks":
                asked = [rank for number, rank in self._ranks.items() if number in order["ranks"]]
                self._tell("stacks", stacks=stacks_of(asked))
            case "end":
                self.end()
                self._tell("ended")

    def end(self) -> None:
        """End the ranks and all below them, send their JUnit files, and remove their folder."""
        self._resources.close()
        self._group, self._ranks, self._extra_ranks, self._announcements = {}, {}, [], None

    def _tell(self, kind: str, **fields: object) -> None:
        self._report({"kind": kind, **fields}, b"")

    def _watch(self, descriptor: int, handler: Callable[[], object]) -> None:
        self._cell.loop.readers[descriptor] = handler
        self._resources.callback(self._cell.loop.readers.pop, descriptor, None)

    def _close_in_child(self) -> None:
        channels = (self._cell.server, *(rank.channel for rank in self._ranks.values()))
        for channel in filter(None, channels):
            channel.socket.close()
        for peer in self._cell.peers.values():
            peer.socket.close()

    def _start(self, group: Message) -> None:
        cell, self._group = self._cell, group
        self._scratch = Path(tempfile.mkdtemp(prefix="", dir=cell.home))
        self._resources.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        self._resources.callback(self._send_junit)
        if group["shared"] and not _appears(Path(group["shared"])):
            folder, first = Path(group["shared"]).parents[1], cell.names[0]
            return self._tell("problem", reason=f"{cell.name} does not see what {first} wrote into --shared {folder}")
        exits = self._resources.enter_context(processes.child_exits())
        self._resources.callback(self._end_processes)
        self._watch(exits, partial(self._reap, exits))
        self._warm_python = "" if cell.cold else self._offer_warm_python()
        if cell.peers:
            os.mkfifo(self._scratch / "announcements")
            # It is open for writing too, so that it never reads as ended between two writers.
            self._announcements = os.open(self._scratch / "announcements", os.O_RDWR | os.O_NONBLOCK)
            self._resources.callback(os.close, self._announcements)
            self._watch(self._announcements, self._share)
        for number, log in cell.logs.items():
            env = self._variables() | {"TRAINMATRIX_DEADLINE": repr(cell.deadline)}
            if cell.run["launch"] == "ranks" or cell.peers:
                env |= rank_variables(number, cell.size, group["port"], len(cell.logs), group["addresses"][0])
            rank = self._launcher.start(number, self._scratch / f"rank-{number}", env, log, group["ended"])
            self._ranks[number] = rank
            self._watch(log.readable, log.read)
            if rank.channel:
                self._watch(rank.channel.socket.fileno(), partial(self._listen, rank))

    def _offer_warm_python(self) -> str:
        """Its path, or nothing if the scratch folder cannot hold it. Launchers then start new interpreters."""
        try:
            python = self._resources.enter_context(open_warm_python(self._scratch))
            program = python.as_program()
        except OSError:
            return ""
        self._watch(python.listener.fileno(), partial(python.serve_one, self._close_in_child))
        return str(program)

    def _variables(self) -> dict[str, str]:
        cell, group = self._cell, self._group
        env = cell_variables(cell.run, self._scratch) | {WARM_PYTHON: self._warm_python}
        if not cell.peers:
            return env
        env |= {ANNOUNCEMENTS: str(self._scratch / "announcements"), ADDRESSES: ",".join(group["addresses"])}
        env |= {SHARED_SCRATCH: group["shared"] or ""}
        # These two would take the address of the host's name, which on many systems is a loopback one. NCCL chooses.
        interface = interface_of(next(iter(cell.peers.values())).own_address)
        unset = [name for name in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME") if name not in os.environ]
        return (dict.fromkeys(unset, interface) if interface else {}) | env

    def _start_extra_ranks(self, devices: int, name: str, port: int) -> None:
        """They take the places of the cell's first ranks."""
        cell, group, folder = self._cell, self._group, self._scratch / name
        per_node = len(cell.logs) if cell.peers else devices
        folder.mkdir(parents=True, exist_ok=True)
        self._extra_ranks = []
        for number in range(cell.node * per_node, min(devices, (cell.node + 1) * per_node)):
            env = self._variables() | extra_rank_variables(devices, folder)
            env |= rank_variables(number, devices, port, per_node, group["addresses"][0])
            env |= {SHARED_SCRATCH: f"{group['shared']}/{name}"} if group["shared"] else {}
            log = cell.logs[min(cell.logs)]
            self._extra_ranks.append(self._launcher.start(number, folder / f"extra-{number}", env, log, None))

    def _share(self) -> None:
        """Report the files that ranks have announced, for the other nodes to get copies of."""
        with contextlib.suppress(BlockingIOError):
            while self._announcements is not None:
                for line in self._announced.feed(os.read(self._announcements, 65536)):
                    path = Path(os.fsdecode(line))
                    self._report({"kind": "share", "path": str(path.relative_to(self._scratch))}, path.read_bytes())

    def _listen(self, rank: Rank) -> None:
        if not rank.channel:
            return
        lines = rank.channel.read()
        # What a rank announced before it spoke must arrive before its words.
        self._share()
        for message in map(json.loads, lines or []):
            rank.collected |= message["kind"] == "collected"
            if message["kind"] == "finished":
                rank.expected = message["code"]
            elif message["kind"] == "extra-ranks":
                message["folder"] = str(Path(message["folder"]).relative_to(self._scratch))
            self._tell("message", rank=rank.number, message=message)
        if lines is None:
            self._close_channel(rank)

    def _close_channel(self, rank: Rank) -> None:
        if rank.channel:
            self._cell.loop.readers.pop(rank.channel.socket.fileno(), None)
            rank.channel.socket.close()
            rank.channel = None

    def _reap(self, exits: int) -> None:
        os.read(exits, 4096)
        ended = processes.reap()
        self._share()
        for rank in (*self._ranks.values(), *self._extra_ranks):
            if rank.code is None and rank.pid in ended:
                rank.code = ended[rank.pid]
                extra = rank in self._extra_ranks
                last_line = "" if extra else self._last_words(rank)
                self._tell("exited", rank=rank.number, extra=extra, code=rank.code, last_line=last_line)

    def _last_words(self, rank: Rank) -> str:
        """Take in what a rank that has exited left, and return its last line if it never came to its checks."""
        # Without blocking, because a process that it left behind may hold the socket open.
        with contextlib.suppress(BlockingIOError):
            while rank.channel:
                rank.channel.socket.setblocking(False)
                self._listen(rank)
        self._close_channel(rank)
        log = self._cell.logs[rank.number]
        with contextlib.suppress(FileNotFoundError):
            if rank.collected and rank.code != rank.expected:
                log.read()
                log.add(rank.late_errors.read_bytes())
        return "" if rank.collected or self._cell.run["command"] else log.last_line()

    def _end_processes(self) -> None:
        # Outside Linux descendants cannot be listed, so the ranks' process groups are killed instead.
        for rank in (*self._ranks.values(), *self._extra_ranks) if sys.platform != "linux" else ():
            processes.kill_group(rank.pid)
        processes.end_descendants()
        for rank in self._ranks.values():
            self._close_channel(rank)

    def _send_junit(self) -> None:
        for number in self._cell.logs:
            junit = self._scratch / f"rank-{number}.xml"
            if junit.is_file() and junit.stat().st_size > _LARGEST_JUNIT:
                self._tell(
                    "problem", reason=f"rank {number} wrote a JUnit file of more than {_LARGEST_JUNIT >> 20} MiB"
                )
            elif junit.is_file():
                self._cell.send_file(f"rank-{number}{self._group['suffix']}.xml", junit.read_bytes())


def _appears(folder: Path) -> bool:
    deadline = time.monotonic() + _SHARED_SECONDS
    while not folder.is_dir() and time.monotonic() < deadline:
        time.sleep(0.1)
    return folder.is_dir()
