"""The console that commands print to, and the live display of a run's progress."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trainmatrix.base.text import first_line, plural, printable
from trainmatrix.execution.dispatcher import Activity, Concluded, Queued, Update
from trainmatrix.execution.executor import Building, Notice
from trainmatrix.execution.forecast import Forecast
from trainmatrix.reports.terminal import STYLES, say
from trainmatrix.results import events
from trainmatrix.results.record import Attempt, Outcome

_MOST_ROWS = 10
_BUILD_LINE_SECONDS = 10.0
# Without a live display, a cell that runs this long says what it is doing, and then again as often.
_OUTPUT_SECONDS = 30.0
# A run that takes this long shows the time that is left. Without a live display, it prints that as often.
_LONG_RUN_SECONDS = 60.0
# A cell's latest line is shown with its age once it is this old.
_OLD_LINE_SECONDS = 20.0


class Terminal(Console):
    """A console whose closed pipe, as after `| head`, neither ends the run nor changes its exit code."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


@contextlib.contextmanager
def show_progress(console: Console, *, auto_runtime: bool = False) -> Iterator["Progress"]:
    """A watcher for `execute`."""
    progress = Progress(console, auto_runtime)
    if not progress.live:
        yield progress
        return
    with Live(console=console, get_renderable=progress.render, refresh_per_second=4, transient=True):
        yield progress


def runtime_line(name: str, accelerator: str, auto: bool) -> str:
    if name == "path":
        return "runtime: path (your own interpreter, as it is)"
    why = "a Docker engine answers" if name == "docker" else "no Docker engine answers"
    why = "containers cannot use mps" if accelerator == "mps" else why
    return f"runtime: {name} (chosen because {why})" if auto and name in ("docker", "venv") else f"runtime: {name}"


def _time_left(seconds: float) -> str:
    if seconds < 60:
        return "under a minute left"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"about {hours} h {minutes} min left" if hours else f"about {minutes} min left"


@dataclass
class _Running:
    began: float
    # When a plain line last told of it, and when it last printed.
    shown: float
    printed: float = 0.0
    line: str = ""
    check: str = ""
    program: str = ""

    def describe(self, now: float) -> str:
        doing = [self.check and f"in {self.check}", self.program and f"running {self.program}"]
        text = ", ".join(filter(None, [f"{now - self.began:.0f} s", *doing]))
        age = f"; last output {now - self.printed:.0f} s ago" if now - self.printed >= _OLD_LINE_SECONDS else ""
        return f"{text}{age}: {self.line[:200]}" if self.line else text


