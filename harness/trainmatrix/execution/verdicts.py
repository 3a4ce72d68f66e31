"""From what each rank reported to the outcome of a check."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from trainmatrix.config.rules import Rule
from trainmatrix.results.record import (
    CHECK_WENT_WRONG,
    Check,
    CheckOutcome,
    Fingerprint,
    Losses,
    Measure,
    Profile,
    Speed,
    Tracked,
)
from trainmatrix_kit.wire.names import check_matches
from trainmatrix_kit.wire.protocol import (
    INCONCLUSIVE,
    NOT_TRIED,
    OF_ALL_RANKS,
    SESSION_TEARDOWN,
    TEARDOWN,
    UNFINISHED,
    RankReport,
)

_Model = TypeVar("_Model", bound=BaseModel)


def merge_ranks(name: str, reports: Sequence[RankReport], ranks: int) -> Check:
    """A check passes only if every rank passed it, and is skipped only if every rank skipped it."""
    outcome, message, blamed = _judge_ranks(reports, ranks)
    leading = sorted(
        reports, key=lambda one: blamed.index(one["rank"]) if one["rank"] in blamed else ranks + one["rank"]
    )
    measures = [measure for one in leading if (measure := _valid(Measure, one["notes"].get("measure")))]
    return Check(
        name=name,
        outcome=outcome,
        message=message,
        seconds=max((one["seconds"] for one in reports), default=0.0),
        details=_details(leading, ranks),
        ranks=[] if any(one["notes"].get(OF_ALL_RANKS) for one in reports) else blamed,
        measure=max(measures, key=_share_of_limit, default=None),
        losses=_first(Losses, "losses", leading),
        evidence=_evidence(reports),
        profile=_first(Profile, "profile", leading),
        tracked=_tracked([one for one in reports if not (one["rank"] and one["notes"].get(OF_ALL_RANKS))]),
        speed=_speed(reports),
        fingerprint=_first(Fingerprint, "fingerprint", leading),
        inconclusive=outcome == "skipped" and any(one["notes"].get(INCONCLUSIVE) for one in reports),
    )


def _judge_ranks(reports: Sequence[RankReport], ranks: int) -> tuple[CheckOutcome, str, list[int]]:
    def having(*outcomes: str) -> list[int]:
        return [one["rank"] for one in reports if one["outcome"] in outcomes]

    passed, skipped, stopped = having("passed"), having("skipped"), having("stopped")
    if wrong := [one for one in reports if one["outcome"] in CHECK_WENT_WRONG]:
        cause, message = wrong[0], wrong[0]["message"]
        alike = len(wrong) == ranks and all(one["message"] == message for one in wrong)
        if not alike and not message.startswith(f"rank {cause['rank']} "):
            message = f"rank {cause['rank']}: {message}"
        blamed = sorted(having(*CHECK_WENT_WRONG)) if alike else having(*CHECK_WENT_WRONG)
        return "failed" if cause["outcome"] == "failed" else "error", message, blamed
    if silent := sorted(set(range(ranks)) - {one["rank"] for one in reports}):
        return "error", f"{_ranks(silent)} reported nothing", silent
    if len(passed) == ranks:
        return "passed", "", []
    why = next(one["message"] for one in reports if one["outcome"] == ("skipped" if skipped else "stopped"))
    if len(skipped) == ranks:
        return "skipped", why, []
    if skipped:
        others = [f"{_ranks(some)} {did}" for some, did in ((passed, "passed"), (stopped, "did not end it")) if some]
        return "failed", f"{_ranks(skipped)} skipped it ({why}) while {' and '.join(others)}", skipped
    return "error", f"{_ranks(stopped)} {why}", stopped


def _ranks(numbers: Sequence[int]) -> str:
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(map(str, sorted(numbers)))}"


def _details(reports: Sequence[RankReport], ranks: int) -> str:
    alike: dict[str, list[int]] = {}
    for one in reports:
        alike.setdefault(one["details"], []).append(one["rank"])
    if len(alike) == 1 and len(reports) == ranks:
        return next(iter(alike))
    return "\n\n".join(f"--- {_ranks(numbers)} ---\n{details}" for details, numbers in alike.items() if details)


def _valid(model: type[_Model], note: object) -> _Model | None:
    """Validates through JSON and back, which turns numbers that are not finite into null, as results.json will."""
    try:
        return None if note is None else model.model_validate_json(model.model_validate(note).model_dump_json())
    except ValidationError:
        return None


def _first(model: type[_Model], note: str, reports: Sequence[RankReport]) -> _Model | None:
    return next(filter(None, (_valid(model, one["notes"].get(note)) for one in reports)), None)


def _share_of_limit(measure: Measure) -> float:
    return float("inf") if measure.error is None else measure.error / max(measure.limit, 1e-300)


def _tracked(reports: Sequence[RankReport]) -> dict[str, Tracked]:
    """Ranks may have different numbers, so each is compared with its own."""
    return {
        f"{name} on rank {one['rank']}" if one["rank"] else name: tracked
        for one in sorted(reports, key=lambda one: one["rank"])
        for name, note in (one["notes"].get("tracked") or {}).items()
        if (tracked := _valid(Tracked, note))
    }


def _speed(reports: Sequence[RankReport]) -> dict[str, Speed]:
    worst: dict[str, Speed] = {}
    for name, note in (item for one in reports for item in (one["notes"].get("speed") or {}).items()):
        if speed := _valid(Speed, note):
            worst[name] = max(worst.get(name, speed), speed, key=lambda each: each.cost)
    return worst


def _evidence(reports: Sequence[RankReport]) -> dict[str, Any]:
    """One value where the ranks agree, and each rank's where they do not."""
    seen: dict[str, dict[str, Any]] = {}
    for one in sorted(reports, key=lambda one: one["rank"]):
        for key, value in (one["notes"].get("evidence") or {}).items():
            seen.setdefault(key, {})[f"rank {one['rank']}"] = value
    firsts = {key: next(iter(values.values())) for key, values in seen.items()}
    return {
        key: first if all(value == first for value in seen[key].values()) else seen[key]
        for key, first in firsts.items()
    }


