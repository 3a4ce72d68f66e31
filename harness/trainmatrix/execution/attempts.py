"""One attempt at a cell, from its start to its verdict."""

import base64
import os
import re
import time
from collections.abc import Mapping, Sequence

from pydantic import TypeAdapter

from trainmatrix.base.secrets import Masker
from trainmatrix.config.rules import Rule
from trainmatrix.config.suites import Suite
from trainmatrix.execution import verdicts
from trainmatrix.execution.commands import CommandResults, judge_exits, read_command
from trainmatrix.execution.executor import Lost, Started
from trainmatrix.planning.plan import PlannedCell
from trainmatrix.results import events
from trainmatrix.results.outcomes import judge_cell
from trainmatrix.results.record import Attempt, Check, Outcome, Phases
from trainmatrix.results.store import RunFolder
from trainmatrix_kit.wire import protocol

_LONGEST_REASON = 1_000
_PHASES = TypeAdapter(Phases)


class OpenAttempt:
    """Collects a worker's messages about one cell, and masks secrets in them as they arrive."""

    def __init__(
        self,
        planned: PlannedCell,
        number: int,
        started: Started | None,
        folder: RunFolder,
        masker: Masker,
        suite: Suite,
    ) -> None:
        self._planned, self._number, self._started = planned, number, started
        self._folder, self._masker, self._command = folder, masker, suite.command
        self._by_exit_code = suite.verdict == "exit-code"
        # The distributions that its ranks imported.
        self.packages: set[str] = set()
        self._began = time.monotonic()
        self._checks: list[Check] = []
        self._incomplete: list[str] = []
        self._shims: dict[str, None] = {}
        self._logs: dict[str, str] = {}
        self._junit: dict[str, bytes] = {}
        self._last_log_line = ""
        self._last_output: dict[int, str] = {}
        self._remarks: dict[str, None] = {}
        # The status and the reason that a check has given the whole cell.
        self._stopped: tuple[str, str] | None = None

    def add_check(
        self,
        name: str,
        reports: Sequence[protocol.RankReport],
        packages: Mapping[str, str],
        part: str = "",
        stage: protocol.Stage = "ended",
    ) -> events.CheckEnded | events.FailureSeen:
        rules = self._known_issues(packages) if any(one["outcome"] != "passed" for one in reports) else []

        def judged(reports: Sequence[protocol.RankReport]) -> Check:
            mask, masked = self._masker.value, [self._masked(report) for report in reports]
            check = verdicts.merge_ranks(mask(f"{name} {part}" if part else name), masked, self._planned.ranks)
            check.part_of = mask(name) if part else ""
            # Rules see what the test wrote, so that masking changes no outcome.
            check.known_issue = verdicts.known_issue(check.model_copy(update={"part_of": name}), reports, rules, part)
            return check

        check = judged(reports)
        if rules and not check.known_issue:
            # The rank that failed in a new way comes first, so that the message is not the known one.
            check = judged(sorted(reports, key=lambda report: judged([report]).known_issue is not None))
        if stage != "ended":
            return events.FailureSeen(cell=self._planned.id, check=check, rerun=stage == "rerun")
        shims = [str(shim) for report in reports for shim in report["notes"].get("shims", ())]
        self._shims |= dict.fromkeys(self._masker.value(shims))
        self._incomplete += [check.name] if any(report["notes"].get("incomplete") for report in reports) else []
        for notes in (report["notes"] for report in reports):
            self._remarks |= dict.fromkeys(self._masker.value([*map(str, notes.get("remarks", ()))]))
            self.packages.update(notes.get("packages", ()))
            if notes.get(protocol.STATUS) in ("crashed", "timed-out"):
                self._stopped = notes[protocol.STATUS], _gist(check.message)
        self._checks.append(check)
        return events.CheckEnded(cell=self._planned.id, check=check)

    def _known_issues(self, packages: Mapping[str, str]) -> list[Rule]:
        return [rule for rule in self._planned.known_issues if rule.fits(packages)]

    def _masked(self, report: protocol.RankReport) -> protocol.RankReport:
        """Masks only what a test wrote: a password of "pass" must not change an outcome."""
        mask = self._masker.value
        notes = {kind: note if kind == "fingerprint" else mask(note) for kind, note in report["notes"].items()}
        return {**report, "message": mask(report["message"]), "details": mask(report["details"]), "notes": notes}

    def add_file(self, file: protocol.File) -> None:
        if not (named := re.fullmatch(r"rank-(\d+)[.\d]*\.(log|xml)", file["name"])):
            return
        content = base64.b64decode(file["base64"])
        masked = self._masker.data(content)
        path = self._folder.write_cell_file(self._planned.id, self._number, file["name"], masked)
        if named[2] == "log":
            self._logs[named[1]] = path
            lines = masked[-2000:].decode(errors="replace").strip().splitlines()
            self._last_output[int(named[1])] = "\n".join(lines[-8:])
            self._last_log_line = self._last_log_line or (lines[-1].strip()[:300] if lines else "")
        elif self._command:
            self._junit[file["name"]] = content

    def finish(self, done: protocol.Done, packages: Mapping[str, str]) -> tuple[Attempt, list[events.CellEvent]]:
        """The attempt without its checks, and the events of those checks that only became known at its end."""
        status: str = done["status"]
        reason = done["reason"]
        if self._stopped and status == "finished":
            status, reason = self._stopped
        late: list[events.CellEvent] = []
        self.packages.update(done.get("packages", ()))
        if self._command and status != "deselected":
            planned, codes = self._planned, done["exit_codes"]
            if os.path.basename(self._command[0]) in ("make", "gmake"):  # which exits with 2 whatever failed
                codes = [1 if code == 2 else code for code in codes]
            if self._by_exit_code:
                results = judge_exits(codes, self._last_output) if status == "finished" else CommandResults()
            else:
                results = read_command(self._junit, codes, planned.ranks, planned.skips, self._masker.text)
            late += [self.add_check(name, [report], packages, stage="rerun") for name, report in results.reruns]
            late += [self.add_check(name, ranks, packages, part) for (name, part), ranks in results.checks.items()]
            if results.problems and status == "finished":
                last_output = f"; last output: {self._last_log_line}" if self._last_log_line else ""
                status, reason = "crashed", results.problems[0] + last_output
        attempt = self._conclude(status, reason, done["stacks"])
        attempt.phases = _PHASES.validate_python(phases) if (phases := done.get("phases")) else None
        if attempt.outcome not in (Outcome.CRASHED, Outcome.TIMED_OUT):
            attempt.notes += verdicts.issues_gone(self._checks, self._known_issues(packages))
        attempt.notes += self._remarks
        if attempt.outcome == Outcome.PASSED:
            attempt.notes += done.get("notes", [])
        return attempt, late

    def lose(self, lost: Lost) -> Attempt:
        if lost.log and not self._logs:
            log = self._masker.value(lost.log).encode()
            self._logs["0"] = self._folder.write_cell_file(self._planned.id, self._number, "rank-0.log", log)
        return self._conclude(lost.status, self._masker.shortened(lost.reason, _LONGEST_REASON), lost.stacks or {})

    def _conclude(self, status: str, reason: str, stacks: Mapping[str, str]) -> Attempt:
        verdict = judge_cell(status, self._masker.value(reason), self._checks)
        started = self._started
        return Attempt(
            outcome=verdict.outcome,
            reason=verdict.reason,
            seconds=round(time.monotonic() - self._began, 3),
            stacks=self._masker.value(dict(stacks)),
            logs=self._logs,
            gpus=list(started.gpus) if started else [],
            node=started.node if started else None,
            nodes=list(started.nodes) if started else [],
            shims=list(self._shims),
            skipped_modules=self._incomplete,
            notes=[started.note] if started and started.note else [],
        )


def _gist(message: str) -> str:
    """A script's failure in one line: its first, and the last of the output that it quotes."""
    first, *rest = message.splitlines() or [""]
    return " ".join([first, *[line.strip() for line in rest if line.startswith("  ")][-1:]])[:_LONGEST_REASON]
