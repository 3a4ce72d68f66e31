"""What every report shows alike: the verdict, the counts, the remarks and the grids."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from trainmatrix.base.text import duration, first_line, plural, some
from trainmatrix.results.outcomes import PASSING, is_known_issue
from trainmatrix.results.record import WENT_WRONG, CellResult, Outcome, Record
from trainmatrix_kit.wire.names import STACK

MARKS = {
    Outcome.PASSED: "✓",
    Outcome.FAILED: "✗",
    Outcome.CRASHED: "!",
    Outcome.TIMED_OUT: "T",
    Outcome.FLAKY: "~",
    Outcome.KNOWN_ISSUE: "K",
    Outcome.SKIPPED: "S",
    Outcome.UNSUPPORTED: "–",
    Outcome.NOT_RUN: "?",
}
# It follows the mark of a pass that rests on a shim.
SHIM_MARK = "*"
SHIM_LEGEND = "rests on a shim"
SKIPPED_MODULES = "Skipped whole, or for a missing package"

_PRECISIONS = {name: place for place, name in enumerate(["fp64", "fp32", "tf32", "bf16", "fp16", "fp8"])}


def counts(record: Record) -> dict[Outcome, int]:
    found = Counter(cell.outcome for cell in record.cells)
    return {outcome: found[outcome] for outcome in Outcome}


def rests_on_shim(cell: CellResult) -> bool:
    return bool(cell.shims) and cell.outcome in PASSING


def shim_mark(cell: CellResult) -> str:
    return SHIM_MARK if rests_on_shim(cell) else ""


def shimmed(record: Record) -> int:
    return sum(map(rests_on_shim, record.cells))


def tally(record: Record) -> str:
    found = ", ".join(f"{count:,} {outcome}" for outcome, count in counts(record).items() if count)
    return plural(len(record.cells), "cell") + (f": {found}" if found else "")


def check_tally(record: Record) -> str:
    found = Counter(
        "known-issue" if is_known_issue(check, cell) else check.outcome
        for cell in record.cells
        for check in cell.checks
    )
    kinds = ("passed", "failed", "error", "known-issue", "skipped")
    parts = ", ".join(f"{found[name]:,} {name}" for name in kinds if found[name])
    return plural(found.total(), "check") + (f": {parts}" if parts else "")


def verdict(record: Record) -> str:
    """The exit code in words, then whatever makes the passes mean less than they seem to."""
    found, code = counts(record), record.exit_code()
    parts = [_scan_in_words(record) or _exit_code_in_words(record)]
    if code and (known := found[Outcome.KNOWN_ISSUE]):
        parts.append(_with_known_issues(known))
    if not code and found[Outcome.FLAKY]:
        parts.append(f"{found[Outcome.FLAKY]:,} passed only on a retry")
    if count := shimmed(record):
        parts.append("1 pass rests on a shim" if count == 1 else f"{count:,} passes rest on a shim")
    if record.scan and record.scan.speed_unjudged:
        parts.append(f"the links of {some(record.scan.speed_unjudged)} had no like link to judge their speed by")
    if record.keyword:
        parts.append(f"narrowed by -k {shlex.quote(first_line(record.keyword))}")
    return "; ".join(parts)


def _scan_in_words(record: Record) -> str | None:
    """None for a run that is no scan, or whose exit code has another cause than the scan's findings."""
    if not (scan := record.scan) or record.interrupted:
        return None
    nodes = plural(len(scan.nodes), "node")
    unknown = some(list(dict.fromkeys(node for each in scan.undecided for node in each.nodes)))
    if record.suspects:
        named = [one.nodes[0] if len(one.nodes) == 1 else f"the link {'–'.join(one.nodes)}" for one in record.suspects]
        return f"Failed: among {nodes}, the scan blames {some(named, 5)}" + (
            f", and is undecided on {unknown}" if unknown else ""
        )
    if unknown:
        return f"Undecided: among {nodes}, the scan can neither blame nor clear {unknown}"
    return None if record.exit_code() else f"Passed: among {nodes}, the scan found no fault"


def scan_lines(record: Record, most: int) -> list[str]:
    """What a scan found, and what it covered."""
    if not (scan := record.scan):
        return []
    found = [f"suspect {one}" for one in record.suspects] + [f"undecided {one}" for one in scan.undecided]
    rest = [f"and {len(found) - most:,} more, all in results.json"] if found[most:] else []
    tested = dict.fromkeys("–".join(link.nodes) for link in scan.links)
    possible = len(scan.nodes) * (len(scan.nodes) - 1) // 2
    covered = f"{len(tested):,} of {plural(possible, 'link')} tested in {plural(scan.rounds, 'round')}"
    covered += f": {some([*tested], 12)}" if tested else ""
    return [*found[:most], *rest, covered + ("; --all-links tests all" if len(tested) < possible else ""), *scan.notes]


