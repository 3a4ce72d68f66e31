"""Sees one cell through: starts its ranks, starts new ones after a check goes wrong, and sends back their files."""

import base64
import shutil
import tempfile
import time
from pathlib import Path

from trainmatrix_kit.channel import Channel
from trainmatrix_kit.protocol import File, Run
from trainmatrix_kit.worker import processes
from trainmatrix_kit.worker.logs import CappedLog
from trainmatrix_kit.worker.state import CellState
from trainmatrix_kit.worker.team import Team

_LARGEST_JUNIT = 64 * 1024 * 1024


def supervise(run: Run, server: Channel, home: Path, *, cold: bool) -> int:
    processes.adopt_orphans()
    size = int(run["cell"].rpartition("/")[2]) if run["launch"] == "ranks" else 1
    cell = CellState(
        run=run,
        server=server,
        cold=cold,
        deadline=time.monotonic() + run["timeout"],
        logs=[CappedLog() for _ in range(size)],
    )
    try:
        teams, more = 0, True
        while more:
            teams += 1
            more = _run_team(cell, home, suffix=f".{teams}" if teams > 1 else "")
        for number, log in enumerate(cell.logs):
            while log.read():
                pass
            _send_file(cell, f"rank-{number}.log", log.content())
        server.send(cell.done())
    except ConnectionError:
        return 1
    return 0


def _run_team(cell: CellState, home: Path, suffix: str) -> bool:
    scratch = Path(tempfile.mkdtemp(prefix="", dir=home))
    try:
        more = Team(cell, scratch).run()
        for number in range(len(cell.logs)):
            junit = scratch / f"rank-{number}.xml"
            if junit.is_file() and junit.stat().st_size > _LARGEST_JUNIT:
                cell.crash(f"rank {number} wrote a JUnit file of more than {_LARGEST_JUNIT >> 20} MiB")
            elif junit.is_file():
                _send_file(cell, f"rank-{number}{suffix}.xml", junit.read_bytes())
        return more
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _send_file(cell: CellState, name: str, content: bytes) -> None:
    cell.server.send(File(kind="file", ticket=cell.run["ticket"], name=name, base64=base64.b64encode(content).decode()))
