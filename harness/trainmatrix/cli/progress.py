"""The console that commands print to, and the live display of a run's progress."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trainmatrix.base.text import first_line, plural, printable
from trainmatrix.execution.dispatcher import Concluded, Printed, Update
from trainmatrix.execution.executor import Building, Notice
from trainmatrix.reports.terminal import STYLES, say
from trainmatrix.results import events
from trainmatrix.results.record import Attempt, Outcome

_MOST_ROWS = 10
_BUILD_LINE_SECONDS = 10.0
# Without a live display, a cell that runs this long has its latest line printed, and then again as often.
_OUTPUT_SECONDS = 30.0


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


class Progress:
    def __init__(self, console: Console, auto_runtime: bool) -> None:
        self.live = console.is_terminal and not console.is_dumb_terminal
        self._console, self._auto_runtime = console, auto_runtime
        self._total = 0
        self._counts: Counter[Outcome] = Counter()
        self._running: dict[str, float] = {}
        # For each running cell: when its output was last shown, and its latest line.
        self._output: dict[str, tuple[float, str]] = {}
        self._builds: dict[str, tuple[float, str]] = {}
        self._last_build_line = 0.0

    def __call__(self, update: Update) -> None:
        # If the terminal has been closed, the run must still go on and write its reports.
        with contextlib.suppress(OSError):
            self._follow(update)

    def _follow(self, update: Update) -> None:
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
            case Building():
                self._building(update)
            case Notice():
                say(self._console, update.text, "dim" if update.routine else "yellow")
            case events.SuiteFailed(skipped=True):
                say(self._console, f"{update.suite} is skipped: {update.reason}", "yellow")
            case events.SuiteFailed():
                say(self._console, f"{update.suite}: its build failed, so its cells will not run", "magenta")
            case events.CellStarted():
                self._running[update.cell] = time.monotonic()
            case Printed() if update.cell in self._running:
                self._printed(update)
            case events.AttemptEnded(final=False):
                self._ended(update.cell, update.attempt, ", to be retried")
            case Concluded(result):
                self._counts[result.outcome] += 1
                self._ended(result.id, result)

    def _printed(self, update: Printed) -> None:
        now, began = time.monotonic(), self._running[update.cell]
        shown = self._output.get(update.cell, (began, ""))[0]
        if not self.live and now - shown >= _OUTPUT_SECONDS:
            shown = now
            say(self._console, f"{update.cell}, after {now - began:.0f} s: {update.line[:200]}", "dim")
        self._output[update.cell] = shown, update.line

    def _building(self, update: Building) -> None:
        now = time.monotonic()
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
        self._output.pop(cell, None)
        if self.live and attempt.outcome == Outcome.PASSED:
            return
        count = f"[{self._counts.total():>{len(str(self._total))}}/{self._total}]"
        reason = first_line(attempt.reason)
        line = f"{count} {attempt.outcome:<11} {cell} ({attempt.seconds:.1f} s){remark}"
        say(self._console, f"{line}: {reason}" if reason else line, STYLES[attempt.outcome])

    def render(self) -> RenderableType:
        """Called from the display's thread, so it reads copies."""
        now, counts, running = time.monotonic(), self._counts.copy(), self._running.copy()
        rows = [f"{name}: building, {now - began:.0f} s  {line}" for name, (began, line) in self._builds.copy().items()]
        for cell, began in list(running.items())[:_MOST_ROWS]:
            rows.append(f"  {cell}  {now - began:.0f} s  {self._output.get(cell, (0, ''))[1]}".rstrip())
        rows += [f"  and {len(running) - _MOST_ROWS} more"] if len(running) > _MOST_ROWS else []
        tally = Text(", ").join(Text(f"{count} {outcome}", STYLES[outcome]) for outcome, count in counts.items())
        bar = Table.grid(padding=(0, 1))
        bar.add_row(ProgressBar(self._total, counts.total(), width=30), f"{counts.total()}/{self._total}", tally)
        lines = [Text(printable(row), "dim", no_wrap=True, overflow="ellipsis") for row in rows]
        return Group(*lines, *([bar] if self._total else []))
