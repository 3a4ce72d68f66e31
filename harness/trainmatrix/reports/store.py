"""The files of a run folder: its record, its logs, and writing that never leaves half a file."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError

from trainmatrix.errors import MachineryError, UsageError
from trainmatrix.record import Record
from trainmatrix.reports.text import printable

RECORD = "results.json"
MAX_BYTES = 1 << 30


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise MachineryError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink(missing_ok=True)


def write_record(record: Record, folder: Path) -> Record:
    """Write results.json and return the record as it was written."""
    try:
        text = record.model_dump_json(indent=1)
    except PydanticSerializationError:
        # Bytes that were not UTF-8 reach us as lone surrogates, which no UTF-8 file can hold.
        record = Record.model_validate(_without_surrogates(record.model_dump()))
        text = record.model_dump_json(indent=1)
    write_atomically(folder / RECORD, text.encode() + b"\n")
    return record


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_surrogates(item) for item in value]
    return value


def read_file(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is bounded too.
            data = b"" if (size := os.fstat(file.fileno()).st_size) > limit else file.read(size or limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error
    if max(size, len(data)) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit >> 20} MiB")
    return data


def record_path(path: Path) -> Path:
    """The results.json that a run folder, or the file itself, stands for."""
    if not path.is_dir():
        return path
    if (path / RECORD).exists():
        return path / RECORD
    if (path / "latest" / RECORD).exists():
        raise UsageError(f"{path} is a folder of runs: name one of them, such as {path / 'latest'}")
    raise UsageError(f"{path} has no {RECORD}; if its run was killed, finish it with `trainmatrix run --resume`")


def read_record(path: Path) -> Record:
    path = record_path(path)
    return parse_record(read_file(path, MAX_BYTES), str(path))


def parse_record(data: bytes, name: str) -> Record:
    if not data.strip():
        raise UsageError(f"{name} is empty")
    try:
        # Unlike pydantic's own parser, this one takes a BOM and UTF-16.
        document = _without_surrogates(json.loads(data, parse_constant=_refuse_constant))
    except (ValueError, RecursionError) as error:
        hint = "; `trainmatrix merge` makes a run folder from JUnit files" if b"<testsuite" in data[:4096] else ""
        raise UsageError(f"{name} is not JSON: {error}{hint}") from error
    if not isinstance(document, dict):
        raise UsageError(f"{name} is not a trainmatrix record: it is not a JSON object")
    if isinstance(found := document.get("format"), int) and found != 1:
        raise UsageError(f"{name} has format {found}, and this trainmatrix reads format 1")
    try:
        record = Record.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise UsageError(f"{name} is not a trainmatrix record: {where}: {first['msg']}") from error
    seen: set[str] = set()
    for cell in record.cells:
        if cell.id in seen:
            raise UsageError(f"{name} lists the cell {cell.id} twice")
        seen.add(cell.id)
    return record


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON number")


def inside(folder: Path, relative: str) -> Path | None:
    """The regular file that a record names, unless it is absent or leads out of the run's folder."""
    try:
        path = (folder / relative).resolve()
        return path if path.is_relative_to(folder.resolve()) and path.is_file() else None
    except (OSError, ValueError, RuntimeError):
        return None


def read_log(folder: Path, relative: str, limit: int) -> str | None:
    """About `limit` bytes of a log: its start, and more of its end, where the cause usually is."""
    if (path := inside(folder, relative)) is None:
        return None
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= limit:
                data = file.read(limit)
            else:
                head = file.read(limit // 4)
                file.seek(size - (limit - len(head)))
                data = head + f"\n[... {size - limit:,} bytes left out ...]\n".encode() + file.read(limit - len(head))
    except OSError:
        return None
    return printable(data.decode(errors="replace"))
