"""`--ray` on real clusters whose nodes are all on this machine's loopback."""

import contextlib
import os
import signal
import socket
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from support.nvml import H100, T4, install_driver, uuid_of
from support.packages import write_project
from support.runs import Project, matrix, press_ctrl_c, wait_for

# They share one cluster.
pytestmark = pytest.mark.xdist_group("ray")

# A test that waits here holds its cell open for as long as the test outside needs it.
HELD = """
    import os, pathlib, time

    def test_first(): pass

    def test_held():
        while not pathlib.Path(os.environ["GATE"]).exists():
            time.sleep(0.1)
"""


class Nodes:
    """A head that runs no cells. Each node has a temporary folder of its own, which shows what is left on it."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.address = cluster, folder, cluster.address
        self.started, self.alive = {}, []

    def add(self, env=(), **resources):
        temporary = self.folder / f"node-{len(self.started)}"
        temporary.mkdir()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"TMPDIR": temporary, "NODE_TMP": temporary, **dict(env)}.items():
                patch.setenv(name, str(value))
            node = self.cluster.add_node(**{"num_cpus": 1, **resources}, **SMALL)
        name = f"{socket.gethostname()}-{node.node_id[:8]}"
        self.started[name] = node, str(temporary)
        self.alive.append(name)
        return name

    @contextlib.contextmanager
    def extra(self, cards=None, env=(), error=0, **resources):
        """One more node for a while, with a stub of NVIDIA's driver if it is given cards."""
        machine = SimpleNamespace(folder=self.folder, env={})
        if cards is not None:
            install_driver(machine, cards, error=error)
        name = self.add(machine.env | dict(env), **{"num_gpus": 0, **resources})
        try:
            yield name
        finally:
            # Ray would go on listing a killed node, and its GPUs, for the next test.
            self.kill(name, gracefully=True)

    def processes(self, name):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                mine = process.environ().get("NODE_TMP") == self.started[name][1]
                if (
                    mine
                    and process.status() != psutil.STATUS_ZOMBIE
                    and "trainmatrix" in " ".join(process.cmdline()[1:])
                ):
                    found.append(process)
        return found

    def kill(self, name, gracefully=False):
        self.alive.remove(name)
        self.cluster.remove_node(self.started[name][0], allow_graceful=gracefully)

    def leftovers(self):
        files = [path for _, folder in self.started.values() for path in Path(folder).glob("trainmatrix*")]
        return files + [process for name in self.started for process in self.processes(name)]


SMALL = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Keeps Ray on loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # A busy machine must not pass for a dead node.
    "RAY_raylet_start_wait_time_s": "90",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_health_check_timeout_ms": "60000",
}


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in RAY_SETTINGS.items():
            patch.setenv(name, value)
        utils = pytest.importorskip("ray.cluster_utils", reason="Ray is not installed")
        # Even with no dashboard and no usage statistics, Ray starts a process that asks cloud metadata addresses.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        head = {
            "num_cpus": 0,
            "num_gpus": 0,
            "include_dashboard": False,
            "no_monitor": True,
            "include_log_monitor": False,
            **SMALL,
        }
        cluster = utils.Cluster(initialize_head=True, head_node_args=head)
        try:
            yield Nodes(cluster, tmp_path_factory.mktemp("nodes"))
        finally:
            cluster.shutdown()


@pytest.fixture
def pair(nodes):
    """Two nodes with a CPU each, in place of any that an earlier test killed."""
    while len(nodes.alive) < 2:
        nodes.add()
    return nodes


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        project.env |= RAY_SETTINGS
        yield project


def start_held(project, nodes, *strategies):
    """Returns once each of two nodes is in the middle of a cell."""
    project.suite("held", matrix(*strategies), HELD)
    process = project.start("--ray", nodes.address, "--env", f"GATE={project.folder / 'gate'}")

    def both():
        assert process.poll() is None, process.communicate()[0]
        return len({event["cell"] for event in project.events("check-ended")}) >= 2

    wait_for(both, 300, "a cell on each node")
    return process


def test_a_script_is_sent_to_a_node_with_its_folder(pair, project):
    (project.folder / "word.txt").write_text("carried")
    (project.folder / "train.py").write_text("import os\nraise SystemExit(open('word.txt').read() + os.getcwd())")
    project.command("check", "--ray", pair.address, "--accelerator", "cpu", "--devices", "1", "--", "train.py")
    reason = project.cells()["train/default/fp32/1"]["reason"]
    assert f"its last output: carried{pair.folder}" in reason


