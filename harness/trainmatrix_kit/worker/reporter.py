"""The pytest plugin through which a rank tells its supervisor how each check ends, and waits for the other ranks."""

import os
import socket
import traceback
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from trainmatrix_kit import plugin, resizing
from trainmatrix_kit.cell import FURTHER_FAILURES, LAUNCHED
from trainmatrix_kit.wire.masking import Masker
from trainmatrix_kit.wire.names import check_matches
from trainmatrix_kit.wire.protocol import TEARDOWN, Skip
from trainmatrix_kit.worker import imported
from trainmatrix_kit.worker.channel import Channel
from trainmatrix_kit.worker.phases import Stopwatches

_LONGEST_MESSAGE = 4_000
_LONGEST_DETAILS = 32_000


@dataclass
class _Execution:
    """One execution of a test. A plugin that runs failed tests again makes several."""

    outcome: str = "skipped"
    message: str = "its body never ran"
    seconds: float = 0.0
    failed: bool = False
    lacks_package: bool = False
    subtests: list[pytest.TestReport] = field(default_factory=list)
    # Every report that pytest has made of it. Some plugins never log the reports of an execution that they repeat.
    made: list[pytest.TestReport] = field(default_factory=list)


class _Status(int):
    """pytest's exit code, as it stood when the last test had ended."""


