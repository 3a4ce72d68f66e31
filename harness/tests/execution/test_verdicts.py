import math

import pytest

from trainmatrix.config.rules import Rule
from trainmatrix.execution.commands import read_command
from trainmatrix.execution.verdicts import issues_gone, known_issue, merge_ranks
from trainmatrix.results.outcomes import judge_cell
from trainmatrix.results.record import Check

ISSUE = Rule(known_issue="twice the loss", checks=("test_loss*",), message=r"2\.0 times", link="https://bugs.invalid/1")


def report(rank, outcome, message="why", **notes):
    return {"rank": rank, "outcome": outcome, "message": message, "details": "", "seconds": rank, "notes": notes}


@pytest.mark.parametrize(
    ("reports", "outcome", "message", "ranks"),
    [
        ([(1, "passed"), (0, "passed")], "passed", "", []),
        ([(1, "skipped"), (0, "skipped")], "skipped", "why", []),
        ([(1, "failed"), (0, "failed")], "failed", "why", [0, 1]),
        ([(1, "failed"), (0, "error", "peer left")], "failed", "rank 1: why", [1, 0]),
        ([(0, "passed"), (1, "error")], "error", "rank 1: why", [1]),
        ([(1, "failed"), (0, "stopped")], "failed", "rank 1: why", [1]),
        ([(1, "skipped"), (0, "passed")], "failed", "rank 1 skipped it (why) while rank 0 passed", [1]),
        ([(1, "skipped"), (0, "stopped")], "failed", "rank 1 skipped it (why) while rank 0 did not end it", [1]),
        ([(0, "passed"), (1, "stopped", "ran out of time")], "error", "rank 1 ran out of time", [1]),
        ([(0, "passed")], "error", "rank 1 reported nothing", [1]),
        ([], "error", "ranks 0, 1 reported nothing", [0, 1]),
    ],
)
def test_two_ranks_make_one_check(reports, outcome, message, ranks):
    check = merge_ranks("test_it", [report(*one) for one in reports], 2)
    assert (check.outcome, check.message, check.ranks) == (outcome, message, ranks)


def test_the_worst_measure_and_each_ranks_own_evidence_are_kept():
    reports = [
        report(
            rank, "passed", measure={"what": "w", "error": error, "limit": 1}, evidence={"dtype": "bf16", "share": rank}
        )
        for rank, error in enumerate([0.5, math.nan, 0.1])
    ]
    check = merge_ranks("test_it", reports, 3)
    assert check.measure.error is None
    assert check.evidence == {"dtype": "bf16", "share": {"rank 0": 0, "rank 1": 1, "rank 2": 2}}


@pytest.mark.parametrize(
    ("name", "messages", "explained"),
    [
        ("test_loss[bert]", ["2.0 times", "is 2.0 times"], True),
        ("test_loss", ["2.0 times", "not finite"], False),
        ("test_loss", ["3.0 times", "3.0 times"], False),
        ("test_other", ["2.0 times", "2.0 times"], False),
    ],
)
def test_a_known_issue_must_explain_every_rank(name, messages, explained):
    reports = [report(rank, "failed", message) for rank, message in enumerate(messages)]
    found = known_issue(merge_ranks(name, reports, 2), reports, [ISSUE])
    assert found == ("twice the loss (https://bugs.invalid/1)" if explained else None)


@pytest.mark.parametrize(
    ("version", "fits"), [("5.1", True), ("5.2.dev0+cu130", True), ("4.9", False), ("?", False), (None, False)]
)
def test_a_known_issue_holds_for_its_versions(version, fits):
    assert (
        Rule(known_issue="x", checks="*", versions=("My_Lib>=5.0",)).fits({"my-lib": version} if version else {})
        is fits
    )


def test_a_package_may_go_by_either_of_two_names():
    rule = Rule(known_issue="x", checks="*", versions=("lib>=3 | lib-gpu>=3", "numpy>=2"))
    assert rule.fits({"lib": "3.1", "numpy": "2.0"}) and rule.fits({"lib-gpu": "3.1", "numpy": "2.0"})
    assert not rule.fits({"lib-gpu": "2.9", "numpy": "2.0"}) and not rule.fits({"lib": "3.1", "numpy": "1.26"})


def test_a_known_issue_is_gone_only_when_all_its_checks_pass():
    passed, failed = Check(name="test_loss[a]", outcome="passed"), Check(name="test_loss[b]", outcome="failed")
    assert "no longer fails test_loss[a]" in issues_gone([passed], [ISSUE])[0]
    assert issues_gone([passed, failed], [ISSUE]) == issues_gone([], [ISSUE]) == []


@pytest.mark.parametrize(("left_out", "notes"), [("torch.compile: it is slow", 0), ("LoRA: PEFT is not installed", 1)])
def test_an_issue_is_not_gone_because_its_trait_was_left_out(left_out, notes):
    rule = Rule(known_issue="compiled wrongly", checks=("test_*",), message=r"only with buffers and torch\.compile")
    check = Check(name="test_combinations", outcome="passed", evidence={"traits not tried": [left_out]})
    assert len(issues_gone([check], [rule])) == notes


@pytest.mark.parametrize(
    ("status", "checks", "outcome"),
    [
        ("finished", "passed skipped", "passed"),
        ("finished", "skipped", "skipped"),
        ("finished", "", "crashed"),
        ("deselected", "", "skipped"),
        ("finished", "passed error", "failed"),
        ("finished", "passed known", "known-issue"),
        ("finished", "known failed", "failed"),
        ("crashed", "passed known", "crashed"),
        ("timed-out", "passed", "timed-out"),
    ],
)
def test_checks_make_one_cell(status, checks, outcome):
    known = Check(name="t", outcome="failed", known_issue="bug")
    verdict = judge_cell(
        status, "", [known if one == "known" else Check(name="t", outcome=one) for one in checks.split()]
    )
    assert verdict.outcome == outcome
    assert bool(verdict.reason) == (outcome != "passed")


def test_a_commands_cases_of_one_name_stay_apart_and_left_out_ones_are_skipped():
    cases = '<testcase name="a"><failure/></testcase><testcase name="a"/><testcase name="b"><failure/></testcase>'
    files = {"rank-0.xml": f"<testsuite>{cases}</testsuite>".encode()}
    results = read_command(files, [1], 1, [(["b"], "does not apply")])
    assert [ranks[0]["outcome"] for ranks in results.checks.values()] == ["failed", "passed", "skipped"]
    assert results.problems == []
    assert "rank 1's command exited with code 0 and wrote no JUnit" in read_command(files, [1, 0], 2, []).problems[0]
