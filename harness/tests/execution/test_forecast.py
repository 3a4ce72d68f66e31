"""The time that is left, on a clock that the tests set."""

import pytest

from trainmatrix.execution.forecast import Forecast
from trainmatrix_kit.wire.names import CellName


def names(count, suite="s", devices=1):
    return [f"{suite}/c{number}/fp32/{devices}" for number in range(count)]


def forecast_of(cells, earlier=None):
    return Forecast(map(CellName.parse, cells), earlier or {})


def run(forecast, cells, seconds, *, at_once=1, now=0.0):
    for first in range(0, len(cells), at_once):
        for cell in cells[first : first + at_once]:
            forecast.start(cell, now)
        now += seconds
        for cell in cells[first : first + at_once]:
            forecast.end(cell, now)
    return now


def test_a_first_run_has_an_estimate_only_from_its_third_cell_to_its_last():
    forecast = forecast_of(cells := names(10))
    assert forecast.seconds_left(5) is None
    assert forecast.seconds_left(run(forecast, cells[:2], 10)) is None
    assert forecast.seconds_left(run(forecast, cells[2:3], 10, now=20)) == pytest.approx(70)
    assert forecast.seconds_left(run(forecast, cells[3:], 10, now=30)) is None


def test_cells_that_run_side_by_side_share_the_time():
    forecast = forecast_of(cells := names(20))
    assert forecast.seconds_left(run(forecast, cells[:4], 30, at_once=4)) == pytest.approx(120)


def test_an_earlier_run_gives_an_estimate_before_any_cell_ends():
    forecast = forecast_of(cells := names(3), dict(zip(cells, (100, 20, 30), strict=True)))
    forecast.start(cells[0], 0)
    assert forecast.seconds_left(10) is None
    assert forecast.seconds_left(40) == pytest.approx(110)


def test_earlier_durations_are_taken_at_this_runs_pace():
    forecast = forecast_of(cells := names(11), dict.fromkeys(cells, 10) | {cells[-1]: 100})
    assert forecast.seconds_left(run(forecast, cells[:10], 30)) == pytest.approx(300, rel=0.01)


def test_a_new_cell_is_expected_to_be_like_those_of_its_suite():
    slow, fast = names(10, "slow"), names(10, "fast")
    forecast = forecast_of(slow + fast)
    now = run(forecast, fast[:9], 1, now=run(forecast, slow, 100))
    assert forecast.seconds_left(now) < 2


def test_the_last_long_cell_is_not_shared_among_idle_places():
    forecast = forecast_of(cells := names(5), dict.fromkeys(cells, 30) | {cells[-1]: 600})
    assert forecast.seconds_left(run(forecast, cells[:4], 30, at_once=4)) == pytest.approx(600)


def test_cells_that_outlast_the_first_to_end_lengthen_the_estimate_for_the_others():
    forecast = forecast_of(cells := names(100))
    forecast.start(cells[0], 0)
    now = run(forecast, cells[1:4], 10)
    # Two run at once, so going by the three that ended would give 96 * 10 / 2 seconds.
    assert forecast.seconds_left(now) > 490


def test_an_overdue_cell_still_has_time_left():
    forecast = forecast_of(cells := names(1), {cells[0]: 10})
    forecast.start(cells[0], 0)
    assert forecast.seconds_left(400) > forecast.seconds_left(40) > 0


def test_a_retry_counts_again_and_a_failed_build_no_longer():
    cells, unbuilt = names(1), names(5, "unbuilt")
    forecast = forecast_of(cells + unbuilt, dict.fromkeys(cells + unbuilt, 30))
    forecast.start(cells[0], 0)
    forecast.end(cells[0], 30, final=False)
    assert forecast.seconds_left(30) == pytest.approx(180)
    forecast.drop("unbuilt")
    assert forecast.seconds_left(30) == pytest.approx(30)
