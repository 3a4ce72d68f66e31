"""Runs one cell: starts its ranks, starts new ones after a check fails, and sends their files to the host."""

import base64
import os
import shutil
import tempfile
import time
from pathlib import Path

from trainmatrix_kit.phrases import listed
from trainmatrix_kit.wire.masking import Masker
from trainmatrix_kit.wire.names import CellName
from trainmatrix_kit.wire.protocol import File, Run, Skip
from trainmatrix_kit.worker import processes
from trainmatrix_kit.worker.channel import Channel
from trainmatrix_kit.worker.group import RankGroup
from trainmatrix_kit.worker.imported import WatchedPackages, absent
from trainmatrix_kit.worker.logs import CappedLog
from trainmatrix_kit.worker.state import CellState
from trainmatrix_kit.worker.variables import foreign_launcher

_LARGEST_JUNIT = 64 * 1024 * 1024


def supervise(run: Run, server: Channel, home: Path, watched: WatchedPackages, *, cold: bool) -> int:
    processes.adopt_orphans()
    size = CellName.from_json(run["cell"]).devices if run["launch"] == "ranks" else 1
    masker = Masker({}, os.environ, also_given=[run["env"]])
    cell = CellState(
        run=run,
        server=server,
        cold=cold,
        deadline=time.monotonic() + run["timeout"],
        logs=[CappedLog(masker) for _ in range(size)],
        watched=watched,
    )
    try:
        groups, more = 0, _has_frameworks(cell)
        if more and run["command"] and (foreign := foreign_launcher(run["command"][0])):
            cell.crash(foreign)
            more = False
        while more:
            groups += 1
            more = _run_group(cell, home, suffix=f".{groups}" if groups > 1 else "")
        if cell.status != "deselected" and (shadow := watched.shadow(cell.origins)):
            cell.crash(shadow)
        for number, log in enumerate(cell.logs):
            while log.read():
                pass
            _send_file(cell, f"rank-{number}.log", log.content())
        server.send(cell.done())
    except ConnectionError:
        return 1
    return 0


def _has_frameworks(cell: CellState) -> bool:
    """Skips the checks whose frameworks are not installed, and returns False if that is the whole cell."""
    for needed in cell.run["frameworks"]:
        if missing := absent(needed["modules"]):
            lack = f"{listed(missing)} {'are' if len(missing) > 1 else 'is'} not installed"
            reason = f"{lack}: {needed['reason']}" if needed["reason"] else lack
            if not needed["checks"]:
                cell.status, cell.reason = "deselected", reason
                return False
            cell.run["skips"].append(Skip(checks=needed["checks"], reason=reason, incomplete=True))
    return True


def _run_group(cell: CellState, home: Path, suffix: str) -> bool:
    scratch = Path(tempfile.mkdtemp(prefix="", dir=home))
    try:
        more = RankGroup(cell, scratch).run()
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
