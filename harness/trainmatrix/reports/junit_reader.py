"""Anybody's JUnit XML, read as checks. Only test cases count: the totals in a header are often wrong."""

import math
import re
from dataclasses import dataclass, field
from typing import cast

from lxml import etree

from trainmatrix.errors import UsageError
from trainmatrix.record import Check, CheckOutcome
from trainmatrix.reports.text import clip, first_line
from trainmatrix.reports.xml_text import xml_text

MAX_BYTES = 256 << 20
MAX_DEPTH = 100
_MAX_TEXT = 64_000
_CHUNK = 1 << 16

_RESULTS: dict[str, CheckOutcome] = {"error": "error", "failure": "failed", "skipped": "skipped"}
# GoogleTest, CTest and others give some outcomes only as an attribute.
_STATUSES: dict[str, CheckOutcome] = {
    **dict.fromkeys(["error", "errored"], "error"),
    **dict.fromkeys(["fail", "failed", "failure"], "failed"),
    **dict.fromkeys(["notrun", "disabled", "skip", "skipped", "suppressed", "ignored", "pending"], "skipped"),
}


@dataclass(kw_only=True)
class JUnitSuite:
    """A <testsuite> with the test cases directly inside it."""

    name: str
    checks: list[Check] = field(default_factory=list)
    flaky: list[Check] = field(default_factory=list)
    """The earlier, failed attempts of cases that passed in the end."""
    properties: dict[str, str] = field(default_factory=dict)
    output: str = ""
    claimed_failures: int = 0
    """Failures and errors that its header counts although no case at or below it shows any."""
    shows_failures: bool = False
    lists_cases: bool = False
    """Whether there is any test case at or below it."""


def read_checks(data: bytes, name: str) -> list[Check]:
    """Every test case of a file. Raises UsageError, naming the file, if it cannot be read."""
    suites = read_suites(data, name)
    for suite in suites:
        if suite.claimed_failures and not suite.lists_cases:
            raise UsageError(hidden_failures(suite, name))
    return [check for suite in suites for check in suite.checks]


def hidden_failures(suite: JUnitSuite, name: str) -> str:
    return f"{name} counts {suite.claimed_failures} failed in {suite.name or 'its header'} but lists no such test case"


def read_suites(data: bytes, name: str) -> list[JUnitSuite]:
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB for a JUnit file")
    text = xml_text(data, name)
    reader = _Reader(name)
    # huge_tree admits more than 10 MB of output in one element. The size, depth and entity limits are ours.
    parser = etree.XMLPullParser(
        ("start", "end"), resolve_entities=False, load_dtd=False, no_network=True, huge_tree=True, remove_comments=True
    )
    try:
        for start in range(0, len(text), _CHUNK):
            parser.feed(text[start : start + _CHUNK].encode())
            for event, element in parser.read_events():
                (reader.start if event == "start" else reader.end)(cast(etree._Element, element))
    except etree.XMLSyntaxError as error:
        if "Excessive depth" in error.msg:
            raise UsageError(f"{name} is nested deeper than the limit of {MAX_DEPTH} elements") from error
        raise UsageError(f"{name} is not well-formed XML: {error.msg}") from error
    try:
        parser.close()
    except etree.XMLSyntaxError as error:
        raise UsageError(f"{name} is truncated or not well-formed XML: {error.msg}") from error
    return reader.suites


