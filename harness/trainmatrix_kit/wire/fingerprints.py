"""A compact account of a script's steps, by which two runs are compared. A cell packs it, and the host unpacks it."""

import base64
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

#: A model with more tensors has its neighbours share an entry.
MOST_ENTRIES = 512
SKETCH = 16
_ENTRY = struct.Struct(f"<{SKETCH + 2}f")
ENTRY_BYTES = _ENTRY.size


class Entry(NamedTuple):
    """One gradient in one step."""

    size: float
    #: How far another run's sketch may lie from this one. It is infinite where the gradient is all noise.
    tolerance: float
    sketch: Sequence[float]


def pack(entries: Iterable[Entry]) -> str:
    return base64.b64encode(b"".join(_ENTRY.pack(one.size, one.tolerance, *one.sketch) for one in entries)).decode()


def unpack(step: str) -> Iterator[Entry]:
    return (Entry(size, tolerance, sketch) for size, tolerance, *sketch in _ENTRY.iter_unpack(base64.b64decode(step)))
