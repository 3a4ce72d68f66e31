"""Text that came from a test, made fit to show."""

import re
from collections.abc import Sequence

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\([0-B])")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Drop colour codes and spell out what neither XML nor a terminal can hold."""
    if text.isprintable():
        return text
    text = _ESCAPES.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def clip(text: str, limit: int) -> str:
    """At most about `limit` characters: the start and the end."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[... {len(text) - limit:,} characters left out ...]\n{text[-(limit // 2) :]}"


def first_line(text: str, limit: int = 200) -> str:
    line = printable(text.lstrip()[: limit * 4]).strip().partition("\n")[0]
    return line if len(line) <= limit else line[: limit - 3] + "..."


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
