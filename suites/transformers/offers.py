"""Which traits a cell is offered, and which of them do not go together."""

import functools
from collections.abc import Collection
from itertools import combinations

import options
import schedules

from trainmatrix_kit import Job, Offer, traits
from trainmatrix_kit.traits import Trait

Sets = list[Collection[Trait]]


@functools.cache
def _why_no_peft() -> str | None:
    try:
        import peft  # noqa: F401
    except Exception as error:
        return f"PEFT does not import: {error}"
    return None


def offer(job: Job) -> Offer:
    fsdp, deepspeed = job.strategy.startswith("fsdp"), job.strategy.startswith("deepspeed")
    optimizers, rates = [options.ADAMW, options.FUSED_ADAMW], [*schedules.USUAL]
    own: Collection[Trait] = options.DDP if job.strategy == "ddp" else ()
    declined = {traits.ASYNCHRONOUS_SAVES: "the Trainer saves synchronously"}
    conflicts: Sets = []
    if reason := _why_no_peft():
        declined[traits.LORA] = reason
    if fsdp:
        own = options.FSDP
        if job.strategy == "fsdp-full-shard" and job.devices == 2:
            own = (*own, *options.FIRST_FSDP)
        declined[traits.UNUSED_ON_RANKS] = "FSDP's ranks must reduce the same gradients, or their collectives mismatch"
    elif deepspeed:
        stages = list(options.STAGES.values()) if job.devices == 2 else []
        own = (*stages, *options.DEEPSPEED)
        conflicts += combinations(stages, 2)
        optimizers, rates = [options.ADAMW, options.DEEPSPEED_ADAMW], [schedules.USUAL[0], *schedules.DEEPSPEED]
        declined[traits.UNUSED_ON_RANKS] = "ZeRO's ranks must reduce the same gradients, or their collectives mismatch"
        declined[traits.UNFROZEN] = "DeepSpeed fixes what is trained when it makes its engine"
    elif job.strategy == "single" and job.precision == "fp32":
        # Each takes a job of its own, and does not depend on the strategy or the precision.
        optimizers += [options.SGD, options.OPTIMIZER_CLASS, options.GIVEN_OPTIMIZER]
        rates += schedules.FURTHER
        conflicts += [(options.GIVEN_OPTIMIZER, schedule) for schedule in rates]
    conflicts += [*combinations(optimizers, 2), *combinations(rates, 2)]
    adapted = {trait: trait for trait in (options.TIED, options.CHECKPOINTING, options.FUSED_OPTIMIZER)}
    common = [adapted.get(trait, trait) for trait in traits.COMMON]
    # The schedules come last, as one depends on the optimizer's rate.
    offered = options.available([*common, options.LORA, *options.EVERYWHERE, *own, *optimizers, *rates])
    return Offer(traits=offered, declined=declined, conflicts=conflicts, suspects=_suspects(job))


def _suspects(job: Job) -> Sets:
    """The known issues of suite.toml."""
    if job.strategy == "fsdp-full-shard" and job.accelerator == "cpu":
        return [(traits.ADAMW, traits.RESUME, options.FSDP1)]
    return []
