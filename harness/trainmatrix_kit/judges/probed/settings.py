"""A script's learning rates and other optimizer settings, against those that it has on one device."""

import math
from collections.abc import Sequence

import numpy as np

from trainmatrix_kit.judges.probed.training import Training, times
from trainmatrix_kit.phrases import listed

# In its first steps, a cosine schedule of 10,000 steps differs from one of 20,000 in the eighth digit.
TOLERANCE = 1e-10
_NAMES = {"lr": "the learning rate", "weight_decay": "the weight decay", "eps": "epsilon"}


def highest_rates(own: Training) -> list[float]:
    return [max((group.get("lr", 0.0) for group in step.values()), default=0.0) for step in own.settings]


def _same(one: float, other: float) -> bool:
    """A rate that is kept in a tensor has only fp32's digits."""
    narrow = all(float(np.float32(value)) == value for value in (one, other))
    return math.isclose(one, other, rel_tol=1e-6 if narrow else TOLERANCE, abs_tol=1e-18)


def against_reference(own: Training, reference: Training, until: int | None = None) -> list[str]:
    """`until` is the number of steps to look at."""
    steps = min(own.steps, reference.steps)
    for step in range(min(steps, until or steps)):
        for rank in own.by_rank[step]:
            expected = reference.settings[step]
            wrong = [
                (name, key, value)
                for name, group in rank.settings.items()
                for key, value in group.items()
                if not _same(value, expected.get(name, {}).get(key, value))
            ]
            if not wrong:
                continue
            name, key, value = wrong[0]
            digits = next(count for count in range(4, 18) if f"{value:.{count}g}" != f"{expected[name][key]:.{count}g}")
            names = [other for other, its_key, _ in wrong if its_key == key]
            whose = "" if len(names) == len(rank.settings) else f" of {listed(names, 2)}"
            seen = f"{_NAMES.get(key, key)}{whose} is {value:.{digits}g} in step {step + 1}"
            lines = [f"{seen}, and {expected[name][key]:.{digits}g} on one device"]
            series = [[one.get(name, {}).get(key) for one in run.settings[:steps]] for run in (own, reference)]
            ours, theirs = ([value for value in values if value is not None] for values in series)
            if key == "lr" and len(ours) == len(theirs):
                lines += [
                    *_pattern(ours, theirs, own.devices),
                    f"by step: {_shown(ours, digits)}; on one device: {_shown(theirs, digits)}",
                ]
            return lines
    return []


def _shown(rates: Sequence[float], digits: int) -> str:
    return ", ".join(f"{rate:.{digits}g}" for rate in rates[:8])


def _pattern(ours: Sequence[float], theirs: Sequence[float], devices: int) -> list[str]:
    if len(ours) > 1 and _same(ours[0], theirs[0]):
        change, usual = ours[1] - ours[0], theirs[1] - theirs[0]
        for speed in range(2, len(ours)):
            for fast, slow, how in ((ours, theirs, "as fast"), (theirs, ours, "as slowly")):
                if change and usual and all(map(_same, fast, slow[::speed])):
                    return [_speed(speed, how, usual)]
        if usual and change / usual > 0 and abs(math.log(change / usual)) > 0.2:
            slope = change / usual
            return [_speed(slope, "as fast", usual) if slope > 1 else _speed(1 / slope, "as slowly", usual)]
    ratios = [one / other for one, other in zip(ours, theirs, strict=True) if other]
    if ratios and all(_same(ratio, ratios[0]) for ratio in ratios):
        scaled = any(_same(ratios[0], devices**power) for power in (1, 0.5, -1)) and devices > 1
        why = ": the script scales it with the number of ranks, although the global batch is the same" if scaled else ""
        return [f"it is {times(ratios[0])} times that of one device in every step{why}"]
    return []


def _speed(speed: float, how: str, direction: float) -> str:
    factor = "twice" if abs(speed - 2) < 0.1 else f"{speed:.2g} times"
    return (
        f"the learning rate {'falls' if direction < 0 else 'rises'} {factor} {how}: the schedule is stepped once for "
        "each rank or micro-batch, or its length depends on their number"
    )
