"""A suite with axes of its own, and one on two stacks, through the real commands."""

import json
import re

import pytest
from lxml import etree

from support.packages import write_wheel
from support.runs import Project, matrix
from trainmatrix.config.settings import Settings
from trainmatrix.planning.plan import plan_here
from trainmatrix.workflows.run import execute

TOML = (
    matrix("ddp", "fsdp", devices=[1, 2])
    + """
[matrix.axes]
fused = [true, false]
Attention = ["eager", "SDPA", "flash"]

[[rule]]
cells = "*/fsdp+attention=flash+fused=true"
unsupported = "no such kernel"
"""
)
TESTS = """
    import os
    import pytest

    def test_knows_its_axes(cell):
        assert cell.axes == {name: os.environ[f"TRAINMATRIX_AXIS_{name.upper()}"] for name in ("attention", "fused")}
        assert cell.id == os.environ["TRAINMATRIX_CELL"]
        cell.record(**cell.axes)

    def test_kernel(cell):
        assert cell.axes["attention"] != os.environ.get("BROKEN"), "the kernel is wrong"

    @pytest.mark.cells("*+fused=true")
    def test_only_when_fused(cell):
        assert cell.axes["fused"] == "true"
"""
BLAME = "every cell with attention=SDPA (8 cells)"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The run in `before` is healthy, and the latest one in `results` has one bad value."""
    with Project(tmp_path_factory.mktemp("axes")) as project:
        project.suite("mine", TOML, TESTS)
        assert project.run("--results", "before").returncode == 0
        project.broken = project.run("--env", "BROKEN=SDPA")
        yield project


def planned(project, *words):
    return json.loads(project.command("plan", "--json", "--suites", "suites", *words).stdout)["cells"]


def test_the_one_bad_value_is_named_in_one_line_of_every_report(project):
    assert project.broken.returncode == 1
    _, line = project.broken.stdout.partition("\nWhat went wrong")[2].partition("\n\n")[0].splitlines()
    assert line.startswith(f"  {BLAME}: test_kernel failed")
    for report in ("summary.md", "report.html"):
        assert BLAME in (project.results / "latest" / report).read_text()


def test_cells_are_named_and_recorded_by_their_axes(project):
    cells = project.cells()
    assert len(cells) == 24
    for name, cell in cells.items():
        assert name.endswith("+attention={attention}+fused={fused}".format(**cell["axes"]))
        if cell["checks"]:
            assert cell["checks"][0]["evidence"] == cell["axes"]
            assert ("test_only_when_fused" in str(cell["checks"])) == (cell["axes"]["fused"] == "true")
    assert [name for name, cell in cells.items() if cell["outcome"] == "unsupported"] == [
        f"mine/fsdp/fp32/{devices}+attention=flash+fused=true" for devices in (1, 2)
    ]


def test_the_grid_has_a_row_for_each_value_and_junit_has_the_axes(project):
    assert re.search(r"\n  ddp\+attention=SDPA\+fused=false +F F\n", project.broken.stdout)
    assert re.search(r"\n  ddp\+attention=eager\+fused=false +\. \.\n", project.broken.stdout)
    junit = etree.parse(project.results / "latest/junit.xml")
    values = junit.xpath("//testsuite[@failures!=0]/properties/property[@name='trainmatrix.axis.attention']/@value")
    assert values == ["SDPA"] * 8


def test_compare_and_a_merge_of_the_junit_file_name_the_value_too(project):
    compared = project.command("compare", "before/latest", "results/latest")
    assert compared.returncode == 1
    assert f"Newly failing: {BLAME}" in compared.stdout
    assert BLAME in project.command("merge", "results/latest/junit.xml", "--out", "merged").stdout


def test_the_command_under_a_failure_runs_that_cell_alone(project):
    name = re.search(r"again: trainmatrix run (\S+)", project.broken.stdout)[1]
    assert [cell["id"] for cell in planned(project, name)] == [name]


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("mine/ddp", 12), ("*/ddp/fp32/2", 6), ("*+attention=sdpa", 8), ("mine/ddp+fused=t*+attention=[ef]*", 4)],
)
def test_a_pattern_matches_every_value_of_an_axis_that_it_does_not_name(project, pattern, count):
    assert len(planned(project, pattern)) == count


@pytest.mark.parametrize(
    ("pattern", "said"),
    [("mine+attention=flsh", "Did you mean mine+attention=flash?"), ("*+atention=eager", "Did you mean attention?")],
)
def test_a_mistyped_pattern_gets_a_suggestion(project, pattern, said):
    refused = project.command("plan", "--suites", "suites", pattern)
    assert (refused.returncode, said in refused.stdout) == (2, True), refused.stdout


def test_quick_covers_every_value_and_shards_hold_every_cell_once(project):
    quick = planned(project, "--quick")
    assert len(quick) == 3 and all(cell["runs"] for cell in quick)
    assert {value for cell in quick for value in cell["axes"].values()} == {"eager", "SDPA", "flash", "true", "false"}
    shards = [cell["id"] for index in "123" for cell in planned(project, "--shard", f"{index}/3")]
    assert sorted(shards) == sorted(project.cells())


def test_each_stack_has_its_own_build_worker_and_record(tmp_path):
    wheels = {
        name: write_wheel(tmp_path / name, "mylib", version) for name, version in [("old", "1.0"), ("new", "2.0")]
    }

    stacks = {name: {"with": str(path), "env": {"WHICH": name}} for name, path in wheels.items()}
    tests = """
        import importlib.metadata, os, mylib
        def test_it(cell):
            assert os.environ["WHICH"] == cell.axes["stack"]
            assert importlib.metadata.version("mylib") == "1.0"
    """
    with Project(tmp_path, "venv") as project:
        suite = project.suite("s", matrix("a"), tests)
        settings = Settings(stack=stacks, suites=suite, results=project.results, runtime="venv", accelerator="cpu")
        record = execute(settings, plan_here(settings))
    assert {cell.id: cell.outcome for cell in record.cells} == {
        "s/a/fp32/1+stack=old": "passed",
        "s/a/fp32/1+stack=new": "failed",
    }
    assert "'2.0' == '1.0'" in record.cells[1].reason
    versions = {name: stack.packages["mylib"] for name, stack in record.stack.suites.items()}
    assert versions == {"s+stack=old": "1.0", "s+stack=new": "2.0"}