class _Reader:
    """Turns each test case into a check as it ends and then drops it, so that no tree of the file is ever held."""

    def __init__(self, name: str) -> None:
        self.suites: list[JUnitSuite] = []
        self._depth = 0
        self._name = name
        self._open: list[JUnitSuite] = []

    def start(self, element: etree._Element) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise UsageError(f"{self._name} is nested deeper than the limit of {MAX_DEPTH} elements")
        tag = _tag(element)
        if tag in ("testsuite", "testsuites"):
            self._open.append(JUnitSuite(name=element.get("name", "").strip()))
            self.suites.append(self._open[-1])
        elif not self._open:
            raise UsageError(f"{self._name} is not JUnit: its root is <{tag}>, not <testsuites> or <testsuite>")

    def end(self, element: etree._Element) -> None:
        self._depth -= 1
        tag, suite = _tag(element), self._open[-1]
        if tag == "testcase":
            self._add(suite, element)
            element.clear()
            if (before := element.getprevious()) is not None and _tag(before) == "testcase":
                element.getparent().remove(before)  # type: ignore[union-attr]
        elif tag in ("testsuite", "testsuites"):
            self._close(suite, element)
            element.clear()

    def _add(self, suite: JUnitSuite, case: etree._Element) -> None:
        children = [(_tag(child), child) for child in case]
        tags = {tag for tag, _ in children}
        statuses = [case.get(key, "").strip().lower() for key in ("status", "result")]
        stated = [_RESULTS[tag] for tag in _RESULTS if tag in tags]
        stated += [_STATUSES[status] for status in statuses if status in _STATUSES]
        outcome = stated[0] if stated else "passed"
        results = [child for tag in _RESULTS for each, child in children if each == tag]
        printed = [child for tag, child in children if tag in ("system-out", "system-err")]
        classname = case.get("classname", "").strip()
        check = Check(
            name=case.get("name", "").strip() or "(unnamed)",
            classname="" if classname == suite.name else classname,
            outcome=outcome,
            message=_message(results[0]) if results else "",
            details=_text(results + printed),
            seconds=seconds(case.get("time", "")),
            # Given, because pydantic deep-copies these defaults, for each of many thousand cases.
            ranks=[],
            evidence={},
        )
        suite.checks.append(check)
        suite.shows_failures |= outcome in ("failed", "error")
        for tag, child in children:
            if tag in ("flakyfailure", "flakyerror"):
                earlier = {"outcome": "failed", "message": _message(child), "details": _text([child])}
                suite.flaky.append(check.model_copy(update=earlier))

    def _close(self, suite: JUnitSuite, element: etree._Element) -> None:
        self._open.pop()
        for child in element:
            if _tag(child) in ("error", "failure"):
                # A suite that failed while setting up has its error outside any test case.
                outcome, message = _RESULTS[_tag(child)], _message(child)
                suite.checks.append(Check(name="(suite)", outcome=outcome, message=message, details=_text([child])))
                suite.shows_failures = True
            elif _tag(child) == "properties":
                suite.properties |= {each.get("name", ""): each.get("value", "") for each in child if _tag(each)}
        suite.output = _text([child for child in element if _tag(child) in ("system-out", "system-err")])
        if not suite.shows_failures:
            claims = (element.get(key, "").strip() for key in ("failures", "errors"))
            suite.claimed_failures = sum(int(claim) for claim in claims if claim.isdecimal() and len(claim) < 12)
        suite.lists_cases |= bool(suite.checks)
        if self._open:
            parent = self._open[-1]
            parent.lists_cases |= suite.lists_cases
            parent.shows_failures |= suite.shows_failures or bool(suite.claimed_failures)


def _tag(element: etree._Element) -> str:
    return element.tag.rpartition("}")[2].lower() if isinstance(element.tag, str) else ""


def _message(result: etree._Element) -> str:
    return clip(result.get("message", "").strip() or first_line(_text([result])) or result.get("type", ""), _MAX_TEXT)


def _text(elements: list[etree._Element]) -> str:
    parts = ("".join(map(str, element.itertext())).strip() for element in elements)
    return clip("\n".join(filter(None, parts)), _MAX_TEXT)


def seconds(text: str) -> float:
    """A time in any locale. The last mark is the decimal one, so `1,234` is 1.234 s and `1,234.5` is 1234.5 s."""
    digits = re.sub(r"[\s'_]", "", text).removesuffix("s")
    if "," in digits:
        decimal = digits.rfind(",") > digits.rfind(".") and digits.count(",") == 1
        digits = digits.replace(".", "").replace(",", ".") if decimal else digits.replace(",", "")
    try:
        value = float(digits)
    except ValueError:
        return 0.0
    return value if math.isfinite(value) and value > 0 else 0.0
