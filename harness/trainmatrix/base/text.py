"""Making a test's output safe to show, and the phrases that messages share."""

import difflib
import re
from collections.abc import Iterable, Sequence

# A terminal's escape sequences. No match can hold markup, so they can be taken out of XML before it is parsed.
_ESCAPES = re.compile(r"\x1b(?:\[[0-9;:?]*[A-Za-z~]|\][^\x07\x1b\n<>\"']*(?:\x07|\x1b\\)|\([0-9AB])")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")

_LISTED = 12


def without_escapes(text: str) -> str:
    """Drop a terminal's colour and cursor codes."""
    return _ESCAPES.sub("", text)


def printable(text: str) -> str:
    """Drop colour codes and spell out what neither XML nor a terminal can hold."""
    if text.isprintable():
        return text
    text = without_escapes(text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def clip(text: str, limit: int) -> str:
    """At most about `limit` characters: the start and the end."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[... {len(text) - limit:,} characters left out ...]\n{text[-(limit // 2) :]}"


def first_line(text: str, limit: int = 200) -> str:
    line = printable(text.lstrip()[: limit * 4]).strip().partition("\n")[0]
    if len(line) <= limit:
        return line
    words = line[: limit - 2].rpartition(" ")[0]
    return f"{words if len(words) > limit * 3 // 4 else line[: limit - 3]}..."


def first_lines(text: str, count: int, width: int = 400) -> list[str]:
    lines = [line.rstrip() for line in printable(text).strip().splitlines() if line.strip()]
    shown = [line if len(line) <= width else line[: width - 3] + "..." for line in lines[:count]]
    return shown + ([f"... and {plural(len(lines) - count, 'more line')}"] if len(lines) > count else [])


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], limit: int = 3) -> str:
    """`a, b, c and 4 more`."""
    if len(names) > limit:
        return f"{', '.join(names[:limit])} and {len(names) - limit:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def duration(seconds: float) -> str:
    if not seconds >= 60 or seconds == float("inf"):
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def scientific(value: float | None) -> str:
    """`5.0e-1`, as the checks write their errors."""
    return "not finite" if value is None else re.sub(r"e\+?(-?)0?(?=\d)", r"e\1", f"{value:.1e}")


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
