"""Cells that span the hosts of a real cluster, under Slurm and under Ray."""

import json
import shutil
from pathlib import Path

import pytest

from support.checking import SCRIPTS, programs_of
from support.clusters import on_cluster
from support.nvml import H100, install_driver, uuid_of
from support.runs import Project, matrix

TOY = Path(__file__).parents[1] / "support/toy"
EXAMPLE = Path(__file__).parents[3] / "docs/matrix.sbatch"
PLACES = """
    import os, socket

    def test_place(cell):
        names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
        cell.record(places=cell.gather([socket.gethostname(), *(os.environ[name] for name in names)]))
        cell.record(address=os.environ["MASTER_ADDR"], interface=os.environ["GLOO_SOCKET_IFNAME"])
        assert "SLURM_PROCID" not in os.environ
        assert cell.gather(bytes([cell.rank]) * 2**23) == [bytes([rank]) * 2**23 for rank in range(cell.devices)]
"""
HELD = """
    import pathlib, time

    def test_first(cell): cell.barrier()

    def test_held(cell):
        while cell.strategy == "held" and not pathlib.Path("{gate}").exists():
            time.sleep(0.1)
        cell.barrier()
"""
ALLOCATED = "salloc --quiet --exclusive --no-kill"


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        yield project


def held(project, *strategies):
    # With no durations of earlier runs, the cells start in the order of the plan.
    project.env["TRAINMATRIX_CACHE"] = str(project.folder / "cache")
    project.suite("s", matrix(*strategies, devices=2), HELD.format(gate=project.folder / "gate"))


def stored(project, name):
    return {
        cell["id"]: cell for cell in json.loads((project.folder / name / "latest/results.json").read_text())["cells"]
    }


def evidence(cell):
    return cell["checks"][0]["evidence"]


