"""What a long run and a long cell show while they go on."""

import io
import sys

import pytest
from rich.console import Console

from support.runs import Project, matrix
from trainmatrix.cli.progress import Progress
from trainmatrix.execution.dispatcher import Activity, Concluded, Queued
from trainmatrix.planning.plan import PlannedCell
from trainmatrix.results import events
from trainmatrix.results.record import CellResult, Outcome, Record
from trainmatrix_kit.wire.names import CellName

CELLS = [PlannedCell(cell=CellName("s", f"c{number}", "fp32", 1)) for number in range(10)]


class Display:
    def __init__(self, *, live, timed=False):
        self.now = 0.0
        self._console = Console(file=io.StringIO(), force_terminal=live, width=200, _environ={"TERM": "xterm"})
        self.show = Progress(self._console, False, lambda: self.now)
        record, planned = Record(runtime="venv", accelerator="cpu", cells=[]), [events.Planned(id=c.id) for c in CELLS]
        self.show(events.RunStarted(record=record, settings={}, cells=planned))
        self.show(Queued(CELLS, {}, timed))

    def run(self, cells, seconds):
        for cell in cells:
            self.show(events.CellStarted(cell=cell.id))
            self.now += seconds
            self.show(Concluded(CellResult(id=cell.id, outcome=Outcome.PASSED)))

    def text(self):
        if self.show.live:
            self._console.print(self.show.render())
        return self._console.file.getvalue()


@pytest.mark.parametrize(
    ("live", "says"), [(False, "3 of 10 cells done, about 7 min left"), (True, "3/10, about 7 min left")]
)
def test_a_long_run_shows_the_time_left_once_it_has_a_basis(live, says):
    display = Display(live=live)
    display.run(CELLS[:2], 60)
    assert "left" not in display.text()
    display.run(CELLS[2:3], 60)
    assert says in display.text()


@pytest.mark.parametrize("live", [False, True])
def test_a_short_run_shows_no_time_left(live):
    display = Display(live=live)
    display.run(CELLS[:9], 1)
    assert "left" not in display.text()


def test_a_log_gets_the_time_left_once_a_minute():
    display = Display(live=False)
    display.run(CELLS, 20)
    assert display.text().count(" left") == 3


def test_the_estimate_says_that_it_leaves_timed_launches_out():
    display = Display(live=False, timed=True)
    display.run(CELLS[:3], 600)
    assert "about 1 h 10 min left before the timed launches" in display.text()


@pytest.mark.parametrize("live", [False, True])
def test_a_silent_cell_shows_its_check_its_program_and_the_age_of_its_line(live):
    display, cell = Display(live=live), CELLS[0].id
    display.show(events.CellStarted(cell=cell))
    display.now = 5
    display.show(Activity(cell, "building cpu_adam", "test_offload", ""))
    display.now = 95
    display.show(Activity(cell, "", None, "cc1plus"))
    assert "95 s, in test_offload, running cc1plus; last output 90 s ago: building cpu_adam" in display.text()


@pytest.mark.skipif(sys.platform != "linux", reason="programs are found through /proc")
def test_a_cell_that_prints_nothing_reports_the_program_that_works_for_it(tmp_path):
    silent = "import subprocess\ndef test_compiles(): subprocess.run(['sh', '-c', 'sha256sum /dev/zero; true'])"
    sooner = "import trainmatrix.cli.progress as it, trainmatrix.__main__ as m; it._OUTPUT_SECONDS = 0; m.main()"
    with Project(tmp_path) as project:
        project.suite("s", matrix("plain"), silent)
        run = project.spawn([sys.executable, "-u", "-c", sooner, "run", *project.arguments("--timeout", "60")])
        assert any("in test_compiles, running sha256sum" in line for line in run.stdout)
