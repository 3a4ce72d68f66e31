"""The messages between the harness and a node's process. Each is pickled, and sent as one frame.

The node begins with its `fingerprint`, as plain text, then its `Hardware` and `Machine`. It answers `AskRuntime` with
the name of a runtime, `AskFiles` with a bool, and all else with `NodeMessage`s. An empty frame, or a closed connection,
ends the process.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trainmatrix import __version__
from trainmatrix.base import resources
from trainmatrix.config.settings import Settings
from trainmatrix.execution.executor import Assignment, Message
from trainmatrix.planning.plan import Plan
from trainmatrix_kit.wire import protocol


def fingerprint() -> bytes:
    """Two installations with one fingerprint understand each other, and run the same checks."""
    digest = hashlib.sha256()
    for path in [*sorted(resources.KIT.rglob("*.py")), *sorted(Path(__file__).parents[2].rglob("*.py"))]:
        digest.update(path.read_bytes())
    return f"{__version__} (checks {digest.hexdigest()[:8]})".encode()


@dataclass(frozen=True)
class AskRuntime:
    """Which runtime do these settings get on the node?"""

    settings: Settings
    run: str


@dataclass(frozen=True)
class AskFiles:
    """Does the node see the harness's own files? Each path comes with the time of its last change, if it is a file."""

    landmarks: Mapping[Path, int | None]


@dataclass(frozen=True, kw_only=True)
class SuiteArchive:
    """A suite and its local packages. In the texts, `{root}` stands for where the archive is unpacked."""

    content: bytes
    requirements: tuple[str, ...]
    overrides: tuple[str, ...]
    # The text of the stack's requirements file, with all that it includes.
    freeze: str | None = None


@dataclass(frozen=True, kw_only=True)
class Open:
    """Be ready for this build's cells, and keep its worker warm until `Close`."""

    build: str
    run: str
    settings: Settings
    plan: Plan
    # None for a node that sees the suite where it is.
    archive: SuiteArchive | None


@dataclass(frozen=True)
class Order:
    """For this node's part of a cell."""

    build: str
    order: protocol.Go | protocol.Cancel


@dataclass(frozen=True)
class Close:
    build: str


@dataclass(frozen=True)
class NodeMessage:
    build: str
    message: Message


Request = AskRuntime | AskFiles | Open | Assignment | Order | Close