def test_ranks_are_spread_and_a_cell_that_goes_wrong_names_the_node(project):
    tests = f"""{PLACES}
    def test_trouble(cell):
        if cell.rank == 3 and cell.strategy == "dies":
            os._exit(7)
        assert not (cell.rank == 2 and cell.strategy == "fails")
        while cell.strategy == "hangs" and cell.rank == 3:
            cell.local_directory()
            __import__("time").sleep(1)
        cell.barrier()

    def test_after(cell): print("said on", socket.gethostname(), cell.gather(cell.rank))
    """
    rule = '[[rule]]\ncells = "*/hangs"\ntimeout = 12\n'
    project.suite("s", matrix("passes", "fails", "dies", "hangs", devices=4) + rule, tests)
    on_cluster(
        project,
        3,
        f"{ALLOCATED} -N3 trainmatrix run $run --slurm --nodes 1,2 '*+nodes=2' s/passes || [ $? = 1 ]\nclean",
    )
    cells = {name.replace("/fp32/4", ""): cell for name, cell in project.cells().items()}
    spread, alone = cells["s/passes+nodes=2"], cells["s/passes"]
    first, second = spread["nodes"]
    assert (spread["outcome"], alone["outcome"], alone["nodes"]) == ("passed", "passed", [])
    assert evidence(spread)["places"] == [
        [node, str(rank), str(rank % 2), str(rank // 2), "2", "4", ""]
        for rank, node in enumerate([first, first, second, second])
    ]
    assert (evidence(spread)["address"], evidence(spread)["interface"]) == (f"10.77.0.{first[-1]}", "eth0")
    assert (evidence(alone)["address"], evidence(alone)["interface"]) == ("127.0.0.1", "lo")
    assert f"said on {second}" in (project.results / "latest" / spread["logs"]["3"]).read_text()
    assert "--nodes 2 --slurm" in spread["again"]
    fails, dies, hangs = (cells[f"s/{name}+nodes=2"] for name in ("fails", "dies", "hangs"))
    assert [check["outcome"] for check in fails["checks"]] == ["passed", "failed", "passed"]
    assert dies["reason"] == f"rank 3 on {dies['nodes'][1]} exited with code 7 during test_trouble"
    assert (hangs["outcome"], "test_trouble" in hangs["stacks"]["3"]) == ("timed-out", True)


def test_a_command_gets_its_place_on_each_node(project):
    command = """command = ["sh", "-c", '[ $LOCAL_RANK$(hostname) = 0node$((RANK + 1)) -a $RANK != "$BAD" ]']"""
    project.suite(
        "s", f'{command}\nverdict = "exit-code"\n{matrix("good", "bad", devices=2)}[env.strategy.bad]\nBAD = "1"', None
    )
    on_cluster(project, 2, f"{ALLOCATED} -N2 trainmatrix run $run --slurm --nodes 2 || [ $? = 1 ]")
    good, bad = project.cells().values()
    assert (good["outcome"], bad["outcome"], bad["checks"][0]["ranks"]) == ("passed", "failed", [1])


def test_checkpoints_need_a_shared_folder_and_nothing_else_does(project):
    shutil.copytree(TOY, project.folder / "suites/toy")
    on_cluster(
        project,
        2,
        f"""
        mkdir shared private
        cell() {{ {ALLOCATED} -N2 trainmatrix run $run --slurm --nodes 2 toy/ddp/fp32/4 "$@"; }}
        cell --shared shared --results with
        [ -z "$(ls shared)" ]
        on node2 mount -t tmpfs tmpfs private
        cell --shared private --results private-run || [ $? = 1 ]
        # The second node sees nothing of the suite either, and is sent it.
        on node2 mount -t tmpfs tmpfs suites
        cell
        clean
        """,
    )
    name = "toy/ddp/fp32/4+nodes=2"
    given, without = (
        {one["name"]: one for one in cells[name]["checks"]} for cells in (stored(project, "with"), project.cells())
    )
    for check in ("test_resume", "test_reshard"):
        assert given[check]["outcome"] == "passed"
        assert (without[check]["outcome"], "--shared" in without[check]["message"]) == ("skipped", True)
    assert without["test_ranks_agree"]["outcome"] == "passed"
    assert without["test_took_effect"]["evidence"]["hosts by rank"] == ["node1", "node1", "node2", "node2"]
    assert "node2 does not see what node1 wrote into --shared" in stored(project, "private-run")[name]["reason"]


@pytest.mark.parametrize(
    ("node", "fault"), [("node1", "kill -9 $(processes_of node1)"), ("node2", "cut_off node2")], ids=["dies", "cut-off"]
)
def test_a_node_that_is_lost_ends_its_cell_and_the_others_go_on(project, node, fault):
    held(project, "held", "next")
    on_cluster(
        project,
        3,
        f"""
        {ALLOCATED} -N3 trainmatrix run $run --slurm --nodes 2 --jobs 1 &
        await checks 1
        {fault} || true
        wait $! || [ $? = 1 ]
        """,
    )
    lost, other = project.cells().values()
    assert (lost["outcome"], lost["reason"]) == ("crashed", f"while it ran, node {node} was lost")
    assert (other["outcome"], node in other["nodes"]) == ("passed", False)


@pytest.mark.parametrize("ending", ["scancel $job", "scancel --batch --signal USR1 $job"])
def test_the_example_writes_its_reports_when_ended_and_resumes_in_a_new_allocation(project, ending):
    held(project, "held", "next")
    on_cluster(
        project,
        3,
        f"""
        submit() {{ sbatch --parsable --nodes 2 --gpus-per-node 0 --export ALL "$@"; }}
        job=$(submit --nodelist node[1-2] {EXAMPLE} $run --jobs 1)
        await checks 1
        {ending}
        await sh -c '[ -z "$(squeue --noheader)" ]'
        cp -L results/latest/results.json ended.json
        clean
        touch gate
        submit --wait --nodelist node[2-3] {EXAMPLE} --resume || cat *.out
        """,
    )
    ended = json.loads((project.folder / "ended.json").read_text())
    assert {cell["outcome"] for cell in ended["cells"] if "nodes=2" in cell["id"]} == {"not-run"}
    assert set(project.outcomes().values()) == {"passed"}
    assert [machine["name"] for machine in project.record()["stack"]["machines"]] == ["node1", "node2", "node3"]


def test_cells_get_only_the_gpus_that_slurm_granted_and_unlike_drivers_are_named(project):
    project.suite("s", matrix("a", devices=[2, 4, 8]), PLACES)
    install_driver(project, [H100] * 4, "570.124.06")
    older = project.env["LD_LIBRARY_PATH"]
    install_driver(project, [H100] * 3)
    short = project.env["LD_LIBRARY_PATH"]
    install_driver(project, [H100] * 4)
    output = on_cluster(
        project,
        2,
        f"""
        with_gpus 2
        on node2 mount --bind {older} $LD_LIBRARY_PATH
        cells() {{ salloc --quiet -N2 "$@" trainmatrix run $run --slurm --nodes 2 --accelerator auto; }}
        cells || [ $? = 2 ]
        sbatch -N2 --gpus-per-node 1 --wrap 'sleep 600'
        await sh -c 'squeue --states running --noheader | grep -q .'
        cells --gpus 4 --gpus-per-node 2
        on node2 mount --bind {short} $LD_LIBRARY_PATH
        cells --gpus-per-node 3 || [ $? = 3 ]
        """,
    )
    assert "no GPU, although there are some on node1 and node2. Give salloc or sbatch --gpus-per-node" in output
    assert "node node2: Slurm granted 3 GPUs there, but" in output
    cells, granted = project.cells(), f"{uuid_of(1)},{uuid_of(2)}"
    assert [place[-1] for place in evidence(cells["s/a/fp32/4+nodes=2"])["places"]] == [granted] * 4
    assert cells["s/a/fp32/8+nodes=2"]["reason"] == "needs 4 GPUs on each node, and the largest node has 2"
    assert "The nodes have unlike drivers: 580.65.06 on node1; 570.124.06 on node2." in project.record()["notes"]
    assert "570.124.06 on node2; 580.65.06 on node1" in (project.results / "latest/summary.md").read_text()


def test_ray_reserves_the_nodes_together_and_releases_them(project):
    pytest.importorskip("ray", reason="Ray is not installed")
    project.suite("s", matrix("a", "b", devices=[2, 4]), PLACES)
    left = (
        "import ray; ray.init(); print('groups:', {one['state'] for one in ray.util.placement_group_table().values()})"
    )
    output = on_cluster(
        project, 2, f'with_ray 2\ntrainmatrix run $run --ray auto --nodes 1,2\nawait clean\npython -c "{left}"'
    )
    assert list(project.outcomes().values()) == ["passed"] * 8
    cell = project.cells()["s/a/fp32/4+nodes=2"]
    assert [place[0] for place in evidence(cell)["places"][::2]] == cell["nodes"]
    assert (sorted(cell["nodes"]), "groups: {'REMOVED'}" in output) == (["node1", "node2"], True)


@pytest.mark.frameworks
def test_a_script_that_takes_local_rank_for_rank_passes_on_one_node_and_fails_on_two(project):
    text = (SCRIPTS / "plain.py").read_text()
    (project.folder / "train.py").write_text(text.replace('os.environ["RANK"]', 'os.environ["LOCAL_RANK"]'))
    options = (
        f"--slurm --nodes 1,2 --devices 2 --accelerator cpu --python {programs_of('torch')}/python -k 'data or effect'"
    )
    on_cluster(
        project, 2, f"{ALLOCATED} -N2 trainmatrix check {options} -- train.py --batch {{16/devices}} || [ $? = 1 ]"
    )
    assert project.outcomes() == {"train/default/fp32/2": "passed", "train/default/fp32/2+nodes=2": "failed"}
    effect, data = project.cells()["train/default/fp32/2+nodes=2"]["checks"]
    assert (effect["outcome"], effect["evidence"]["hosts by rank"]) == ("passed", ["node1", "node2"])
    assert "same samples" in data["message"]


@pytest.mark.frameworks
def test_a_scan_names_the_node_whose_last_bit_is_wrong(project):
    programs_of("torch")
    fault = "--env TRAINMATRIX_FAULT=one-device-rounds-apart --env FAULTY_HOST=node3 -k bits --slow 100"
    output = on_cluster(project, 4, f"{ALLOCATED} -N4 trainmatrix scan --slurm --runtime venv {fault} || [ $? = 1 ]")
    record = project.record()
    assert ([suspect["nodes"] for suspect in record["suspects"]], record["scan"]["undecided"]) == ([["node3"]], [])
    assert "Failed: among 4 nodes, the scan blames node3" in output
    assert "only cells that ran on node3 (3 cells): test_same_bits failed" in output
    assert 'name="suspect node3"' in (project.results / "latest/junit.xml").read_text()
    assert "is a scan" in project.command("run", "--resume").stdout


@pytest.mark.frameworks
def test_a_script_that_fails_on_one_node_or_in_its_reference_says_where(project):
    stop = "import os\nassert os.environ['{}'] != '1', 'it stops here'\n"
    options = f"--slurm --nodes 2 --devices 2 --accelerator cpu --python {programs_of('torch')}/python -k rates"
    for name in ("RANK", "WORLD_SIZE"):
        (project.folder / f"{name}.py").write_text(stop.format(name) + (SCRIPTS / "plain.py").read_text())
    each = f"{ALLOCATED} -N2 trainmatrix check {options} --results $name -- $name.py --batch 4 >log || [ $? = 1 ]"
    on_cluster(project, 2, f"for name in RANK WORLD_SIZE; do {each}; done")
    (own,), (reference,) = (stored(project, name).values() for name in ("RANK", "WORLD_SIZE"))
    assert own["reason"].startswith("rank 1 of the script on node2 exited with code 1")
    assert reference["reason"].startswith("in the reference, on one device in fp32, the script exited with code 1")
