"""What a rank observes of the machine that it is on."""

import resource
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

Identity = tuple[str, str]


def identity() -> Identity:
    """The host's name, and its kernel's id, which differs between two machines of one name."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname(), boot.read_text() if boot.exists() else ""


def names(seen: Sequence[Identity]) -> list[str]:
    """Two machines of one name are told apart by a number."""
    namesakes = {name: [one for one in dict.fromkeys(seen) if one[0] == name] for name, _ in seen}
    return [f"{one[0]} ({namesakes[one[0]].index(one) + 1})" if namesakes[one[0]][1:] else one[0] for one in seen]


def peak_memory() -> int:
    """The most main memory that this process has held, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
