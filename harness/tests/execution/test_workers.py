"""Workers that die, hang or are flooded."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from support.runs import ISOLATED_RUNTIMES, Project, matrix
from trainmatrix.config.settings import Settings
from trainmatrix.execution.sites import workers
from trainmatrix.planning.plan import plan_here
from trainmatrix.workflows.run import execute

# `victim` is imported by the worker, whose process id it therefore knows.
VICTIM = "import os; WORKER = os.getpid()"
KILLER = """
    import os, time
    from victim import WORKER

    def test_it(cell):
        if cell.strategy == "killer":
            os.kill(WORKER, int(os.environ.get("SIGNAL", 9)))
            time.sleep(600)
        time.sleep(2 if cell.strategy == "bystander" else 0)
"""
WAITS = """
    import time
    def test_begins(): pass
    def test_waits(cell): time.sleep(600 if cell.devices == 2 else 0)
"""


def run_here(project, **settings):
    settings = Settings(
        suites=(project.folder / "suites",), results=project.results, runtime="current", accelerator="cpu", **settings
    )
    return {cell.id: cell for cell in execute(settings, plan_here(settings)).cells}


@pytest.mark.parametrize("runtime", ISOLATED_RUNTIMES)
def test_only_the_cell_that_kills_its_worker_crashes(tmp_path, runtime):
    with Project(tmp_path, runtime) as project:
        project.suite("s", 'preload = "victim"\n' + matrix("killer", "bystander", "later"), KILLER, victim=VICTIM)
        assert project.run("--jobs", "3").returncode == 1
        cells = project.cells()
        assert [cell["outcome"] for cell in cells.values()] == ["crashed", "passed", "passed"]
        assert "its worker died (it was killed by SIGKILL" in cells["s/killer/fp32/1"]["reason"]
        assert "ran again in a worker of its own" in cells["s/bystander/fp32/1"]["notes"][0]
        assert project.leftovers() == []


@pytest.mark.parametrize("runtime", ISOLATED_RUNTIMES)
def test_a_worker_or_container_that_is_killed_is_replaced(tmp_path, runtime):
    with Project(tmp_path, runtime) as project:
        project.suite("s", matrix("x", devices=[1, 2]), WAITS)
        project.env["TMPDIR"] = str(temporary := tmp_path / "t")
        temporary.mkdir()
        run = project.start("--jobs", "1")
        project.wait_for_checks(run, "s/x/fp32/2")
        # Under Podman and Apptainer, what trainmatrix started is their command.
        (victim,) = project.containers() or psutil.Process(run.pid).children()
        victim.kill()
        assert project.finish(run).returncode == 1
        assert project.outcomes() == {"s/x/fp32/1": "passed", "s/x/fp32/2": "crashed"}
        assert project.cells()["s/x/fp32/2"]["checks"][0]["name"] == "test_begins"
        assert project.leftovers() == []
        assert list(temporary.iterdir()) == []


def test_an_import_that_hangs_in_the_worker_times_out_every_cell_with_its_stack(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "LEAST_IMPORT_SECONDS", 2.0)
    project = Project(tmp_path)
    slow = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
    project.suite("s", 'preload = "slow"\ntimeout = 1\n' + matrix("x", "y", devices=2), slow=slow)
    cells = run_here(project).values()
    assert [cell.outcome for cell in cells] == ["timed-out"] * 2
    assert all("slow.py" in cell.stacks[rank] for cell in cells for rank in "01")


def test_a_worker_that_freezes_is_ended_by_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "OVERDUE_SECONDS", 1.0)
    project = Project(tmp_path)
    project.suite("s", 'preload = "victim"\ntimeout = 4\n' + matrix("killer"), KILLER, victim=VICTIM)
    (cell,) = run_here(project, env={"SIGNAL": str(signal.SIGSTOP.value), "RUN_UNDER_TEST": project.mark}).values()
    assert cell.outcome == "timed-out"
    assert "stopped answering" in cell.reason
    assert project.leftovers() == []


@pytest.mark.parametrize("runtime", ISOLATED_RUNTIMES)
def test_a_gigabyte_of_output_is_capped_and_costs_no_memory(tmp_path, runtime):
    flood = """
        import os
        def test_floods():
            os.write(1, b"the head")
            for _ in range(1024):
                os.write(1, b"x" * 2**20)
            os.write(1, b"the tail")
    """
    with Project(tmp_path, runtime) as project, open(os.devnull, "w") as nowhere:
        project.suite("s", matrix("x"), flood)
        assert (
            project.command("build", "--suites", "suites", "--runtime", runtime, "--accelerator", "cpu").returncode == 0
        )
        run, peak = project.start(stdout=nowhere), 0
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, *(one.memory_info().rss for one in [psutil.Process(run.pid), *project.processes()]))
            time.sleep(0.3)
        log = (project.results / "latest" / project.cells()["s/x/fp32/1"]["logs"]["0"]).read_bytes()
        assert run.returncode == 0
        assert b"the head" in log and b"the tail" in log and b"bytes left out" in log
        assert len(log) < 2 * 2**20
        assert 0 < peak < 250 * 2**20
