"""The logs and evidence that travel with merged cells, and keeping a merge from overwriting what it reads."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainmatrix.errors import MachineryError, UsageError
from trainmatrix.execution import journal
from trainmatrix.merge.inputs import Source
from trainmatrix.reports.store import RECORD, inside

_CELLS = "cells"


def require_separate(paths: Sequence[Path], out: Path) -> None:
    written = {os.path.realpath(path) for path in (out, out / RECORD, out / "junit.xml")}
    for path in paths:
        if os.path.realpath(path) in written:
            raise UsageError(f"--out {out} would overwrite {path}, which is being merged. Choose another folder.")
    if os.path.exists(out / journal.FILE):
        raise UsageError(f"--out {out} is the folder of a run, whose results would be lost. Choose another folder.")
    if os.path.exists(out) and not os.path.isdir(out):
        raise UsageError(f"--out {out} is a file. Name a folder.")


def carry_files(sources: Sequence[Source], out: Path) -> None:
    """Copy each run's files into `out`, and make its record name them there."""
    taken: set[Path] = set()
    for number, source in enumerate(sources, 1):
        if source.folder is None:
            continue
        folder = source.folder.resolve()
        attempts = [attempt for cell in source.record.cells for attempt in (cell, *cell.earlier)]
        logs = {name: inside(folder, name) for attempt in attempts for name in attempt.logs.values()}
        copies = {}
        for file in dict.fromkeys([*filter(None, logs.values()), *_cell_files(folder)]):
            copy = file.relative_to(folder)
            while copy in taken or copy.parts[0] != _CELLS:
                copy = Path(_CELLS, f"input-{number}", copy)
            taken.add(copy)
            _copy(file, out / copy)
            copies[file] = copy.as_posix()
        for attempt in attempts:
            attempt.logs = {rank: copies[log] for rank, name in attempt.logs.items() if (log := logs[name])}


def _cell_files(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder / _CELLS):
        yield from filter(None, (inside(folder, os.path.join(parent, name)) for name in sorted(names)))


def _copy(file: Path, copy: Path) -> None:
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    except OSError as error:
        raise MachineryError(f"cannot copy {file} to {copy}: {error.strerror or error}") from error
