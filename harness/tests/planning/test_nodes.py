import json
from dataclasses import replace

import pytest

from support.runs import Project, suite_of
from trainmatrix.base.errors import UsageError
from trainmatrix.config.settings import Settings, load_settings
from trainmatrix.config.suites import find_suites
from trainmatrix.execution.sites.slurm.allocation import gpus_in
from trainmatrix.planning.assumed import assumed_nodes
from trainmatrix.planning.plan import make_plan
from trainmatrix.planning.selection import idle_mark
from trainmatrix_kit.launcher import rank_variables
from trainmatrix_kit.wire.placeholders import fill

SUITE = suite_of("s", precision=["fp32", "bf16"], devices=[1, 2, 8], across_nodes=[16, 32, 64])


def planned(machines, suite=SUITE, **options):
    plan = make_plan(Settings().replace(**options), [suite], *machines)
    return {cell.id.removeprefix("s/default/"): cell.reason or "runs" for cell in plan.cells}


def test_the_axis_adds_larger_counts_and_one_node_keeps_its_names():
    nodes = assumed_nodes("4x8xH100")
    assert [*planned(nodes, patterns=["s/*/fp32"])] == ["fp32/1", "fp32/2", "fp32/8"]
    assert planned(nodes, nodes=(4, 1), patterns=["s/*/fp32"]) == {
        **dict.fromkeys(["fp32/1", "fp32/2", "fp32/8"], "runs"),
        "fp32/1+nodes=4": "1 device cannot be spread evenly over 4 nodes",
        "fp32/2+nodes=4": "2 devices cannot be spread evenly over 4 nodes",
        **dict.fromkeys(["fp32/8+nodes=4", "fp32/16+nodes=4", "fp32/32+nodes=4"], "runs"),
    }


def test_a_cell_needs_enough_nodes_that_can_each_take_its_part():
    mixed = [*assumed_nodes("8xH100"), *assumed_nodes("4xT4")]
    cells = planned(mixed, nodes=(2, 8))
    assert cells["fp32/8+nodes=2"] == "runs"
    assert cells["fp32/16+nodes=2"].startswith(
        "only 1 of the nodes can take a part of it: it needs 8 GPUs on each node"
    )
    assert "compute capability 8.0" in cells["bf16/2+nodes=2"]
    assert cells["fp32/8+nodes=8"] == "needs 8 nodes, and the site has 2"
    assert "--slurm and --ray" in planned(mixed[:1], nodes=(2,))["fp32/2+nodes=2"]


def test_mig_instances_take_no_part_even_one_to_a_node():
    (node,) = assumed_nodes("2xA100")
    split = replace(node, gpus=tuple(replace(gpu, uuid=f"MIG-{gpu.index}") for gpu in node.gpus))
    assert "NCCL cannot join MIG" in planned([split, split], nodes=(2,))["fp32/2+nodes=2"]


def test_a_suite_that_starts_its_own_ranks_cannot_span():
    cells = planned(assumed_nodes("2x8xH100"), SUITE.replace(launch="single"), nodes=(2,))
    assert cells["fp32/2+nodes=2"] == "it starts its own ranks, all on one machine"


def test_patterns_quick_and_marks_know_the_axis():
    nodes = assumed_nodes("2x8xH100")
    assert [*planned(nodes, nodes=(1, 2), patterns=["*/*/fp32/2+nodes=1"])] == ["fp32/2"]
    assert [*planned(nodes, nodes=(1, 2), patterns=["*/*/fp32/2+nodes=*"])] == ["fp32/2+nodes=2"]
    running = [name for name, why in planned(nodes, nodes=(1, 2), quick=True).items() if why == "runs"]
    assert {"+nodes=2" in name for name in running} == {True, False}
    with pytest.raises(UsageError, match="only with --nodes, as in --nodes 2"):
        planned(nodes, patterns=["*+nodes=2"])
    assert idle_mark([["*/*/fp32+nodes=2"]], list(SUITE.cells())) is None


def test_every_built_in_suite_that_can_span_reaches_64_devices():
    plan = make_plan(Settings().replace(nodes=(8,)), find_suites(), *assumed_nodes("8x8xH100"))
    largest = {cell.cell.suite for cell in plan.cells if cell.runs and cell.cell.devices == 64}
    assert largest == plan.suites.keys() - {"ray"}
    assert not [cell.id for cell in plan.cells if cell.runs and "single" in cell.id]


@pytest.mark.parametrize(
    ("text", "message"), [("4x8", "NODESxCARDSxNAME"), ("0x8xH100", "NODESx"), ("4x8xH101", "Did you mean H100")]
)
def test_a_mistyped_assumption_is_named(text, message):
    with pytest.raises(UsageError, match=message):
        assumed_nodes(text)


def test_a_login_node_can_plan_and_is_told_how_to_run(tmp_path):
    with Project(tmp_path) as project:
        project.env.pop("SLURM_JOB_ID", None)
        words = ["torch/fsdp2/bf16/32", "--slurm", "--nodes", "4"]
        made = json.loads(project.command("plan", *words, "--assume", "4x8xH100", "--json").stdout)
        assert [(cell["id"], cell["runs"]) for cell in made["cells"]] == [("torch/fsdp2/bf16/32+nodes=4", True)]
        ended = project.command("run", *words)
    assert ended.returncode == 2
    assert f"salloc --nodes 4 --gpus-per-node 2 --no-kill trainmatrix run {' '.join(words)}\n" in ended.stdout


def test_a_site_on_the_command_line_replaces_that_of_the_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trainmatrix.toml").write_text('ray = "auto"')
    assert (load_settings().site, load_settings({"slurm": True}).site) == ("ray", "slurm")


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("", 0),
        ("(null)", 0),
        ("gpu:8", 8),
        ("gpu:4(IDX:0-3)", 4),
        ("gpu:h100:2(IDX:0,2)", 2),
        ("gpu:2080:2(S:0-1)", 2),
        ("gpu:(null):3(IDX:0-2)", 3),
        ("gpu:a100:1(IDX:0),gpu:1g.10gb:7(IDX:1-7),shard:16,mps:100", 8),
        ("gpumem:40", 0),
    ],
)
def test_slurms_ways_of_counting_gpus(text, count):
    assert gpus_in(text) == count


def test_ranks_and_scripts_are_told_their_place():
    own = rank_variables(5, 8, 1234, 4, "10.0.0.1")
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "MASTER_ADDR")
    assert [own[name] for name in names] == ["5", "1", "1", "4", "2", "10.0.0.1"]
    words = ["{nodes}", "{devices/nodes}", "{2:two}"]
    assert fill(words, {"devices": "8", "nodes": "2"}, []) == ["2", "4"]
    assert fill(words, {"devices": "2"}, []) == ["1", "2", "two"]
