"""A cell's progress. It is kept when one group of ranks is replaced by the next."""

import base64
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainmatrix_kit.wire.protocol import CheckReport, Done, File, Mark, Output, RankReport, Run, Stage
from trainmatrix_kit.worker import processes
from trainmatrix_kit.worker.channel import Channel
from trainmatrix_kit.worker.imported import WatchedPackages
from trainmatrix_kit.worker.logs import CappedLog
from trainmatrix_kit.worker.loop import Loop
from trainmatrix_kit.worker.peers import Peer

OUTPUT_SECONDS = 2.0
# A cell that has nothing new to tell reports this often.
_SILENT_SECONDS = 6.0
_ALONE = (
    "its ranks imported torch and never formed a process group, so each ran on its own and no collective was tested; "
    "call torch.distributed.init_process_group"
)


@dataclass(kw_only=True)
class CellState:
    run: Run
    server: Channel
    home: Path
    cold: bool
    deadline: float
    # This node's number among the cell's, and the cell's ranks on all of them.
    node: int
    size: int
    # By rank, for the ranks of this node.
    logs: dict[int, CappedLog]
    watched: WatchedPackages
    loop: Loop = field(default_factory=Loop)
    # For a cell that spans nodes: their names, and this supervisor's connections by node.
    names: list[str] = field(default_factory=list)
    peers: dict[int, Peer] = field(default_factory=dict)
    # Whether no more ranks may start, as when a node is lost.
    given_up: bool = False
    # The watched modules that its ranks imported, each with its file.
    origins: dict[str, str] = field(default_factory=dict)
    packages: set[str] = field(default_factory=set)
    hidden: dict[str, str] = field(default_factory=dict)
    # For each rank that has finished, whether it imported torch and formed no process group.
    alone: list[bool] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    ended: list[str] = field(default_factory=list)
    status: Literal["finished", "deselected", "crashed", "timed-out"] = "finished"
    reason: str = ""
    stacks: dict[str, str] = field(default_factory=dict)
    exit_codes: list[int] = field(default_factory=list)
    # The fields of `phases` in results.json, summed over its groups of ranks.
    phases: dict[str, float] = field(default_factory=dict)
    _output_read: float = field(default_factory=time.monotonic)
    _output_sent: float = field(default_factory=time.monotonic)
    _check_sent: str | None = None

    @property
    def name(self) -> str:
        return self.names[self.node]

    @property
    def shared(self) -> Path | None:
        """This cell's folder on the file system that all its nodes see. The first node makes it."""
        part = self.run.get("part")
        return Path(part["shared"]) if part and part["shared"] else None

    def node_of(self, rank: int) -> int:
        return rank // len(self.logs)

    def who(self, rank: int) -> str:
        return f"rank {rank} on {self.names[self.node_of(rank)]}" if self.names else f"rank {rank}"

    def send_file(self, name: str, content: bytes) -> None:
        self.server.send(
            File(kind="file", ticket=self.run["ticket"], name=name, base64=base64.b64encode(content).decode())
        )

    def give_up(self, reason: str) -> None:
        self.crash(reason)
        self.given_up = True

    def send_output(self, check: str | None = None) -> None:
        """`check` is the one that the ranks are in, which only the first node knows."""
        if (now := time.monotonic()) < self._output_read + OUTPUT_SECONDS:
            return
        latest = max(self.logs.values(), key=lambda log: log.written)
        line = latest.latest_line() if latest.written > self._output_read else ""
        self._output_read = now
        silent = not line and now >= self._output_sent + _SILENT_SECONDS
        program = processes.busy_program() if silent else ""
        if line or program or check != self._check_sent or (silent and check is not None):
            self.server.send(Output(kind="output", ticket=self.run["ticket"], line=line, check=check, program=program))
        elif not silent:
            return
        self._output_sent, self._check_sent = now, check

    def crash(self, reason: str) -> None:
        if self.status in ("finished", "deselected"):
            self.status, self.reason = "crashed", reason

    def end_check(self, name: str, reports: list[RankReport]) -> None:
        self.ended.append(name)
        self.send_check(name, reports)

    def send_check(self, name: str, reports: list[RankReport], *, part: str = "", stage: Stage = "ended") -> None:
        ticket = self.run["ticket"]
        self.server.send(CheckReport(kind="check", ticket=ticket, name=name, reports=reports, part=part, stage=stage))

    def done(self) -> Done:
        ran = bool(self.ended and self.alone)
        done = Done(
            kind="done",
            ticket=self.run["ticket"],
            status=self.status,
            reason=self.reason,
            stacks=self.stacks,
            exit_codes=self.exit_codes,
            marks=self.marks,
            phases=self.phases,
            notes=[_ALONE] if ran and self.size > 1 and not self.run.get("script") and all(self.alone) else [],
        )
        # A script's imports are in processes of its own.
        if ran and not self.run.get("script"):
            done["imported"] = self.watched.imported(self.origins)
            done["packages"] = sorted(self.packages)
            done["notes"] += [
                f"the tests imported {file}, so they say nothing about the installed {name}"
                for name, file in self.hidden.items()
            ]
        return done
