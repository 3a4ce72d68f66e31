"""The check that a cell's ranks are running: what each has reported, and how long to wait for the others."""

import math
import time
from collections import Counter, defaultdict
from typing import Literal

from trainmatrix_kit.cell import IN_STEP
from trainmatrix_kit.wire.names import check_matches
from trainmatrix_kit.wire.protocol import TEARDOWN, UNFINISHED, RankReport
from trainmatrix_kit.worker.state import CellState

# Seconds that the other ranks get to end a check that has failed on one rank. They are usually stuck waiting for it.
SHORT_GRACE = 2.0
# Seconds for ranks that may only be slow, where stopping them would fail a correct check or hide a failure.
LONG_GRACE = 30.0


def report_for(rank: int, outcome: Literal["error", "skipped", "stopped"], message: str) -> RankReport:
    return RankReport(rank=rank, outcome=outcome, message=message, details="", seconds=0.0, notes={})


class OpenCheck:
    def __init__(self, cell: CellState, name: str) -> None:
        self.name = name
        self.reports: dict[int, RankReport] = {}
        self._cell = cell
        self._began = self._first_report = self._last_report = time.monotonic()
        self._further: dict[int, list[tuple[str, RankReport]]] = defaultdict(list)
        # The ranks on which a subtest has failed, and which are still in the test's body.
        self._unfinished: set[int] = set()
        self._rerun = False
        # A test goes on after a subtest has failed, so what that failure says of the ranks' state may no longer hold.
        self._went_on = False

    @property
    def failed(self) -> bool:
        return any(report["outcome"] in ("failed", "error") for report in self.reports.values())

    @property
    def run_can_pass(self) -> bool:
        """Whether the run can still pass. If so, no other failure of this check may go unseen."""
        return not self.failed or check_matches(self.name, self._cell.run["excusable"])

    @property
    def needs_new_ranks(self) -> bool:
        """After a failure, a rerun or any disagreement, the ranks' collectives may be out of step."""
        mixed = len({report["outcome"] for report in self.reports.values()}) > 1
        torn_down = all(part != TEARDOWN for failures in self._further.values() for part, _ in failures)
        in_step = torn_down and all(report["notes"].get(IN_STEP) for report in self.reports.values())
        return (self.failed and (self._went_on or not in_step)) or mixed or (self._rerun and self._cell.size > 1)

    @property
    def stop_at(self) -> float:
        long_grace = self.run_can_pass or bool(self._unfinished)
        if len(self.reports) == self._cell.size:
            return math.inf if long_grace else self._last_report + LONG_GRACE
        if not self.reports or all(report["outcome"] == "passed" for report in self.reports.values()):
            return math.inf
        return self._first_report + (LONG_GRACE if long_grace else SHORT_GRACE)

    def add(self, report: RankReport, *, unfinished: bool = False) -> None:
        self._last_report = time.monotonic()
        if report["outcome"] != "passed" and not self.failed:
            self._first_report = self._last_report
        self.reports[report["rank"]] = report
        if unfinished:
            self._unfinished.add(report["rank"])
            self._went_on = True
        if report["outcome"] in ("failed", "error"):
            self._cell.send_check(self.name, [report], stage="provisional")

    def add_further(self, part: str, report: RankReport) -> None:
        self._further[report["rank"]].append((part, report))
        self._cell.send_check(self.name, [report], part=part, stage="provisional")

    def end_body(self, rank: int) -> None:
        self._unfinished.discard(rank)
        self._last_report = time.monotonic()

    def rerun(self, rank: int, failures: list[RankReport]) -> None:
        self._rerun = True
        self.reports.pop(rank, None)
        self._further.pop(rank, None)
        self._unfinished.discard(rank)
        for failure in failures:
            self._cell.send_check(self.name, [failure], stage="rerun")

    def died(self, rank: int, reason: str) -> None:
        """The death is reported first, because it caused the other reports. The rank's own failure is kept too."""
        if (before := self.reports.pop(rank, None)) and before["outcome"] in ("failed", "error"):
            self._further[rank].insert(0, ("[before the rank died]", before))
        self._unfinished.discard(rank)
        self.reports = {rank: report_for(rank, "error", reason), **self.reports}

    def stop(self, cause: str, stacks: dict[str, str]) -> None:
        """Add a report for each rank that is still inside the check."""
        for rank in range(self._cell.size):
            report = report_for(rank, "stopped", f"stopped because {cause}")
            report["details"], report["seconds"] = stacks.get(str(rank), ""), time.monotonic() - self._began
            if rank in self._unfinished:
                report["outcome"], report["message"] = "error", f"its later subtests never ran, because {cause}"
                self._further[rank].append((UNFINISHED, report))
            self.reports.setdefault(rank, report)

    def end(self) -> None:
        self._cell.end_check(self.name, list(self.reports.values()))
        parts: dict[tuple[str, int], list[RankReport]] = defaultdict(list)
        for failures in self._further.values():
            uses: Counter[str] = Counter()
            for part, report in failures:
                uses[part] += 1
                parts[part, uses[part]].append(report)
        for (part, use), reports in parts.items():
            self._cell.send_check(self.name, reports, part=part if use == 1 else f"{part} ({use})")
