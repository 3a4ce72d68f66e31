"""Bisection among releases of which some cannot be judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from packaging.version import Version


class Judgement(StrEnum):
    GOOD = "good"
    BAD = "bad"
    UNTESTABLE = "untestable"


@dataclass(frozen=True, kw_only=True)
class Boundary:
    last_good: Version
    first_bad: Version
    untestable: list[Version]
    """The releases between the two, any of which may be the true first bad one."""


def search(releases: Sequence[Version], judge: Callable[[Version], Judgement]) -> Boundary:
    """The first of `releases` is known to be good, and the last to be bad."""
    good, bad = 0, len(releases) - 1
    untestable: set[int] = set()
    while untried := [place for place in range(good + 1, bad) if place not in untestable]:
        place = untried[len(untried) // 2]
        match judge(releases[place]):
            case Judgement.GOOD:
                good = place
            case Judgement.BAD:
                bad = place
            case Judgement.UNTESTABLE:
                untestable.add(place)
    return Boundary(last_good=releases[good], first_bad=releases[bad], untestable=list(releases[good + 1 : bad]))
