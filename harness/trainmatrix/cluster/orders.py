"""What the harness and a node's process say to each other, pickled, one to a frame.

The node begins with its `fingerprint`, as plain text, then its `Hardware` and `Machine`. It answers `Probe` with
the name of a runtime, and all else with `Report`s. An empty frame, or the end of the connection, ends it.
"""

import hashlib
from dataclasses import dataclass

from trainmatrix import __version__, resources
from trainmatrix.execution.executor import Job, Message
from trainmatrix.plan import Plan
from trainmatrix.settings import Settings


def fingerprint() -> bytes:
    """Two installations with one fingerprint understand each other, and run the same checks."""
    digest = hashlib.sha256()
    for path in sorted(resources.KIT.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{__version__} (checks {digest.hexdigest()[:8]})".encode()


@dataclass(frozen=True)
class Probe:
    """Which runtime do these settings get on the node?"""

    settings: Settings
    run: str


@dataclass(frozen=True, kw_only=True)
class Parcel:
    """A suite and its local packages. In the two lists, `{root}` stands for where the archive is unpacked."""

    archive: bytes
    requirements: tuple[str, ...]
    overrides: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Open:
    """Be ready for this suite's jobs, and keep its worker warm until `Close`."""

    suite: str
    run: str
    settings: Settings
    plan: Plan
    parcel: Parcel


@dataclass(frozen=True)
class Close:
    suite: str


@dataclass(frozen=True)
class Report:
    suite: str
    message: Message


Order = Probe | Open | Job | Close