def _exit_code_in_words(record: Record) -> str:
    found, total = counts(record), plural(len(record.cells), "cell")
    wrong = sum(found[outcome] for outcome in WENT_WRONG)
    match record.exit_code():
        case 0:
            passed = f"Passed: {sum(found[outcome] for outcome in PASSING):,} of {total} passed"
            if known := found[Outcome.KNOWN_ISSUE]:
                return f"{passed}, {_with_known_issues(known)}, and nothing else went wrong"
            return f"{passed} and none went wrong"
        case 130:
            return f"Interrupted: {found[Outcome.NOT_RUN]:,} of {total} did not run, {wrong:,} went wrong"
        case 1 if wrong:
            return f"Failed: {wrong:,} of {total} went wrong"
        case 1:
            cells = record.strict_failures()
            lacking = any(cell.skipped_modules for cell in cells)
            what = "skipped, flaky, or with a module skipped or missing" if lacking else "skipped or flaky"
            return f"Failed: {len(cells):,} of {total} {what} (--strict)"
    if found[Outcome.NOT_RUN]:
        return f"Incomplete: {found[Outcome.NOT_RUN]:,} of {total} did not run"
    if record.problems:
        return f"Incomplete: {plural(len(record.problems), 'problem')} left the result in doubt"
    return "Nothing was proved: no cell passed"


def _with_known_issues(count: int) -> str:
    return "1 cell has a known issue" if count == 1 else f"{count:,} cells have known issues"


def skipped_modules(cell: CellResult) -> list[str]:
    """Each module that was skipped whole, and each test that lacked a package, with the reason that it gave."""
    if not cell.skipped_modules:
        return []
    reasons = {check.name: first_line(check.message) for check in cell.checks if check.outcome == "skipped"}
    return [f"{name}: {reasons[name]}" if reasons.get(name) else name for name in cell.skipped_modules]


def setting(record: Record) -> list[str]:
    """Where and how the run was made, in a few words each."""
    parts = [f"runtime {record.runtime}", f"accelerator {record.accelerator}", duration(record.seconds)]
    if record.shard:
        parts.append(f"shard {record.shard.index} of {record.shard.count}")
    if record.seed:
        parts.append(f"seed {record.seed}")
    parts += [f"{key} {given}" for key, given in record.own_stack.items()]
    return parts + [f"with {requirement}" for requirement in record.overrides]


def remarks(record: Record) -> dict[str, dict[str, list[str]]]:
    """What else a reader should know, by kind: each remark with the cells that it is about."""

    def reasons(outcome: Outcome) -> dict[str, list[str]]:
        return _grouped((cell.reason, cell.id) for cell in record.cells if cell.outcome == outcome)

    kinds: dict[str, dict[str, list[str]]] = {
        "Not run": reasons(Outcome.NOT_RUN),
        "Flaky": reasons(Outcome.FLAKY),
        "Known issues": _grouped((issue, cell.id) for cell in record.cells for issue in _known_issues(cell)),
        "Skipped": reasons(Outcome.SKIPPED),
        SKIPPED_MODULES: _grouped((module, cell.id) for cell in record.cells for module in skipped_modules(cell)),
        "Shims": _grouped((shim, cell.id) for cell in record.cells for shim in cell.shims),
        "Notes": {first_line(note, 500): [] for note in record.notes}
        | _grouped((note, cell.id) for cell in record.cells for note in cell.notes),
    }
    return {kind: found for kind, found in kinds.items() if found}


def _known_issues(cell: CellResult) -> list[str]:
    """Each by itself. A record that was read from JUnit may have only the cell's reason."""
    issues = dict.fromkeys(check.known_issue for check in cell.checks if check.known_issue)
    return list(issues or [cell.reason]) if cell.outcome == Outcome.KNOWN_ISSUE else []


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for text, cell in pairs:
        groups[first_line(text, 500) or "no reason given"].append(cell)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


@dataclass(frozen=True, kw_only=True)
class Grid:
    """A suite's cells: a row for each strategy and further axes, and a column for each precision and device count."""

    suite: str
    columns: list[tuple[str, int]]
    rows: dict[str, dict[tuple[str, int], CellResult]]


def grids(cells: Iterable[CellResult]) -> list[Grid]:
    suites: dict[str, dict[str, dict[tuple[str, int], CellResult]]] = defaultdict(lambda: defaultdict(dict))
    named = [(name, cell) for cell in cells if (name := cell.name)]
    # A row's stacks stand together.
    rows = {name: (name.suite, name.strategy, name.with_axis(STACK, None).further) for name, _ in named}
    places = {row: place for place, row in enumerate(dict.fromkeys(rows.values()))}
    for name, cell in sorted(named, key=lambda pair: places[rows[pair[0]]]):
        suites[name.suite][name.strategy + name.suffix][name.precision, name.devices] = cell
    return [
        Grid(suite=suite, rows=dict(rows), columns=_in_order(column for row in rows.values() for column in row))
        for suite, rows in suites.items()
    ]


def off_grid(cells: Iterable[CellResult]) -> list[CellResult]:
    return [cell for cell in cells if cell.name is None]


def _in_order(columns: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    return sorted(set(columns), key=lambda column: (_PRECISIONS.get(column[0], len(_PRECISIONS)), column))
