"""One run folder from run folders, shards and JUnit files."""

from collections.abc import Sequence
from pathlib import Path

from trainmatrix.merge.combine import combine
from trainmatrix.merge.files import carry_files, require_separate
from trainmatrix.merge.inputs import read_inputs
from trainmatrix.record import Record
from trainmatrix.reports import write_reports


def merge(paths: Sequence[Path], out: Path, *, strict: bool = False) -> Record:
    """What cannot be read becomes one of the record's problems, and the rest is merged."""
    require_separate(paths, out)
    inputs = read_inputs(paths, out)
    carry_files(inputs.sources, out)
    record = combine(inputs, strict=strict)
    write_reports(record, out)
    return record
