"""The Trainer's and DeepSpeed's own schedules as traits, each with the formula that its docs describe."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from arguments import FIELDS

from trainmatrix_kit import Job, traits
from trainmatrix_kit.traits import Trait

#: From the job and a step, counted from 0, to the multiple of the learning rate.
Formula = Callable[[Job, int], float]

_LAST_RATE = 1e-3


def _trait(name: str, formula: Formula, **arguments: Any) -> Trait:
    def change(job: Job) -> Job:
        return replace(job, lr_factors=tuple(formula(job, step) for step in range(job.steps)))

    return Trait(name, change, options={"arguments": arguments}, excludes=[traits.OVERFLOW])


def _schedule(kind: str, warmup: int, decay: Callable[[Job, float], float], **settings: Any) -> Trait:
    """`decay` gets the share of the steps after the warm-up that is over."""
    arguments = {"lr_scheduler_type": kind, "warmup_steps": warmup, "lr_scheduler_kwargs": settings}
    return _trait(f"lr_scheduler_type={kind}", _after_warmup(warmup, decay), **arguments)


def _after_warmup(warmup: int, decay: Callable[[Job, float], float]) -> Formula:
    return lambda job, step: step / warmup if step < warmup else decay(job, (step - warmup) / (job.steps - warmup))


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _polynomial(job: Job, progress: float) -> float:
    last = _LAST_RATE / job.optimizer.lr
    return last + (1 - last) * (1 - progress) ** 2


def _warmup_ratio(job: Job, step: int) -> float:
    return _after_warmup(math.ceil(0.3 * job.steps), lambda _, progress: 1 - progress)(job, step)


def _stable_decay(_: Job, step: int) -> float:
    return min(step, 1) * _cosine(min(max(step - 2, 0) / 2, 1))


def _deepspeed(kind: str, decays: bool) -> Trait:
    def formula(job: Job, step: int) -> float:
        # DeepSpeed's count reaches 0 only after the first step, and until then the rate is the least.
        return _after_warmup(2, lambda _, progress: 1 - decays * progress)(job, max(step - 1, 0))

    keys = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", *(["total_num_steps"] * decays))
    scheduler = {"type": kind, "params": dict.fromkeys(keys, "auto") | {"warmup_type": "linear"}}
    trait = _trait(f"DeepSpeed's {kind} on auto", formula, warmup_steps=2, deepspeed={"scheduler": scheduler})
    # The one rate that "auto" stands for goes to every group.
    return replace(trait, excludes=[traits.OVERFLOW, traits.GROUPS])


USUAL = (
    _schedule("cosine", 1, lambda _, progress: _cosine(progress)),
    _trait("a warm-up ratio", _warmup_ratio, **{"warmup_ratio" if "warmup_ratio" in FIELDS else "warmup_steps": 0.3}),
)
FURTHER = (
    _schedule("linear", 0, lambda _, progress: 1 - progress),
    _schedule("constant_with_warmup", 2, lambda _, __: 1.0),
    _schedule("cosine_with_restarts", 0, lambda _, progress: _cosine(2 * progress % 1), num_cycles=2),
    _schedule("cosine_with_min_lr", 1, lambda _, progress: 0.2 + 0.8 * _cosine(progress), min_lr_rate=0.2),
    _schedule("polynomial", 1, _polynomial, power=2.0, lr_end=_LAST_RATE),
    _trait(
        "lr_scheduler_type=inverse_sqrt",
        lambda _, step: step / 2 if step < 2 else math.sqrt(2 / step),
        lr_scheduler_type="inverse_sqrt",
        warmup_steps=2,
    ),
    _trait(
        "lr_scheduler_type=warmup_stable_decay",
        _stable_decay,
        lr_scheduler_type="warmup_stable_decay",
        warmup_steps=1,
        lr_scheduler_kwargs={"num_stable_steps": 1, "num_decay_steps": 2},
    ),
)
DEEPSPEED = (_deepspeed("WarmupDecayLR", decays=True),)
