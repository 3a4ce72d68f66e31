"""How the globs of a rule select checks, on the host and on a rank alike."""

from collections.abc import Sequence
from fnmatch import fnmatchcase


def check_matches(name: str, globs: Sequence[str]) -> bool:
    """A check matches by its whole name, or without its class or its parameters."""
    bare = name.partition("[")[0]
    spellings = {name, bare, bare.rpartition("::")[2]}
    return any(glob == spelling or fnmatchcase(spelling, glob) for glob in globs for spelling in spellings)
