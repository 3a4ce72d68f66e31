"""The placeholders in a script's arguments, such as `{16/devices}`. The host checks them, and a cell fills them in."""

import difflib
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence

from trainmatrix_kit.wire.names import NODES, STACK, precision_name

PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
# In `{2:--flag}`, the number is a device count.
_NO_CONDITIONS = ("seed", "scratch", "suite", NODES)
# JSON is left alone: a quote, a space or a brace follows its opening brace. `{{name}}` is the text `{name}`.
_OPENING = re.compile(r"\{\{(?P<literal>[^\s\"'{}][^{}]*)\}\}|(?<!\$)\{(?=[^\s\"'{}])")


def fill(words: Sequence[str], values: Mapping[str, str], known: Collection[str]) -> list[str]:
    """`values` has a cell's axes, its seed and its scratch folder, and `known` the values that any cell has.

    Raises ValueError for a placeholder that is mistyped, also inside words that this cell leaves out.
    """
    return _Filler(values, {value.lower() for value in (*known, *PRECISIONS)}).words(words, active=True)


class _Filler:
    def __init__(self, values: Mapping[str, str], known: set[str]) -> None:
        self._values, self._known = {NODES: "1", **values}, known

    def words(self, words: Sequence[str], *, active: bool) -> list[str]:
        return [filled for word in _rejoined(words) for filled in self._word(word, active)]

    def _word(self, word: str, active: bool) -> list[str]:
        if not (opening := _OPENING.search(word)):
            return [word]
        end = opening.end() if opening["literal"] else _closing(word, opening.start())
        if end is None:
            raise ValueError(f"{word!r} opens a placeholder and does not close it.")
        middle = (
            [f"{{{opening['literal']}}}"] if opening["literal"] else self._one(word[opening.end() : end - 1], active)
        )
        head, rest = word[: opening.start()], self._word(word[end:], active) or [""]
        if not middle and not head and rest == [""]:
            return []
        first, *others = middle or [""]
        *earlier, last = [head + first, *others]
        return [*earlier, last + rest[0], *rest[1:]]

    def _one(self, inside: str, active: bool) -> list[str]:
        condition, colon, words = inside.partition(":")
        if colon:
            is_plain = condition.lower() in self._known or condition.isdecimal()
            wanted = condition.lower() if is_plain else precision_name(condition)
            if wanted not in self._known and not wanted.isdecimal():
                raise ValueError(
                    f"{{{inside}}} asks for {condition!r}, which no axis has. {_near(condition, self._known)}"
                )
            own = [value.lower() for axis, value in self._values.items() if axis not in _NO_CONDITIONS]
            filled = self.words(shlex.split(words), active=active and wanted in own)
            return filled if wanted in own else []
        if share := re.fullmatch(r"(\d+)/devices", inside):
            quotient, remainder = divmod(int(share[1]), devices := int(self._values["devices"]))
            if remainder and active:
                raise ValueError(
                    f"{{{inside}}} leaves a remainder on {devices} devices. Choose a multiple of {devices}."
                )
            return [str(quotient)]
        if inside == "devices/nodes":
            return [str(int(self._values["devices"]) // int(self._values[NODES]))]
        if inside not in self._values and inside != STACK:
            names = [f"{{{name}}}" for name in (*self._values, "16/devices", "devices/nodes", "bf16:--bf16")]
            advice = f"{_near(f'{{{inside}}}', names)} For the text itself, write {{{{{inside}}}}}."
            raise ValueError(f"{{{inside}}} is no placeholder. {advice}")
        return [self._values.get(inside, "default")]


def _rejoined(words: Sequence[str]) -> Iterator[str]:
    """A shell splits `{zero2:--deepspeed ds.json}` at its space, unless it is quoted."""
    pending = ""
    for word in words:
        pending = f"{pending} {word}" if pending else word
        openings = (found for found in _OPENING.finditer(pending) if not found["literal"])
        if not any(_closing(pending, one.start()) is None and ":" in pending[one.end() :] for one in openings):
            yield pending
            pending = ""
    yield from [pending] if pending else []


def _closing(text: str, start: int) -> int | None:
    depth = 0
    for place in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[place], 0)
        if not depth:
            return place + 1
    return None


def _near(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), 1, 0.5)
    return f"Did you mean {close[0]}?" if close else f"There are {', '.join(sorted(choices))}."