class Reporter:
    def __init__(self, descriptor: int, skips: list[Skip], ended: list[str], masker: Masker) -> None:
        os.set_inheritable(descriptor, False)
        self._channel = Channel(socket.socket(fileno=descriptor))
        self._skips, self._ended, self._masker = skips, set(ended), masker
        self._names: dict[str, str] = {}
        self._lacking: set[str] = set()
        self._marks: dict[tuple[tuple[str, ...], ...], str] = {}
        self._deselected = 0
        self._execution = _Execution()
        self._failures = 0
        self._status: int | None = None
        self._formed_group = False
        self._phases_sent: dict[str, float] = {}
        self._stopwatches = Stopwatches()
        self._stopwatches.watch()
        resizing.start_extra_ranks = self._start_extra_ranks

    def _start_extra_ranks(self, devices: int, folder: Path) -> list[int]:
        return self._channel.ask({"kind": "extra-ranks", "devices": devices, "folder": str(folder)})["codes"]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            lines = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
            cause = lines[-1] if lines else report.longreprtext
            self._channel.send({"kind": "broken", "reason": self._cut(f"could not collect {report.nodeid}: {cause}")})
        elif report.skipped:
            notes = {} if self._left_out(report.nodeid) else {"incomplete": True}
            reason = self._skip_reason(report)
            self._channel.send({"kind": "module-skipped", "name": report.nodeid, "reason": reason, "notes": notes})

    def _left_out(self, module: str) -> bool:
        return any(check_matches(module, skip["checks"]) for skip in self._skips)

    def _skipped_with_its_module(self, item: pytest.Item, reason: str) -> bool:
        marks = [found for name in ("skip", "skipif") for found in item.iter_markers_with_node(name)]
        return any(
            isinstance(node, pytest.Module) and not self._left_out(node.nodeid)
            for node, mark in marks
            if reason in (mark.kwargs.get("reason", "unconditional skip"), *map(str, mark.args))
        )

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._deselected += len(items)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        short = {item.nodeid: item.nodeid.partition("::")[2] or item.nodeid for item in items}
        uses = Counter(short.values())
        self._names = {nodeid: name if uses[name] == 1 else nodeid for nodeid, name in short.items()}
        collected = list(items)
        yield
        for item in collected:
            if marks := tuple(mark.args for mark in item.iter_markers("cells")):
                self._marks.setdefault(marks, item.name)
        items[:] = [item for item in items if self._names.setdefault(item.nodeid, item.nodeid) not in self._ended]
        for item in items:
            for skip in self._skips:
                if check_matches(self._names[item.nodeid], skip["checks"]):
                    item.add_marker(pytest.mark.skip(reason=skip["reason"]))
                    self._lacking |= {item.nodeid} if skip.get("incomplete") else set()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # pytest calls this after a failed hook too, when the items may have no names yet.
        names = [self._names.get(item.nodeid, item.nodeid) for item in session.items]
        marks = [{"test": test, "patterns": patterns} for patterns, test in self._marks.items()]
        self._channel.send({"kind": "collected", "names": names, "deselected": self._deselected, "marks": marks})

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except pytest.UsageError as error:
            self._channel.send({"kind": "broken", "reason": self._cut(f"could not collect its tests: {error}")})
            raise

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        self._execution = _Execution()
        self._notes = plugin.cell_of(item.config).notes
        self._stopwatches.watch()
        self._channel.send({"kind": "started", "name": self._names[item.nodeid]})
        result = yield
        if not (last := self._execution).failed:
            lacking = last.outcome == "skipped" and (
                last.lacks_package or item.nodeid in self._lacking or self._skipped_with_its_module(item, last.message)
            )
            notes = {**self._notes, **({"incomplete": True} if lacking else {})}
            report = {"outcome": last.outcome, "message": last.message, "details": "", "seconds": last.seconds}
            self._channel.send({"kind": "report", "report": {**report, "notes": notes}})
        if not self._channel.ask({"kind": "waiting"})["go"] and nextitem:
            # With `shouldstop`, pytest would spend a tenth of a second on formatting a traceback.
            item.session.shouldfail = "the remaining checks get new ranks"
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        """Detects a rerun by the second setup of one test. That works for every rerun plugin, whatever it logs."""
        if self._execution.made:
            wrong = [report for report in self._execution.made if not report.passed and not report.skipped]
            # Beside failed subtests, the test's own report only counts them.
            wrong = [report for report in wrong if not isinstance(report.longrepr, str | None)] or wrong
            self._channel.send({"kind": "rerun", "reports": [self._failure(report) for report in wrong]})
            self._execution = _Execution()
        yield

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._execution.made.append(report)
        # Sent at once, since a rank whose check failed may be ended before its teardown.
        if (phases := dict(self._stopwatches.seconds)) != self._phases_sent:
            self._channel.send({"kind": "phases", "seconds": phases})
            self._phases_sent = phases
        if call.excinfo and call.excinfo.traceback:
            self._execution.lacks_package |= call.excinfo.traceback[-1].name == pytest.importorskip.__name__
        self._formed_group = self._formed_group or LAUNCHED in self._notes or imported.has_formed_process_group()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        current = self._execution
        self._failures += report.failed
        if hasattr(report, "context"):
            current.subtests.append(report)
            if report.failed:
                self._fail(report, _subtest_label(report), unfinished=True)
            return
        current.seconds += report.duration
        if report.when == "call" and current.failed:
            self._channel.send({"kind": "body-ended"})
            # In place of an exception, pytest gives the test a sentence that only counts its failed subtests.
            if isinstance(report.longrepr, str):
                return
        if report.failed:
            self._fail(report, TEARDOWN if report.when == "teardown" else "[after its subtests]")
        elif report.skipped:
            current.outcome, current.message = "skipped", self._skip_reason(report)
        elif report.when == "call" and report.passed:
            if current.subtests and all(subtest.skipped for subtest in current.subtests):
                current.message = f"every subtest skipped: {self._skip_reason(current.subtests[0])}"
            else:
                current.outcome, current.message = "passed", ""

    def _fail(self, report: pytest.TestReport, part: str, *, unfinished: bool = False) -> None:
        """Send the failure at once, because the rest of the test may hang on ranks that still wait for this one."""
        failure = self._failure(report)
        if self._execution.failed:
            self._channel.send({"kind": "further", "part": part, "report": failure})
        else:
            further = self._notes.pop(FURTHER_FAILURES, {})
            failure |= {"seconds": self._execution.seconds, "notes": {**self._notes, "teardown": part == TEARDOWN}}
            self._channel.send({"kind": "report", "report": failure, "unfinished": unfinished})
            for label, message in further.items():
                other = {**failure, "message": self._cut(message), "details": "", "seconds": 0.0, "notes": {}}
                self._channel.send({"kind": "further", "part": f"[{label}]", "report": other})
        self._execution.failed = True

    def _failure(self, report: pytest.TestReport) -> dict[str, Any]:
        crash = getattr(report.longrepr, "reprcrash", None)
        where = f"in the subtest {_subtest_label(report)}\n" if hasattr(report, "context") else ""
        return {
            "outcome": "failed" if report.when == "call" else "error",
            "message": self._cut((crash.message if crash else report.longreprtext).removeprefix("Failed: ")),
            "details": self._cut(where + report.longreprtext, _LONGEST_DETAILS),
            "seconds": report.duration,
            "notes": {},
        }

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None, None, None]:
        # A plugin may fail the session although no test failed, as pytest-cov does for too little coverage.
        explained = session.testsfailed <= self._failures
        # The status is an equal but distinct object, so `is` shows whether another hook has assigned its own failure.
        session.exitstatus = status = _Status(exitstatus) if exitstatus == pytest.ExitCode.TESTS_FAILED else exitstatus
        yield
        if session.exitstatus == pytest.ExitCode.OK or (explained and session.exitstatus is status):
            self._status = session.exitstatus

    def finish(self, code: int, error: BaseException | None, watched: Sequence[str]) -> None:
        """`error` is what pytest raised, as it does when a fixture's teardown fails after the session has stopped."""
        failure = error and {
            "outcome": "error",
            "message": self._cut("".join(traceback.format_exception_only(error)).strip().removeprefix("Failed: ")),
            "details": self._cut("".join(traceback.format_exception(error)), _LONGEST_DETAILS),
            "seconds": 0.0,
            "notes": {},
        }
        message = {
            "kind": "finished",
            "code": code if error or code == self._status else None,
            "report": failure,
            "origins": imported.origins(watched),
            "packages": imported.distributions(),
            "hidden": imported.hidden(),
            "alone": imported.uses_torch() and not self._formed_group,
        }
        self._channel.send(message)

    def _skip_reason(self, report: pytest.TestReport | pytest.CollectReport) -> str:
        if hasattr(report, "wasxfail"):
            return self._cut(f"expected to fail: {report.wasxfail}")
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple | list) else report.longreprtext
        return self._cut(reason.removeprefix("Skipped: "))

    def _cut(self, text: str, longest: int = _LONGEST_MESSAGE) -> str:
        # Lone surrogates, from output that was not UTF-8, could not be written to any report.
        return self._masker.shortened(text, longest).encode(errors="backslashreplace").decode()


def _subtest_label(report: Any) -> str:
    words = [report.context.msg, *(f"{name}={value}" for name, value in report.context.kwargs.items())]
    return f"[{', '.join(str(word) for word in words if word is not None) or 'subtest'}]"
