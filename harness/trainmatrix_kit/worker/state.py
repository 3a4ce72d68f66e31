"""How far a cell has come. It lasts from one team of ranks to the next."""

from dataclasses import dataclass, field
from typing import Literal

from trainmatrix_kit.channel import Channel
from trainmatrix_kit.protocol import CheckEnded, Done, RankReport, Run
from trainmatrix_kit.worker.logs import CappedLog


@dataclass(kw_only=True)
class CellState:
    run: Run
    server: Channel
    cold: bool
    deadline: float
    logs: list[CappedLog]
    ended: list[str] = field(default_factory=list)
    status: Literal["finished", "deselected", "crashed", "timed-out"] = "finished"
    reason: str = ""
    stacks: dict[str, str] = field(default_factory=dict)
    exit_codes: list[int] = field(default_factory=list)

    def crash(self, reason: str) -> None:
        if self.status in ("finished", "deselected"):
            self.status, self.reason = "crashed", reason

    def end_check(self, name: str, reports: list[RankReport]) -> None:
        self.ended.append(name)
        self.server.send(CheckEnded(kind="check", ticket=self.run["ticket"], name=name, reports=reports))

    def done(self) -> Done:
        return Done(
            kind="done",
            ticket=self.run["ticket"],
            status=self.status,
            reason=self.reason,
            stacks=self.stacks,
            exit_codes=self.exit_codes,
        )
