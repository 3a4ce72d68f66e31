"""A run's folder under results/: its name, its record and its logs."""

import contextlib
import errno
import json
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticSerializationError

from trainmatrix.base.errors import MachineryError, UsageError
from trainmatrix.base.files import inside, read_file, write_atomically
from trainmatrix.base.text import printable
from trainmatrix.results.record import Check, Record

LATEST = "latest"

RECORD = "results.json"
MAX_BYTES = 1 << 30

# The fields of the record's models that can hold a million items.
_LONG_LISTS = ("cells", "checks", "earlier")

_Model = TypeVar("_Model", bound=BaseModel)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space; --resume finishes a run that had begun." if full else "Choose another --results."
        raise MachineryError(f"Cannot write {path}: {error.strerror}. {remedy}") from error


def new_run_name() -> str:
    """Sorts by time, and differs between runs that start in the same second."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"


def is_run_name(name: str) -> bool:
    return re.fullmatch(r"\d{8}-\d{6}-[0-9a-f]{6}", name) is not None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def create(self) -> None:
        with writing(self.path.parent):
            self.path.mkdir(parents=True)

    def make_latest(self) -> None:
        """A relative link, which survives a move of the results folder, and is replaced in one step."""
        latest, staged = self.path.with_name(LATEST), self.path / f".{LATEST}"
        if latest.is_dir() and not latest.is_symlink():
            # What a download of CI artifacts leaves in place of the link.
            raise MachineryError(f"{latest} is a folder, where a link to the latest run belongs. Rename it.")
        with writing(latest):
            staged.unlink(missing_ok=True)
            os.symlink(self.path.name, staged)
            os.replace(staged, latest)

    def write_cell_file(self, cell: str, attempt: int, name: str, content: bytes) -> str:
        """Returns the file's path within the run's folder."""
        relative = Path("cells", cell, f"attempt-{attempt}" if attempt > 1 else "", name)
        with writing(self.path / relative):
            (self.path / relative).parent.mkdir(parents=True, exist_ok=True)
            (self.path / relative).write_bytes(content)
        return relative.as_posix()


def compact(model: _Model) -> _Model:
    """Up to half of a model's memory is pydantic's set of the fields that were given. Compact models share one."""
    object.__setattr__(model, "__pydantic_fields_set__", _all_fields(type(model)))
    return model


@cache
def _all_fields(kind: type[BaseModel]) -> set[str]:
    return set(kind.model_fields)


def write_record(record: Record, folder: Path) -> Record:
    """Write results.json and return the record as it was written."""
    try:
        write_atomically(folder / RECORD, map(str.encode, _json(record, "", "\n")))
    except PydanticSerializationError:
        # Bytes that were not UTF-8 reach us as lone surrogates, which no UTF-8 file can hold.
        record = Record.model_validate(_without_surrogates(record.model_dump()))
        write_atomically(folder / RECORD, map(str.encode, _json(record, "", "\n")))
    return record


def _json(model: BaseModel, indent: str, end: str) -> Iterator[str]:
    """A model's JSON in pieces no larger than one check, so that the whole text is never in memory."""
    lists = {name: items for name in _LONG_LISTS if (items := vars(model).get(name))}
    text = indent + model.model_dump_json(indent=1, exclude=set(lists) or None).replace("\n", f"\n{indent}")
    if not lists:
        yield text + end
        return
    yield text.removesuffix(f"\n{indent}}}")
    for name, items in lists.items():
        yield f',\n{indent} "{name}": [\n'
        for place, item in enumerate(items, 1):
            yield from _json(item, indent + "  ", ",\n" if place < len(items) else "\n")
        yield f"{indent} ]"
    yield f"\n{indent}}}{end}"


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_surrogates(item) for item in value]
    return value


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
        document = json.loads(data, parse_constant=_refuse_constant)
        _compact_checks(document)
        document = _without_surrogates(document)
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


def _compact_checks(document: Any) -> None:
    """Validates checks in place, so that none is held twice. A bad one is left for the record's validation to name."""
    for name in _LONG_LISTS:
        items = document.get(name) if isinstance(document, dict) else None
        for place, item in enumerate(items if isinstance(items, list) else []):
            if name != "checks":
                _compact_checks(item)
                continue
            with contextlib.suppress(ValidationError):
                document[name][place] = compact(Check.model_validate(_without_surrogates(item)))


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON number")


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
