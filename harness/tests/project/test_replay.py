import json
import os
import runpy
import signal
import sys
import threading
import time

import psutil
import pytest

from replay import runs
from replay.__main__ import main
from replay.judging import claims, judge
from replay.table import TABLE, Bug, read_bugs, select
from support.records import cell, record
from trainmatrix.base.errors import UsageError
from trainmatrix.config.suites import find_suites
from trainmatrix.results.record import Check
from trainmatrix_kit.wire.names import CellName

CELL = "torch/ddp/fp32/2"
ROW = {
    "description": "Half of the gradient is lost",
    "link": "https://example.org/pull/7",
    "package": "lib",
    "fails": "1.0",
    "passes": "1.1",
    "cell": CELL,
    "check": "test_sum",
    "message": "0.50 times",
}
UNCAUGHT = {"cell": None, "check": None, "message": None, "gap": "no such layer", "sample": "missed"}
THE_BUG, ANOTHER = "the update is 0.50 times the reference", "the rate is off"


def row(**changes):
    return {key: value for key, value in (ROW | changes).items() if value is not None}


def bug(**changes):
    return Bug.read(row(**changes), "the test")


def table(folder, *rows):
    lines = [line for one in rows for line in ("[[bug]]", *(f"{key} = {json.dumps(one[key])}" for key in one))]
    (folder / "bugs.toml").write_text("\n".join(lines))
    return folder / "bugs.toml"


def passed(name="test_sum"):
    return Check(name=name, outcome="passed")


def failed(message, known=None, **fields):
    return Check(**{"name": "test_sum", "outcome": "failed", "message": message, "known_issue": known} | fields)


def later(message, known=None):
    return failed(message, known, name="test_sum [tied]", part_of="test_sum")


def holding(*checks, outcome="failed"):
    """Which claims hold: that of the bad release, of the good one, and of the locked one for a bug with no fix."""
    run = record(cell(CELL, outcome, checks=list(checks)))
    asked = [*claims(bug()), list(claims(bug(passes=None)))[1]]
    return [name for name, claim in zip(("bad", "good", "live"), asked, strict=True) if judge(claim, run).holds]


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        ([passed()], ["good"]),
        ([passed(), failed(THE_BUG, name="test_sum_again")], ["good"]),
        ([passed("test_sum[a]"), failed(THE_BUG, name="test_sum[b]")], ["bad"]),
        ([failed(THE_BUG)], ["bad"]),
        ([failed(THE_BUG, "known")], ["bad", "live"]),
        ([failed(ANOTHER)], []),
        ([failed(ANOTHER, "known")], ["good"]),
        ([failed(ANOTHER, "known"), later(THE_BUG)], ["bad"]),
        ([failed(ANOTHER), later(THE_BUG, "known")], ["bad", "live"]),
        ([failed(ANOTHER, "known"), later("the loss is off")], []),
        ([failed(ANOTHER, "known"), later("KeyError: 'x'", "known")], ["good"]),
        ([failed("KeyError: 'x'", "known")], []),
        ([failed(f"rank 1: RuntimeError: {THE_BUG}")], []),
        ([failed(f"AssertionError: {THE_BUG}")], []),
        ([failed(f"raises only with buffers: ValueError: {THE_BUG}")], []),
        ([failed(THE_BUG, outcome="error")], []),
        ([failed(THE_BUG, outcome="skipped")], []),
        ([], []),
    ],
)
def test_what_a_check_shows(checks, expected):
    assert holding(*checks) == expected


@pytest.mark.parametrize("outcome", ["crashed", "timed-out", "not-run"])
def test_a_cell_that_did_not_finish_has_not_passed(outcome):
    assert holding(passed(), outcome=outcome) == []


def test_a_failed_build_is_named():
    verdict = judge(next(claims(bug())), record(problems=["no wheel of lib 1.0"]))
    assert not verdict.holds and "no wheel of lib 1.0" in verdict.seen


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"mesage": "x"}, "unknown key bug[1].mesage. Did you mean message?"),
        ({"fails": 4.50}, "fails must be a version in quotes"),
        ({"fails": "newest"}, "not a version"),
        ({"passes": "1.0"}, "passes is the release that fails"),
        ({"package": "lib==1"}, "Give the name alone"),
        ({"link": "pull/7"}, "Give the address"),
        ({"pins": "torch 2"}, "not a requirement"),
        ({"passes": None, "passes_pins": "torch==2.8"}, "passes_pins needs passes"),
        ({"env": "A=1"}, "env must be a table"),
        ({"cell": "torch/ddp"}, "not a cell"),
        ({"check": "a or b"}, "not the name of one check"),
        ({"message": "("}, "not a regular expression"),
        ({"message": "off|"}, "matches an empty text"),
        ({"message": None}, "message is missing"),
        ({"sample": "mised"}, "Did you mean missed?"),
        ({"gap": "no such layer", "sample": "missed"}, "cell cannot go with gap"),
        (UNCAUGHT | {"sample": "caught"}, "gap is for a bug of the blind sample"),
    ],
)
def test_a_bad_row_is_refused(tmp_path, changes, said):
    with pytest.raises(UsageError) as refusal:
        read_bugs(table(tmp_path, row(**changes)))
    assert said in str(refusal.value)