def test_both_nodes_run_cells_with_the_outcomes_of_a_local_run(pair, project):
    tests = """
        import os, pathlib, pytest

        def test_it(cell):
            print("said on rank", cell.rank)
            assert pathlib.Path("data/word.txt").read_text() == "carried"
            assert not any(name.startswith("RAY_JOB") or name == "RAY_ADDRESS" for name in os.environ)
            cell.record(folder=os.getcwd())
            if cell.strategy == "dies":
                os._exit(7)
            if cell.strategy == "skips":
                pytest.skip("on purpose")
            assert cell.strategy != "fails"
    """
    suite = project.suite("mixed", matrix("passes", "fails", "dies", "skips", devices=[1, 2]), tests)
    (project.folder / "word.txt").write_text("carried")
    (suite / "data").mkdir()
    (suite / "data/word.txt").symlink_to(project.folder / "word.txt")
    assert project.run().returncode == 1
    local = project.outcomes()
    assert set(local.values()) == {"passed", "failed", "crashed", "skipped"}

    run = project.run("--ray", pair.address, "--retries", "1")

    assert run.returncode == 1, run.stdout
    assert project.outcomes() == local
    cells = project.cells()
    assert {cell["node"] for cell in cells.values()} == set(pair.alive)
    assert {machine["name"] for machine in project.record()["stack"]["machines"]} == set(pair.alive)
    assert len(cells["mixed/fails/fp32/2"]["earlier"]) == 1
    cell = cells["mixed/passes/fp32/2"]
    assert cell["checks"][0]["evidence"]["folder"].startswith(pair.started[cell["node"]][1])
    assert "said on rank 1" in (project.results / "latest" / cell["logs"]["1"]).read_text()
    wait_for(lambda: not pair.leftovers(), 30, "the nodes to be clean")


def test_local_packages_travel_and_a_failed_build_spares_the_other_suites(pair, project):
    for name in ("own", "extra"):
        write_project(project.folder / name, name, name)
    tests = "import own, extra\ndef test_it(): assert (own.VALUE, extra.VALUE) == ('own', 'extra')"
    project.suite("good", 'requirements = ["../../own"]\n' + matrix("a"), tests)
    project.suite("unsendable", 'requirements = ["./absent"]\n' + matrix("a"))
    project.suite("unbuildable", 'requirements = ["numpy<0"]\n' + matrix("a"))
    project.runtime = "venv"

    write_project(project.folder / "older", "extra", "older", "6.0")

    run = project.run("--ray", pair.address, "--with", "./older", "--with", "./extra")

    expected = {"good/a/fp32/1": "passed", "unsendable/a/fp32/1": "not-run", "unbuildable/a/fp32/1": "not-run"}
    assert project.outcomes() == expected, run.stdout
    assert project.record()["overrides"] == ["./extra"]
    assert "does not exist" in project.cells()["unsendable/a/fp32/1"]["reason"]
    assert "on node" in project.cells()["unbuildable/a/fp32/1"]["reason"]


def test_a_requirements_file_travels_and_an_interpreter_is_found_from_here(pair, project):
    write_project(project.folder / "own", "own", "own")
    (project.folder / "more.txt").write_text("-e ./own")
    (project.folder / "freeze.txt").write_text("-r more.txt")
    (project.folder / "env").symlink_to(sys.prefix)
    (project.folder / "trainmatrix.toml").write_text(
        '[stack.a]\nrequirements = "freeze.txt"\n[stack.b]\npython = "./env"'
    )
    project.suite("mine", matrix("x"), "def test_it(cell): __import__({'a': 'own', 'b': 'ray'}[cell.axes['stack']])")
    project.runtime = "venv"
    run = project.run("--ray", pair.address)
    assert [*project.outcomes().values()] == ["passed", "passed"], run.stdout


def test_cuda_on_a_cluster_without_gpus_is_an_error(pair, project):
    project.suite("any", matrix("a"))
    run = project.run("--ray", pair.address, "--accelerator", "cuda")
    assert (run.returncode, "has a GPU" in run.stdout) == (2, True), run.stdout


@pytest.mark.parametrize("killed", [False, True], ids=["ctrl-c", "sigkill"])
def test_nothing_is_left_on_the_nodes(pair, project, killed):
    process = start_held(project, pair, "a", "b", "c")
    assert pair.leftovers()

    os.kill(process.pid, signal.SIGKILL) if killed else press_ctrl_c(process)

    assert project.finish(process).returncode == (-9 if killed else 130)
    wait_for(lambda: not pair.leftovers() and not project.leftovers(), 120, "the nodes to be clean")
    if not killed:
        assert set(project.outcomes().values()) == {"not-run"}


def test_a_node_that_is_killed_loses_no_cell(pair, project):
    doomed, spared = pair.alive
    process = start_held(project, pair, "a", "b", "c", "d")

    pair.kill(doomed)
    wait_for(lambda: not pair.processes(doomed), 120, "the dead node's cell to end")
    (project.folder / "gate").touch()

    run = project.finish(process)
    assert run.returncode == 0, run.stdout
    assert f"node {doomed} is gone" in run.stdout
    cells = list(project.cells().values())
    assert [(cell["outcome"], cell["node"], len(cell["checks"])) for cell in cells] == [("passed", spared, 2)] * 4
    assert [note for cell in cells for note in cell["notes"]] == [f"ran again elsewhere, as node {doomed} was lost"]


