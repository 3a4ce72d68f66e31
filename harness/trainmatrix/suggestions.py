"""What the user probably meant."""

import difflib
from collections.abc import Iterable

_LISTED = 12


def nearest(word: str, choices: Iterable[str]) -> list[str]:
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower, n=3, cutoff=0.6)
    close += [lower for lower in by_lower if word and lower.startswith(word.lower()) and lower not in close]
    return [by_lower[lower] for lower in close[:3]]


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choices or, if none is near, what there is."""
    known = list(dict.fromkeys(choices))
    if close := nearest(word, known):
        return f"Did you mean {' or '.join(close)}?"
    return f"Choose from {', '.join(known[:_LISTED])}{', ...' if len(known) > _LISTED else ''}."
