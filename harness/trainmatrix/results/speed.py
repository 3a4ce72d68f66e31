"""Whether a cell has become slower, between two runs or between the stacks of one.

Each timed launch is one sample. The ratio of the two sides gets Welch's interval, on logarithms. The intervals of one
report are widened together (Bonferroni), so that more cells do not bring more false alarms.
"""

import math
import statistics
from collections.abc import Callable, Sequence

from trainmatrix.config.settings import LEAST_LAUNCHES
from trainmatrix.results.outcomes import SPEED_CHECK, judge_cell
from trainmatrix.results.record import WENT_WRONG, CellResult, Check, Speed, SpeedChange
from trainmatrix_kit.wire.names import STACK

#: That every interval of a report holds its true ratio.
CONFIDENCE = 0.99
#: In percent: how much slower still counts as no slower, unless the user sets a bound.
MARGIN = 10.0


def samples(cell: CellResult) -> dict[str, list[Speed]]:
    """Its timed launches. Without any, the one sample of its checks, which were not run alone."""
    launches = cell.timings or [{name: speed for check in cell.checks for name, speed in check.speed.items()}]
    names = dict.fromkeys(name for launch in launches for name in launch)
    return {name: [launch[name] for launch in launches if name in launch] for name in names}


def speed_changes(pairs: Sequence[tuple[CellResult, CellResult]], bound: float | None) -> list[list[SpeedChange]]:
    """For each pair of an earlier and a later cell, a verdict on everything that both have measured."""
    found = [
        {name: (old[name], own) for name, own in new.items() if name in old and old[name][0].unit == own[0].unit}
        for old, new in (map(samples, pair) for pair in pairs)
    ]
    judged = sum(min(map(len, sides)) >= LEAST_LAUNCHES for cell in found for sides in cell.values())
    risk = (1 - CONFIDENCE) / max(judged, 1)
    return [[_change(name, *sides, risk, bound) for name, sides in cell.items()] for cell in found]


def _change(what: str, old: Sequence[Speed], new: Sequence[Speed], risk: float, bound: float | None) -> SpeedChange:
    before, after = ([math.log(speed.cost) for speed in side] for side in (old, new))
    difference = statistics.fmean(after) - statistics.fmean(before)
    margin = MARGIN if bound is None or new[0].unit == "MiB" else bound
    change = SpeedChange(
        what=what,
        unit=new[0].unit,
        before=statistics.geometric_mean(speed.value for speed in old),
        after=statistics.geometric_mean(speed.value for speed in new),
        launches=min(len(old), len(new)),
        ratio=math.exp(difference),
        margin=margin,
    )
    if change.launches >= LEAST_LAUNCHES:
        reach = min(_half_width(before, after, risk), 50.0)
        low, high = change.interval = math.exp(difference - reach), math.exp(difference + reach)
        limit = 1 + margin / 100
        change.verdict = "slower" if low > limit else "no slower" if high <= limit else "inconclusive"
    return change


def _half_width(one: Sequence[float], other: Sequence[float], risk: float) -> float:
    from scipy.special import stdtrit

    shares = [(statistics.variance(side) / len(side), len(side) - 1) for side in (one, other)]
    if not (variance := sum(share for share, _ in shares)):
        return 0.0
    freedom = 1 / sum((share / variance) ** 2 / count for share, count in shares)
    return float(stdtrit(freedom, 1 - risk / 2)) * math.sqrt(variance)


def bounded(changes: Sequence[SpeedChange], verdict: str) -> list[SpeedChange]:
    """Those with this verdict that a bound on speed is about. Memory is reported, and never fails a run."""
    return [change for change in changes if change.verdict == verdict and change.unit != "MiB"]


def unmeasured(old: CellResult, new: CellResult) -> list[str]:
    """The times and bandwidths that only the earlier cell has."""
    return [name for name, own in samples(old).items() if own[0].unit != "MiB" and name not in samples(new)]


def against_baseline_speed(
    cells: Sequence[CellResult], baseline_of: Callable[[str], str | None], bound: float | None
) -> tuple[list[CellResult], list[str]]:
    """The cells with their `speed` against the baseline's stack, and the run's problems if there is a bound."""
    by_id = {cell.id: cell for cell in cells}
    pairs = [
        (old, cell)
        for cell in cells
        if (name := cell.name) and STACK in name.axes and (baseline := baseline_of(name.suite))
        if (old := by_id.get(name.with_axis(STACK, baseline).id)) and old is not cell
    ]
    problems = []
    for (old, cell), changes in zip(pairs, speed_changes(pairs, bound), strict=True):
        cell = by_id[cell.id] = cell.model_copy(update={"speed": changes})
        if bound is None or cell.outcome in WENT_WRONG:
            continue
        if slower := bounded(changes, "slower"):
            lines = [*map(str, slower), f"the bound is {bound:g}%, and the baseline is {old.id}"]
            cell.checks = [*cell.checks, Check(name=SPEED_CHECK, outcome="failed", message="\n".join(lines))]
            cell.outcome, cell.reason = judge_cell("finished", "", cell.checks)
        elif unknown := bounded(changes, "inconclusive"):
            problems.append(f"{cell.id} could not be held to --max-slowdown {bound:g}: {unknown[0]}")
        elif lacking := unmeasured(old, cell):
            problems.append(f"{cell.id} could not be held to --max-slowdown {bound:g}: it has no {lacking[0]}")
    if bound is not None and not any(change.unit != "MiB" for _, cell in pairs for change in by_id[cell.id].speed):
        problems.append("--max-slowdown held nothing: no cell measured a time or a bandwidth on two stacks")
    return list(by_id.values()), problems
