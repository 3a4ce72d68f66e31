"""The wording that failure messages have in common."""

from collections.abc import Iterable


def listed(items: Iterable[object], most: int = 4) -> str:
    """'a', 'a and b', 'a, b, c, d and 7 more'."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words) or "none"


def ranks(numbers: Iterable[int]) -> str:
    ordered = sorted(set(numbers))
    return f"rank{'s' if len(ordered) > 1 else ''} {listed(ordered, most=8)}"
