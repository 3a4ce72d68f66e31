"""report.html: one page that needs no network and no other file.

The verdict and the grids are plain HTML. A cell's details are drawn from embedded JSON when it is opened, so that
thousands of cells cost the browser one link each.
"""

import base64
import hashlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from pydantic_core import to_json

from trainmatrix.analysis import stacks
from trainmatrix.analysis.attribution import Attribution, attribute
from trainmatrix.analysis.upgrades import upgrades
from trainmatrix.base.text import clip, first_line, plural, printable
from trainmatrix.reports import overview
from trainmatrix.results.outcomes import again, failures, is_known_issue, label_of_test, went_wrong
from trainmatrix.results.record import WENT_WRONG, Attempt, CellResult, Outcome, Record
from trainmatrix.results.store import read_log
from trainmatrix_kit.wire.names import PRECISION_ALIASES

MAX_LOGS = 8_000_000
_LOG = 48_000
_QUIET_LOG = 4_000
_LEAST_LOG = 1_000
_TEXT = 16_000
# In characters. Each check counts as the length of its texts, plus `_CHECK` for its other fields.
MAX_CHECKS_TEXT = 30_000_000
_CHECK = 300
_MOST_SUSPECTS = _MOST_CHOICES = 200


def stream(record: Record, folder: Path) -> Iterator[bytes]:
    """The page in pieces no larger than one cell."""
    assets = files("trainmatrix.reports") / "assets"
    style = (assets / "page.css").read_text("utf-8")
    script = "\n".join(
        (assets / name).read_text("utf-8") for name in ("plots.js", "details.js", "nodes.js", "patterns.js", "page.js")
    )
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"plural": plural, "first_line": first_line, "link": _link, "spans": _spans, "tally": _tally}
    environment.tests["shimmed"] = overview.rests_on_shim
    attribution = attribute(record)
    pieces = environment.from_string((assets / "page.html").read_text("utf-8")).generate(
        record=record,
        verdict=overview.verdict(record),
        tone={0: "good", 1: "bad"}.get(record.exit_code(), "unsure"),
        setting=overview.setting(record),
        checks=overview.check_tally(record),
        counts=overview.counts(record),
        marks=overview.MARKS,
        shims={"count": overview.shimmed(record), "mark": overview.SHIM_MARK, "legend": overview.SHIM_LEGEND},
        scan_lines=overview.scan_lines(record, _MOST_SUSPECTS),
        attribution=attribution,
        upgrades=upgrades(record),
        grids=overview.grids(record.cells),
        others=overview.off_grid(record.cells),
        remarks=overview.remarks(record),
        skipped_modules=overview.SKIPPED_MODULES,
        failed_checks=_choices(map(_failed_tests, record.cells)),
        known_checks=_choices(map(_known_tests, record.cells)),
        facts=stacks.by_part(record),
        frameworks=stacks.frameworks(record),
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}",
        # With no "<" left in it, nothing that a test printed can end the script element.
        data=(Markup(piece.replace("<", "\\u003c")) for piece in _data(record, folder, attribution)),
    )
    return map(str.encode, pieces)


def _data(record: Record, folder: Path, attribution: Attribution) -> Iterator[str]:
    """The page's JSON, a cell at a time."""
    marks = {outcome.value: mark for outcome, mark in overview.MARKS.items()}
    causes = [cause.cells for cause in attribution.causes]
    scan = record.scan and {**record.scan.model_dump(), "suspects": record.suspects}
    yield (
        to_json({"marks": marks, "causes": causes, "scan": scan, "aliases": PRECISION_ALIASES})
        .decode()
        .removesuffix("}")
        + ',"cells":['
    )
    logs, held = _logs(record, folder), _checks_held(record)
    for place, cell in enumerate(record.cells):
        yield ("," if place else "") + to_json(_attempt(cell, cell, logs, held), inf_nan_mode="null").decode()
    yield "]}"


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _link(name: str) -> str:
    return "#cell=" + quote(name)


