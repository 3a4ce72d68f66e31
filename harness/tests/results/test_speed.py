import random

import pytest

from support.records import cell, record
from trainmatrix.analysis.compare import Kind, doubts, of_speed
from trainmatrix.results.record import Speed
from trainmatrix.results.speed import against_baseline_speed, speed_changes


def timed(values, unit="s", name="a/b/fp32/1"):
    return cell(name, timings=[{"it": Speed(value=value, unit=unit)} for value in values])


def verdict(old, new, unit="s", bound=None):
    ((change,),) = speed_changes([(timed(old, unit), timed(new, unit))], bound)
    return change


STEADY = [1.0, 1.01, 0.99, 1.0, 1.02, 0.98]


def times(factor):
    return [value * factor for value in STEADY]


def test_the_interval_is_welchs():
    stats, np = pytest.importorskip("scipy.stats"), pytest.importorskip("numpy")
    old, new = [1.0, 1.2, 0.9, 1.1], [1.5, 2.5, 1.7, 1.9, 2.2]
    expected = stats.ttest_ind(np.log(new), np.log(old), equal_var=False).confidence_interval(0.99)
    assert verdict(old, new).interval == pytest.approx(np.exp(expected))


@pytest.mark.parametrize(
    ("new", "unit", "bound", "expected"),
    [
        (times(1.3), "s", None, "slower"),
        (times(1.3), "s", 50, "no slower"),
        (times(1.06), "s", None, "no slower"),
        (times(1.06), "s", 2, "slower"),
        (times(1.1), "s", None, "inconclusive"),
        (times(0.5), "s", None, "no slower"),
        (times(0.5), "GB/s", None, "slower"),
        (times(2), "GB/s", None, "no slower"),
        ([0.5, 4.0, 1.0, 9.0], "s", None, "inconclusive"),
        ([100.0, 100.0], "s", None, "inconclusive"),
    ],
)
def test_the_verdict_follows_the_interval_and_the_bound(new, unit, bound, expected):
    assert verdict(STEADY, new, unit, bound).verdict == expected


def test_noise_alone_does_not_read_as_slower_however_many_cells_there_are():
    noise = random.Random(0)

    def launches():
        return timed([noise.lognormvariate(0, 0.3) for _ in range(6)])

    reports = [speed_changes([(launches(), launches()) for _ in range(40)], 0.01) for _ in range(50)]
    assert sum(any(change.verdict == "slower" for (change,) in report) for report in reports) <= 1


def test_one_sample_gives_no_verdict_however_slow_it_is():
    runs = [record(cell("a/b/fp32/1")) for _ in range(2)]
    for run, value in zip(runs, (1, 100), strict=True):
        run.cells[0].checks[0].speed = {"it": Speed(value=value, unit="s")}
    (change,) = of_speed(*runs, None)
    assert (change.kind, change.regression, doubts(*runs, [change])) == (Kind.SPEED_INCONCLUSIVE, False, [])
    assert doubts(*runs, of_speed(*runs, 10)) == ["could not be held to --max-slowdown"]


@pytest.mark.parametrize(
    ("unit", "bound", "kind", "regression"),
    [("s", None, Kind.SLOWER, False), ("s", 10, Kind.SLOWER, True), ("MiB", 10, Kind.MORE_MEMORY, False)],
)
def test_being_slower_is_a_regression_only_past_a_bound(unit, bound, kind, regression):
    change, *_ = of_speed(record(timed(STEADY, unit)), record(timed(times(2), unit)), bound)
    assert (change.kind, change.regression) == (kind, regression)


@pytest.mark.parametrize(
    ("factor", "bound", "outcome", "problems"),
    [(2, None, "passed", 0), (2, 10, "failed", 0), (1.1, 10, "passed", 1), (1, 10, "passed", 0)],
)
def test_a_stack_fails_only_past_a_bound(factor, bound, outcome, problems):
    cells = [timed(STEADY, name="a/b/fp32/1+stack=old"), timed(times(factor), name="a/b/fp32/1+stack=new")]
    (old, new), found = against_baseline_speed(cells, lambda _: "old", bound)
    assert (old.speed, len(new.speed), new.outcome, len(found)) == ([], 1, outcome, problems)
    assert cells[1].outcome == "passed"


def test_a_bound_that_held_nothing_is_a_problem():
    cells = [cell("a/b/fp32/1+stack=old"), cell("a/b/fp32/1+stack=new")]
    assert "held nothing" in against_baseline_speed(cells, lambda _: "old", 10)[1][0]


def test_memory_alone_holds_no_bound_and_a_time_that_is_gone_is_missed():
    old, new = (timed(STEADY, "MiB", f"a/b/fp32/1+stack={name}") for name in ("old", "new"))
    assert "held nothing" in against_baseline_speed([old, new], lambda _: "old", 10)[1][0]
    assert [change.doubt for change in of_speed(record(old), record(old), 10)] == [True]
    for launch in old.timings:
        launch["step time"] = Speed(value=1, unit="s")
    assert "it has no step time" in against_baseline_speed([old, new], lambda _: "old", 10)[1][0]