class Progress:
    def __init__(self, console: Console, auto_runtime: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self.live = console.is_terminal and not console.is_dumb_terminal
        self._console, self._auto_runtime = console, auto_runtime
        self._total = 0
        self._counts: Counter[Outcome] = Counter()
        self._running: dict[str, _Running] = {}
        self._clock = clock
        self._forecast, self._timed = Forecast((), {}), False
        self._began = self._left_shown = clock()
        self._left = ""
        self._builds: dict[str, tuple[float, str]] = {}
        self._last_build_line = 0.0

    def __call__(self, update: Update) -> None:
        # If the terminal has been closed, the run must still go on and write its reports.
        with contextlib.suppress(OSError):
            self._follow(update)
            if isinstance(update, Activity | Concluded | events.SuiteFailed):
                self._estimate()

    def _follow(self, update: Update) -> None:
        now = self._clock()
        match update:
            case events.RunStarted():
                self._total = sum(cell.outcome is None for cell in update.cells)
                say(self._console, runtime_line(update.record.runtime, update.record.accelerator, self._auto_runtime))
                others = len(update.cells) - self._total
                if update.cells:
                    left_out = f" ({others} skipped or unsupported)" if others else ""
                    say(self._console, f"cells to run: {self._total}{left_out}")
            case events.RoundPlanned() if update.cells:
                self._total += len(update.cells)
                say(self._console, f"round {update.scan.rounds + 1}: {plural(len(update.cells), 'group')}")
            case Queued():
                self._forecast = Forecast((planned.cell for planned in update.cells), update.durations)
                self._timed = update.timed
            case Building():
                self._building(update)
            case Notice():
                say(self._console, update.text, "dim" if update.routine else "yellow")
            case events.SuiteFailed(skipped=True):
                self._forecast.drop(update.suite)
                say(self._console, f"{update.suite} is skipped: {update.reason}", "yellow")
            case events.SuiteFailed():
                self._forecast.drop(update.suite)
                say(self._console, f"{update.suite}: its build failed, so its cells will not run", "magenta")
            case events.CellStarted():
                self._running[update.cell] = _Running(began=now, shown=now)
                self._forecast.start(update.cell, now)
            case Activity() if update.cell in self._running:
                self._active(update)
            case events.AttemptEnded(final=False):
                self._forecast.end(update.cell, now, final=False)
                self._ended(update.cell, update.attempt, ", to be retried")
            case Concluded(result):
                self._forecast.end(result.id, now)
                self._counts[result.outcome] += 1
                self._ended(result.id, result)

    def _active(self, update: Activity) -> None:
        now, cell = self._clock(), self._running[update.cell]
        cell.program = update.program
        if update.check is not None:
            cell.check = update.check
        if update.line:
            cell.line, cell.printed = update.line, now
        if not self.live and now - cell.shown >= _OUTPUT_SECONDS:
            cell.shown = now
            say(self._console, f"{update.cell}, after {cell.describe(now)}", "dim")

    def _estimate(self) -> None:
        now = self._clock()
        left = self._forecast.seconds_left(now)
        if left is None or now - self._began + left < _LONG_RUN_SECONDS:
            self._left = ""
            return
        self._left = _time_left(left) + (" before the timed launches" if self._timed else "")
        if not self.live and now - self._left_shown >= _LONG_RUN_SECONDS:
            self._left_shown = now
            say(self._console, f"{self._counts.total()} of {plural(self._total, 'cell')} done, {self._left}")

    def _building(self, update: Building) -> None:
        now = self._clock()
        if update.line is None:
            if build := self._builds.pop(update.build, None):
                say(self._console, f"{update.build}: build ended after {now - build[0]:.0f} s")
            return
        first = update.build not in self._builds
        self._builds[update.build] = (now if first else self._builds[update.build][0], update.line.strip())
        if not self.live and update.line.strip() and (first or now - self._last_build_line > _BUILD_LINE_SECONDS):
            self._last_build_line = now
            say(self._console, f"{update.build}: building: {update.line.strip()[:200]}")

    def _ended(self, cell: str, attempt: Attempt, remark: str = "") -> None:
        self._running.pop(cell, None)
        if self.live and attempt.outcome == Outcome.PASSED:
            return
        count = f"[{self._counts.total():>{len(str(self._total))}}/{self._total}]"
        reason = first_line(attempt.reason)
        line = f"{count} {attempt.outcome:<11} {cell} ({attempt.seconds:.1f} s){remark}"
        say(self._console, f"{line}: {reason}" if reason else line, STYLES[attempt.outcome])

    def render(self) -> RenderableType:
        """Called from the display's thread, so it reads copies."""
        now, counts, running = self._clock(), self._counts.copy(), self._running.copy()
        rows = [f"{name}: building, {now - began:.0f} s  {line}" for name, (began, line) in self._builds.copy().items()]
        rows += [f"  {name}  {cell.describe(now)}" for name, cell in list(running.items())[:_MOST_ROWS]]
        rows += [f"  and {len(running) - _MOST_ROWS} more"] if len(running) > _MOST_ROWS else []
        tally = Text(", ").join(Text(f"{count} {outcome}", STYLES[outcome]) for outcome, count in counts.items())
        done = [f"{counts.total()}/{self._total}", self._left]
        bar = Table.grid(padding=(0, 1))
        bar.add_row(ProgressBar(self._total, counts.total(), width=30), ", ".join(filter(None, done)), tally)
        lines = [Text(printable(row), "dim", no_wrap=True, overflow="ellipsis") for row in rows]
        return Group(*lines, *([bar] if self._total else []))
