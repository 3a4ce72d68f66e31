"""The pytest plugin through which a rank tells its supervisor how each check ends, and waits for the other ranks."""

import os
import socket
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from trainmatrix_kit import guests, plugin
from trainmatrix_kit.channel import Channel
from trainmatrix_kit.names import check_matches
from trainmatrix_kit.protocol import Skip

_LONGEST_MESSAGE = 4_000
_LONGEST_DETAILS = 32_000


class Reporter:
    def __init__(self, descriptor: int, skips: list[Skip], ended: list[str]) -> None:
        os.set_inheritable(descriptor, False)
        self._channel = Channel(socket.socket(fileno=descriptor))
        self._skips, self._ended = skips, set(ended)
        self._names: dict[str, str] = {}
        self._deselected = 0
        self._report: dict[str, Any] = {}
        guests.start_guests = self._start_guests

    def _start_guests(self, devices: int, errand: Path) -> list[int]:
        return self._channel.ask({"kind": "guests", "devices": devices, "errand": str(errand)})["codes"]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            lines = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
            cause = lines[-1] if lines else report.longreprtext
            self._channel.send({"kind": "broken", "reason": _cut(f"could not collect {report.nodeid}: {cause}")})
        elif report.skipped:
            self._channel.send({"kind": "module-skipped", "name": report.nodeid, "reason": _skip_reason(report)})

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._deselected += len(items)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        short = {item.nodeid: item.nodeid.partition("::")[2] or item.nodeid for item in items}
        uses = Counter(short.values())
        self._names = {nodeid: name if uses[name] == 1 else nodeid for nodeid, name in short.items()}
        yield
        items[:] = [item for item in items if self._names.setdefault(item.nodeid, item.nodeid) not in self._ended]
        for item in items:
            for skip in self._skips:
                if check_matches(self._names[item.nodeid], skip["checks"]):
                    item.add_marker(pytest.mark.skip(reason=skip["reason"]))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        names = [self._names[item.nodeid] for item in session.items]
        self._channel.send({"kind": "collected", "names": names, "deselected": self._deselected})

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._report = {"outcome": "skipped", "message": "its body never ran", "details": "", "seconds": 0.0}
        self._notes = plugin.cell_of(item.config).notes
        self._channel.send({"kind": "started", "name": self._names[item.nodeid]})
        result = yield
        if self._report["outcome"] in ("passed", "skipped"):
            self._send_report()
        if not self._channel.ask({"kind": "waiting"})["go"]:
            item.session.shouldstop = "the remaining checks get new ranks"
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._report["seconds"] += report.duration
        if self._report["outcome"] in ("failed", "error"):
            return
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            message = (crash.message if crash else report.longreprtext).removeprefix("Failed: ")
            outcome = "failed" if report.when == "call" else "error"
            self._report.update(
                outcome=outcome, message=_cut(message), details=_cut(report.longreprtext, _LONGEST_DETAILS)
            )
            # At once, since tearing down may hang on the ranks that still wait for this one.
            self._send_report()
        elif report.skipped:
            self._report.update(outcome="skipped", message=_skip_reason(report))
        elif report.when == "call":
            self._report.update(outcome="passed", message="")

    def _send_report(self) -> None:
        self._channel.send({"kind": "report", "report": {**self._report, "notes": self._notes}})

    def pytest_unconfigure(self) -> None:
        self._channel.send({"kind": "finished"})


def _skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    if hasattr(report, "wasxfail"):
        return _cut(f"expected to fail: {report.wasxfail}")
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return _cut(reason.removeprefix("Skipped: "))


def _cut(text: str, longest: int = _LONGEST_MESSAGE) -> str:
    # Lone surrogates, from output that was not UTF-8, could not be written to any report.
    text = text.encode(errors="backslashreplace").decode()
    return text if len(text) <= longest else f"{text[: longest // 2]}\n[...]\n{text[-longest // 2 :]}"