def _spans(columns: list[tuple[str, int]]) -> list[tuple[str, int]]:
    return [(precision, len(list(group))) for precision, group in groupby(columns, key=lambda column: column[0])]


def _tally(remarks: dict[str, list[str]]) -> str:
    cells = {cell for own in remarks.values() for cell in own}
    return f"{len(remarks):,}" if not cells else f"{len(remarks):,} different, in {plural(len(cells), 'cell')}"


def _failed_tests(cell: CellResult) -> list[str]:
    return list(dict.fromkeys(_clean(label_of_test(failure.check)) for failure in failures(cell) if failure.check))


def _known_tests(cell: CellResult) -> list[str]:
    return list(dict.fromkeys(_clean(label_of_test(check)) for check in cell.checks if is_known_issue(check, cell)))


def _choices(tests_by_cell: Iterable[list[str]]) -> list[tuple[str, int]]:
    return Counter(name for names in tests_by_cell for name in names).most_common(_MOST_CHOICES)


def _logs(record: Record, folder: Path) -> dict[str, str]:
    """As much of each log as the page has room for. Attempts that went wrong come first."""
    attempts = [attempt for cell in record.cells for attempt in (cell, *cell.earlier)]
    found, room = {}, MAX_LOGS
    for wrong, most in ((True, _LOG), (False, _QUIET_LOG)):
        paths = [path for each in attempts if (each.outcome in WENT_WRONG) == wrong for path in each.logs.values()]
        limit = max(_LEAST_LOG, min(most, room // max(len(paths), 1)))
        for path in paths:
            if room <= 0:
                break
            if (log := read_log(folder, path, limit)) is not None:
                found[path] = log
                room -= len(log)
    return found


def _checks_held(record: Record) -> set[int]:
    """The `id` of each check that the page has room for. Those that went wrong come first."""
    held: set[int] = set()
    room = MAX_CHECKS_TEXT
    for wrong in (True, False):
        checks = (check for cell in record.cells for attempt in (cell, *cell.earlier) for check in attempt.checks)
        for check in checks:
            if went_wrong(check) == wrong:
                texts = (check.classname, check.name, check.message, check.details)
                if (room := room - _CHECK - sum(min(len(text), _TEXT) for text in texts)) < 0:
                    return held
                held.add(id(check))
    return held


def _attempt(attempt: Attempt, cell: CellResult, logs: dict[str, str], held: Container[int]) -> dict[str, Any]:
    shown = attempt.model_dump(
        exclude_defaults=True, exclude={"checks", "earlier", "logs", "stacks", "timings", "speed"}
    )
    if attempt is cell and (failed := _failed_tests(cell)):
        shown["failed"] = failed[:_MOST_CHOICES]
    if attempt is cell and (known := _known_tests(cell)):
        shown["known"] = known[:_MOST_CHOICES]
    if attempt is cell and cell.speed:
        shown["speed"] = [*map(str, cell.speed)]
    shown["reason"] = _clean(attempt.reason)
    shown["stacks"] = {rank: _clean(stack) for rank, stack in attempt.stacks.items()}
    shown["logs"] = [{"rank": rank, "path": path, "text": logs.get(path)} for rank, path in attempt.logs.items()]
    shown["checks"] = []
    for check in (check for check in attempt.checks if id(check) in held):
        entry = check.model_dump(exclude_defaults=True, exclude={"fingerprint"})
        entry |= {key: _clean(entry[key]) for key in ("name", "message", "details") if key in entry}
        if went_wrong(check) and attempt.outcome != Outcome.KNOWN_ISSUE:
            entry["again"] = again(cell, check)
        shown["checks"].append(entry)
    if left_out := len(attempt.checks) - len(shown["checks"]):
        shown["left_out"] = left_out
    if attempt is cell and cell.earlier:
        shown["earlier"] = [_attempt(each, cell, logs, held) for each in cell.earlier]
    return shown


def _clean(text: str) -> str:
    return printable(clip(text, _TEXT))
