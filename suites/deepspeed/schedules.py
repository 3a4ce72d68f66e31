"""DeepSpeed's own schedules, each with the rates that its documentation promises.

The engine steps a schedule after the optimizer. The warm-up schedules count from -1, so training's second step is their
first.
"""

import inspect
import math
from collections.abc import Sequence
from typing import Any

from deepspeed.runtime.lr_schedules import WarmupLR

from trainmatrix_kit import traits
from trainmatrix_kit.job import Job
from trainmatrix_kit.traits import Trait, setting


def _schedule(name: str, factors: Sequence[float], rates: dict[str, float], **parameters: Any) -> Trait:
    """`rates` are the parameters that take a rate for each group, as multiples of the group's own."""
    return Trait(
        name,
        setting(lr_factors=tuple(factors), steps=len(factors)),
        options={"schedule": {"type": name.split()[0], "params": parameters, "rates": rates}},
        excludes=[traits.OVERFLOW],
    )


WARMUP = _schedule(
    "WarmupLR",
    [0.25, *(0.25 + 0.75 * math.log(step + 1) / math.log(3) for step in range(3))],
    {"warmup_min_lr": 0.25, "warmup_max_lr": 1},
    warmup_num_steps=3,
)
WARMUP_TO_OWN_RATES = _schedule(
    "WarmupLR without warmup_max_lr",
    [0.25, 0.25, 0.625, 1],
    {"warmup_min_lr": 0.25},
    warmup_num_steps=2,
    warmup_type="linear",
)
WARMUP_DECAY = _schedule(
    "WarmupDecayLR",
    [0, 0, 1 / 2, 1, 2 / 3],
    {"warmup_max_lr": 1},
    warmup_num_steps=2,
    total_num_steps=5,
    warmup_type="linear",
)
WARMUP_COSINE = _schedule(
    "WarmupCosineLR",
    [0, 0.5, 0.75, 0.1 + 0.9 * (1 + math.cos(math.pi / 3)) / 2],
    {},
    warmup_num_steps=2,
    total_num_steps=5,
    warmup_min_ratio=0.5,
    cos_min_ratio=0.1,
    warmup_type="linear",
)
ONE_CYCLE = _schedule(
    "OneCycle",
    [0.4, 0.7, 1, 0.8],
    {"cycle_min_lr": 0.4, "cycle_max_lr": 1},
    cycle_first_step_size=2,
    cycle_second_step_size=3,
    cycle_momentum=False,
)
STAIRS = _schedule(
    "OneCycle with stairs",
    [0.4, 0.4, 1, 0.7],
    {"cycle_min_lr": 0.4, "cycle_max_lr": 1},
    cycle_first_step_size=2,
    cycle_second_step_size=3,
    cycle_first_stair_count=1,
    cycle_second_stair_count=2,
    cycle_momentum=False,
)
CYCLE_DECAY = _schedule(
    "OneCycle with decay",
    [0.4, 1, 0.4, 0.4 / 1.5, 0.4 / 2],
    {"cycle_min_lr": 0.4, "cycle_max_lr": 1},
    cycle_first_step_size=1,
    decay_step_size=1,
    decay_lr_rate=0.5,
    cycle_momentum=False,
)
RANGE_STAIRS = _schedule(
    "LRRangeTest with stairs",
    [0.4 * (1 + 0.5 * (step // 2)) for step in range(4)],
    {"lr_range_test_min_lr": 0.4},
    lr_range_test_step_size=2,
    lr_range_test_step_rate=0.5,
    lr_range_test_staircase=True,
)
RANGE_TEST = _schedule(
    "LRRangeTest",
    [0.4 * (1 + 0.5 * step / 2) for step in range(4)],
    {"lr_range_test_min_lr": 0.4},
    lr_range_test_step_size=2,
    lr_range_test_step_rate=0.5,
)


def offered(job: Job) -> list[Trait]:
    """Each takes a job of its own, and none depends on the strategy, so only the cheapest strategy has them all."""
    inherits = inspect.signature(WarmupLR).parameters["warmup_max_lr"].default is None
    if job.precision != "fp32":
        return [WARMUP_DECAY]
    usual = [WARMUP_TO_OWN_RATES if inherits else WARMUP, WARMUP_COSINE]
    if job.strategy != "zero0":
        return usual
    return list(dict.fromkeys([*usual, WARMUP, WARMUP_DECAY, ONE_CYCLE, STAIRS, CYCLE_DECAY, RANGE_TEST, RANGE_STAIRS]))


def configuration(job: Job, groups: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The `scheduler` table for an optimizer with these parameter groups."""
    schedule, own = job.options["schedule"], [group.get("lr", job.optimizer.lr) for group in groups]
    rates = {name: [multiple * rate for rate in own] for name, multiple in schedule["rates"].items()}
    rates |= {name: values[0] for name, values in rates.items() if len(values) == 1}
    return {"type": schedule["type"], "params": schedule["params"] | rates}
