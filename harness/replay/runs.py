"""Groups claims into runs of the public command, and starts a few of those at a time."""

import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from replay.judging import Claim, Verdict, judge
from trainmatrix.base.processes import Interruption
from trainmatrix.results.record import Record

TRAINMATRIX = (sys.executable, "-m", "trainmatrix")
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Run:
    """Claims that have the same cell, pins and variables."""

    claims: Sequence[Claim]
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / "output.log"

    def arguments(self) -> list[str]:
        first = self.claims[0]
        checks = " or ".join(dict.fromkeys(str(claim.bug.check) for claim in self.claims))
        return [
            *("run", str(first.bug.cell), "-k", checks, "--runtime", "venv", "--accelerator", "cpu"),
            # An old release may have many faults, and the search shrinks each.
            *("--timeout", "1200"),
            *(word for pin in first.pins for word in ("--with", pin)),
            *(word for name, value in first.bug.env.items() for word in ("--env", f"{name}={value}")),
        ]

    def start(self) -> subprocess.Popen[bytes]:
        self.folder.mkdir(parents=True)
        command = [*TRAINMATRIX, *self.arguments(), "--results", str(self.folder)]
        with self.log.open("wb") as log:
            # In a session of its own, so that a terminal's Ctrl-C reaches it once, through `finished`.
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)

    def verdicts(self) -> list[tuple[Claim, Verdict]]:
        try:
            record = Record.model_validate_json((self.folder / "latest" / "results.json").read_bytes())
        except (OSError, ValueError):
            last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            return [(claim, Verdict(False, f"the run left no results: {last_line}")) for claim in self.claims]
        return [(claim, judge(claim, record)) for claim in self.claims]


def group(claims: Iterable[Claim], folder: Path) -> list[Run]:
    alike: dict[object, list[Claim]] = {}
    for claim in claims:
        alike.setdefault((claim.bug.cell, claim.pins, frozenset(claim.bug.env.items())), []).append(claim)
    return [Run(shared, folder / _folder_name(shared[0])) for shared in alike.values()]


def _folder_name(claim: Claim) -> str:
    return re.sub(r"[^\w.]+", "-", f"{claim.bug.name} {claim.release or 'locked'}")


def finished(runs: Iterable[Run], jobs: int, interruption: Interruption) -> Iterator[Run]:
    """Yields each run as it ends. After an interruption, it stops those that are running and waits for them."""
    waiting = deque(runs)
    running: dict[subprocess.Popen[bytes], Run] = {}
    try:
        while (waiting or running) and not interruption.requested:
            while waiting and len(running) < jobs:
                run = waiting.popleft()
                running[run.start()] = run
            time.sleep(_POLL_SECONDS)
            yield from [running.pop(process) for process in list(running) if process.poll() is not None]
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
