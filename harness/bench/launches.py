"""The same cells launched by the baseline, by a warm worker, and by `--isolate`."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import baseline
from figures import spread, trainmatrix, write_empty_suite

from trainmatrix.base.errors import MachineryError
from trainmatrix.config.settings import Settings
from trainmatrix.execution.scheduler import Capacity
from trainmatrix.planning.plan import plan_here
from trainmatrix.results.record import Check, Record

_EMPTY_CELLS = 20


def _outcomes(cells: Mapping[str, Sequence[Check]]) -> set[tuple[str, str, str]]:
    """Plain pytest does not report a check's further failures, so only whole checks are compared."""
    return {
        (cell, check.name.rpartition("::")[2], check.outcome)
        for cell, checks in cells.items()
        for check in checks
        if check.outcome != "skipped" and not check.part_of
    }


def _run(words: Sequence[str | Path], scratch: Path) -> tuple[float, Record]:
    # A folder of its own, so that a run which never began cannot be taken for the one before it.
    results = Path(tempfile.mkdtemp(dir=scratch))
    options = ("--runtime", "docker", "--accelerator", "cpu", "--results", results)
    # Cells that all have known issues give exit code 3. The callers judge a run by its checks.
    seconds = trainmatrix("run", *words, *options, allowed=(0, 1, 3)).seconds
    record = Record.model_validate_json((results / "latest/results.json").read_bytes())
    if record.problems:
        raise MachineryError("\n  ".join(["a run had problems, so its time says nothing:", *record.problems]))
    return seconds, record


def _shares(record: Record, seconds: float, jobs: int) -> str:
    """Where a run's time went, counted over all its places for cells."""
    cells = sum(cell.seconds for cell in record.cells) / jobs / seconds
    checks = sum(check.seconds for cell in record.cells for check in cell.checks) / jobs / seconds
    return f"{checks:.0%} in checks, {cells - checks:.0%} starting and ending ranks, {1 - cells:.0%} without a cell"


def real_cells(
    cells: Sequence[str], without: Sequence[str], *, isolate: bool, rounds: int, jobs: int | None, scratch: Path
) -> bool:
    """Runs these cells without these checks. Returns whether every way of launching reached the same outcomes."""
    plan = plan_here(Settings(patterns=tuple(cells), accelerator="cpu")).only(lambda planned: planned.runs)
    jobs = Capacity.of(plan.hardware, jobs).cells
    print(f"{len(plan.cells)} cells, {jobs} at once, on {plan.hardware.cores} cores", flush=True)
    words = [*cells, "--jobs", str(jobs), *(["-k", baseline.keyword(without)] if without else [])]
    ways = {"the default": words} | ({"--isolate": [*words, "--isolate"]} if isolate else {})
    ratios: dict[str, list[float]] = {way: [] for way in ways}
    agreed = True
    for _ in range(rounds):
        by_hand, expected = baseline.run(plan, jobs, without)
        print(f"  the baseline: {by_hand:.0f} s, {len(_outcomes(expected))} checks", flush=True)
        for way, own in ways.items():
            seconds, record = _run(own, scratch)
            ratios[way].append(by_hand / seconds)
            print(f"  {way}: {seconds:.0f} s; {_shares(record, seconds, jobs)}", flush=True)
            for difference in sorted(_outcomes(expected) ^ _outcomes({cell.id: cell.checks for cell in record.cells})):
                print(f"  only one of the baseline and {way} reached:", *difference)
                agreed = False
    for way, own_ratios in ratios.items():
        print(f"{way} is {spread(own_ratios)} times as fast as the baseline")
    print("all ways reached the same outcomes" if agreed else "THE WAYS DISAGREE", flush=True)
    return agreed


def empty_cells(rounds: int, scratch: Path) -> bool:
    """What one more warm cell costs, with one empty test in the torch image, against the baseline's whole cell."""
    folder = write_empty_suite(scratch / "empty", _EMPTY_CELLS + 1, 2, 'image = "torch"\npreload = "torch"')
    one = plan_here(Settings(patterns=("*/s0",), suites=(folder,), accelerator="cpu"))
    shares, agreed = [], True
    for _ in range(rounds):
        by_hand, checks = baseline.run(one, 1)
        first, _ = _run(["*/s0", "--suites", folder], scratch)
        many, record = _run(["--suites", folder, "--jobs", "1"], scratch)
        agreed &= record.exit_code() == 0 and {outcome for *_, outcome in _outcomes(checks)} == {"passed"}
        shares.append(by_hand / ((many - first) / _EMPTY_CELLS))
    print(f"an empty two-rank cell: the baseline costs {spread(shares)} times a warm one", flush=True)
    return agreed