def test_a_bug_counts_once(tmp_path):
    with pytest.raises(UsageError, match="lib#7 is there twice"):
        read_bugs(table(tmp_path, row(), row(check="test_other")))


def test_the_table_names_cells_that_exist():
    matrices = {suite.name: suite.matrix for suite in find_suites()}
    for name in (CellName.parse(one.cell) for one in read_bugs() if one.cell):
        assert name.strategy in matrices[name.suite].strategy and name.precision in matrices[name.suite].precision


def test_words_select_rows():
    bugs = [bug(), bug(package="other", check="test_order"), bug(package="third", **UNCAUGHT)]
    assert select(bugs, []) == select(bugs, ["LIB#7", "order"]) == bugs[:2]
    assert select(bugs, ["other"]) == [bugs[1]]
    with pytest.raises(UsageError, match="'third'"):
        select(bugs, ["lib", "third"])


def test_claims_on_one_stack_share_a_run(tmp_path):
    stack = {"pins": "torch==2.8", "env": {"A": 1}}
    live = bug(link="https://example.org/pull/8", fails="1.1", passes=None, check="test_order", **stack)
    grouped = runs.group([*claims(bug(fails_pins="numpy<2", **stack)), *claims(live)], tmp_path)
    common = "--runtime venv --accelerator cpu --timeout 1200"
    assert [" ".join(run.arguments()) for run in grouped] == [
        f"run {CELL} -k test_sum {common} --with lib==1.0 --with numpy<2 --with torch==2.8 --env A=1",
        f"run {CELL} -k test_sum or test_order {common} --with lib==1.1 --with torch==2.8 --env A=1",
        f"run {CELL} -k test_order {common} --env A=1",
    ]


@pytest.fixture
def replay(tmp_path, monkeypatch):
    """Replays one row, with a Python program in the place of trainmatrix."""

    def start(program):
        monkeypatch.setattr(runs, "TRAINMATRIX", (sys.executable, "-S", "-c", program))
        return main(["--table", str(table(tmp_path, row())), "--results", str(tmp_path / "results")])

    return start


def writing(bad, good):
    bad, good = (record(cell(CELL, checks=[check])).model_dump_json() for check in (bad, good))
    return (
        "import os, sys; os.chdir(sys.argv[-1]); os.mkdir('latest');"
        f"open('latest/results.json', 'w').write({bad!r} if 'lib==1.0' in sys.argv else {good!r})"
    )


def test_the_exit_code_says_whether_the_table_is_right(replay, capsys):
    assert replay(writing(failed(THE_BUG), passed())) == 0
    assert replay(writing(passed(), passed())) == 1
    assert "WRONG lib#7 fails on 1.0\n      it passed\n      trainmatrix run" in capsys.readouterr().out
    assert replay("raise SystemExit('error: no such cell')") == 1
    assert "the run left no results: error: no such cell" in capsys.readouterr().out


def test_a_signal_stops_the_runs(replay, tmp_path):
    started = tmp_path / "started"

    def interrupt():
        while not started.exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGTERM)

    before = set(psutil.Process().children())
    threading.Thread(target=interrupt, daemon=True).start()
    assert replay(f"import time; open({str(started)!r}, 'w'); time.sleep(60)") == 130
    assert set(psutil.Process().children()) <= before


def test_recall_is_counted_from_the_rows():
    bugs = [bug(), bug(sample="caught"), bug(sample="missed", passes=None), bug(**UNCAUGHT)]
    page = "\n".join(runpy.run_path(str(TABLE.parent / "docs/generate.py"))["bugs_page"](bugs))
    assert "3 bugs in 1 framework." in page
    assert "Of 3 bugs, the suites caught **1 at first try**. They now catch 2." in page
    assert "| no fix | missed | caught |" in page and "| missed | missed: no such layer |" in page