def known_issue(check: Check, reports: Sequence[RankReport], rules: Sequence[Rule], part: str = "") -> str | None:
    """The issue that explains how a check, or this `part` of it, failed on every rank that failed it."""
    if check.outcome not in CHECK_WENT_WRONG:
        return None
    messages = [one["message"] for one in reports if one["outcome"] in CHECK_WENT_WRONG] or [check.message]
    # What fails after the test's body is another fault, unless a rule describes it.
    if part in (TEARDOWN, SESSION_TEARDOWN, UNFINISHED) or any(one["notes"].get("teardown") for one in reports):
        rules = [rule for rule in rules if rule.message]
    for rule in rules:
        if check_matches(check.part_of or check.name, rule.checks) and all(
            re.search(rule.message or "", text) for text in messages
        ):
            extras = [rule.link, rule.reproducer and f"reproducer: {rule.reproducer}"]
            return f"{rule.known_issue} ({'; '.join(filter(None, extras))})" if any(extras) else rule.known_issue
    return None


def issues_gone(checks: Sequence[Check], rules: Sequence[Rule]) -> list[str]:
    """A note for each known issue whose checks ran and all passed."""
    notes = []
    for rule in rules:
        ran = [check for check in checks if check.outcome != "skipped" and check_matches(check.name, rule.checks)]
        if ran and all(check.outcome == "passed" and not _lacked_its_trigger(check, rule) for check in ran):
            names = ", ".join(check.name for check in ran)
            notes.append(f"a known issue no longer fails {names}; narrow or remove its rule: {rule.known_issue}")
    return notes


def _lacked_its_trigger(check: Check, rule: Rule) -> bool:
    """Whether the rule's message names a trait that the check left out."""
    left_out, message = check.evidence.get(NOT_TRIED), (rule.message or "").replace("\\", "")
    return isinstance(left_out, list) and any(str(entry).partition(": ")[0] in message for entry in left_out)
