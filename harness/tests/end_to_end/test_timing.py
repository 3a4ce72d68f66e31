"""--launches and --max-slowdown. The tests report made-up times, so no clock decides anything here."""

import json

import pytest

from support.runs import Project, matrix, press_ctrl_c, wait_for

TESTS = """
    import os, pathlib, time

    def note(what):
        with open(os.environ["LOG"], "a") as log:
            print(what, file=log)
        return len(pathlib.Path(os.environ["LOG"]).read_text().splitlines())

    def test_measures_nothing(cell): note("other")

    def test_measures(cell):
        count = note(cell.axes["stack"])
        assert count != int(os.environ.get("FAILS_AT", 0))
        while count == int(os.environ.get("WAITS_AT", 0)):
            time.sleep(0.1)
        cell.measure("step time", float(os.environ["COST"]) * (1 + count % 3 / 1000), "s")
"""


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        (tmp_path / "trainmatrix.toml").write_text('[stack.a]\nenv = {COST = "1"}\n[stack.b]\nenv = {COST = "2"}')
        project.suite("mine", matrix("x"), TESTS)
        project.env["LOG"] = str(tmp_path / "log")
        yield project


def test_the_stacks_take_turns_and_only_a_bound_fails_the_slower(project):
    ended = project.run("--launches", "3")
    assert ended.returncode == 0, ended.stdout
    assert (project.folder / "log").read_text().split()[4:] == ["a", "b", "b", "a", "a", "b"]
    assert "slower: mine/x/fp32/1: step time: slower; 1 -> 2 s" in ended.stdout
    assert [len(cell["timings"]) for cell in project.cells().values()] == [3, 3]

    ended = project.run("--launches", "3", "--max-slowdown", "50")
    assert (ended.returncode, [*project.outcomes().values()]) == (1, ["passed", "failed"]), ended.stdout
    assert "only on stack b, mine/x/fp32/1: test_speed failed" in ended.stdout
    assert "again: trainmatrix run 'mine/x/fp32/1+stack=*'" in ended.stdout


def test_a_timed_launch_that_fails_fails_its_cell(project):
    project.env["FAILS_AT"] = "6"
    ended = project.run("--launches", "3")
    cell = project.cells()["mine/x/fp32/1+stack=b"]
    assert (ended.returncode, cell["outcome"], cell["earlier"][0]["outcome"]) == (1, "failed", "passed"), ended.stdout
    assert cell["logs"] != cell["earlier"][0]["logs"]


def test_resuming_makes_only_the_launches_that_are_missing(project):
    project.env["WAITS_AT"] = "8"
    process = project.start("--launches", "3")
    log = project.folder / "log"
    wait_for(lambda: log.exists() and len(log.read_text().split()) == 8, 120, "the fourth timed launch")
    press_ctrl_c(process)
    assert project.finish(process).returncode == 130
    assert project.run("--resume").returncode == 0
    assert log.read_text().split()[8:] == ["a", "a", "b"]
    assert json.dumps(project.cells()["mine/x/fp32/1+stack=b"]["speed"]).count('"verdict": "slower"') == 1


def test_a_bound_without_a_second_stack_is_refused_before_anything_runs(project):
    ended = project.run("--max-slowdown", "10", "--stack", "a")
    assert (ended.returncode, "trainmatrix compare" in ended.stdout, project.results.exists()) == (2, True, False)
