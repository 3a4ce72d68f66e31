"""The benchmark's baseline counts a failure on any rank."""

import runpy
from pathlib import Path

import pytest

from trainmatrix.results.record import Check

BASELINE = Path(__file__).parents[2] / "bench/baseline.py"


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        (["passed", "passed"], "passed"),
        (["passed", "failed"], "failed"),
        (["failed", "passed"], "failed"),
        (["passed", "passed", "error"], "error"),
        (["passed", "skipped"], "passed"),
    ],
)
def test_a_check_that_goes_wrong_on_any_rank_has_gone_wrong(outcomes, expected):
    ranks = [[Check(name="first", outcome="passed"), Check(name="second", outcome=outcome)] for outcome in outcomes]
    checks = runpy.run_path(str(BASELINE))["of_all_ranks"](ranks)
    assert [(check.name, check.outcome) for check in checks] == [("first", "passed"), ("second", expected)]