def test_cells_are_reported_when_every_node_is_killed(pair, project):
    process = start_held(project, pair, "a", "b", "c")

    for name in list(pair.alive):
        pair.kill(name)

    run = project.finish(process)
    assert run.returncode in (1, 3), run.stdout
    assert "Every node of the Ray cluster was lost" in run.stdout
    assert len(project.outcomes()) == 3
    assert set(project.outcomes().values()) <= {"not-run", "crashed"}


def test_cells_go_to_the_nodes_whose_gpus_fit(nodes, project):
    tests = "import os\ndef test_it(cell): cell.record(cards=os.environ['CUDA_VISIBLE_DEVICES'])"
    project.suite("gpu", '[matrix]\nprecision = ["fp32", "bf16"]\ndevices = [1, 2, 4]', tests)

    with (
        nodes.extra([T4] * 3, {"CUDA_VISIBLE_DEVICES": "1,2"}, num_gpus=2) as old,
        nodes.extra([H100], num_gpus=1) as new,
    ):
        run = project.run("--ray", nodes.address, "--accelerator", "auto")

    assert run.returncode == 0, run.stdout
    cells = {name.removeprefix("gpu/default/"): cell for name, cell in project.cells().items()}
    assert {name for name, cell in cells.items() if cell["outcome"] == "passed"} == {"fp32/1", "fp32/2", "bf16/1"}
    assert (cells["bf16/1"]["node"], cells["bf16/1"]["gpus"]) == (new, [uuid_of(0)])
    assert (cells["fp32/2"]["node"], sorted(cells["fp32/2"]["gpus"])) == (old, [uuid_of(1), uuid_of(2)])
    assert cells["fp32/2"]["checks"][0]["evidence"]["cards"] == ",".join(cells["fp32/2"]["gpus"])
    assert cells["fp32/4"]["reason"] == "needs 4 GPUs, and the largest node has 2"
    note = f"Node {old}: Ray counts 2 of its 3 GPUs, and the rest were not tested."
    assert note in project.record()["notes"]


def test_a_broken_driver_or_a_lost_card_is_named_and_never_makes_a_cpu_node(nodes, project):
    project.suite("any", matrix("a"))
    lost_card = replace(H100, error=pynvml.NVML_ERROR_GPU_IS_LOST)
    with nodes.extra([H100], error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH) as broken:
        among_cpus = project.run("--ray", nodes.address, "--accelerator", "auto")
        with nodes.extra([H100, lost_card], num_gpus=1) as lost:
            among_gpus = project.run("--ray", nodes.address, "--accelerator", "auto")
        on_cpus = project.run("--ray", nodes.address, "--accelerator", "cpu")

    for run in (among_cpus, among_gpus):
        assert run.returncode == 3, run.stdout
        assert f"node {broken}: the NVIDIA driver has a driver/library version mismatch" in run.stdout
    assert f"node {lost}: GPU 1 has fallen off the bus" in among_gpus.stdout
    assert on_cpus.returncode == 0, on_cpus.stdout


def test_a_run_that_found_no_gpu_says_so_with_the_notes_of_its_nodes(nodes, project):
    project.suite("any", matrix("a"))
    with nodes.extra([replace(H100, error=pynvml.NVML_ERROR_NO_PERMISSION)]) as denied:
        run = project.run("--ray", nodes.address, "--accelerator", "auto")
    assert run.returncode == 0, run.stdout
    assert set(project.record()["notes"]) >= {
        f"Node {denied}: GPU 0 was not tested: this user has no permission to use it.",
        "Ray counted no GPU on any node when the run began, so the cells ran on CPUs.",
    }


def test_auto_does_not_take_the_cpus_of_a_cluster_whose_gpu_workers_may_be_scaled_to_zero(nodes, project):
    project.suite("any", matrix("a"))
    # KubeRay and the cluster launcher start each node with this variable.
    with nodes.extra(env={"RAY_NODE_TYPE_NAME": "headgroup"}):
        run = project.run("--ray", nodes.address, "--accelerator", "auto")
    assert (run.returncode, "scaled to zero" in run.stdout) == (2, True), run.stdout
    assert not project.results.exists()


def test_an_address_without_a_cluster_is_an_error(project):
    pytest.importorskip("ray", reason="Ray is not installed")
    project.suite("any", matrix("a"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = project.run("--ray", f"127.0.0.1:{closed.getsockname()[1]}")
    assert (run.returncode, "No Ray cluster answers at 127.0.0.1" in run.stdout) == (3, True), run.stdout
    run = project.run("--ray", "local")
    assert (run.returncode, "HOST:PORT" in run.stdout) == (2, True), run.stdout
    assert not project.results.exists()


def test_without_ray_the_error_names_the_extra(project):
    hidden = "import sys; sys.modules['ray'] = None; from trainmatrix.__main__ import main; main()"
    run = project.finish(project.spawn([sys.executable, "-c", hidden, "run", "--ray", "127.0.0.1:1"]))
    assert (run.returncode, "trainmatrix[ray]" in run.stdout) == (2, True), run.stdout
