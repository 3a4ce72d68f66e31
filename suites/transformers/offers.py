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


#: A known issue, which one cell shows.
_LORA_CANNOT_LOAD = (traits.RESUME, traits.LORA, options.FSDP_CHECKPOINTING, options.SHARDED_STATE)


def offer(job: Job, *, thorough: bool) -> Offer:
    """Unless `thorough`, an option is left to the cells whose strategy or precision it has to do with.

    That saves jobs, and the other cells keep the Trainer's defaults, which many an option would take the place of.
    """
    everything = thorough or (job.strategy, job.precision) == ("single", "fp32")
    whole_loop = everything or (job.precision == "fp32" and job.devices == 2 and job.strategy != "fsdp-offload")
    optimizers, rates = [options.FUSED_ADAMW], list(schedules.USUAL if whole_loop else schedules.USUAL[:1])
    if job.strategy.startswith("deepspeed"):
        optimizers, rates = [options.ADAMW], rates[:1]
        if thorough or job.devices == 2:
            optimizers, rates = [*optimizers, options.DEEPSPEED_ADAMW], [*rates, *schedules.DEEPSPEED]
    elif everything and not job.strategy.startswith("fsdp"):
        optimizers += [options.ADAMW, options.SGD, options.OPTIMIZER_CLASS, options.GIVEN_OPTIMIZER]
        rates += schedules.FURTHER

    adapted = {trait: trait for trait in (options.TIED, options.CHECKPOINTING, options.FUSED_OPTIMIZER)}
    common = [adapted.get(trait, trait) for trait in traits.COMMON]
    loop = (*(options.LOOP if whole_loop else ()), *([options.TORCH_COMPILE] if everything else ()))
    own = _of_strategy(job, thorough) if thorough or job.devices == 2 else ()
    # The schedules come last, as one depends on the optimizer's rate.
    offered = [*common, options.LORA, options.PRETRAINED, *loop, *own, *optimizers, *rates]
    choices = (optimizers, [options.GIVEN_OPTIMIZER, *rates], options.STAGES.values())
    conflicts: list[tuple[Trait, ...]] = [pair for choice in choices for pair in combinations(choice, 2)]
    if job.strategy.startswith("deepspeed"):
        # A universal checkpoint does not restore frozen tensors, which is a known issue of DeepSpeed's suite.
        conflicts.append((traits.FROZEN, traits.MORE_DEVICES))
    if _LORA_CANNOT_LOAD not in _suspects(job):
        conflicts.append(_LORA_CANNOT_LOAD)
    # PEFT saves and loads with code of its own, and the few jobs that save would seldom have LoRA.
    resumed_lora = [(options.LORA, traits.RESUME)] if thorough or job.precision == "fp32" else []
    # A known issue of every strategy.
    in_tf32 = [(options.TORCH_COMPILE,)] if (job.accelerator, job.precision) == ("cuda", "fp32") else []
    return Offer(
        traits=options.available(offered),
        declined=_declined(job, offered),
        conflicts=conflicts,
        # The Trainer's rule for weight decay is tried alone too, since under LoRA no bias or norm is trained.
        suspects=[*_suspects(job), (options.FUSED_ADAMW,), (options.ADAMW,), *resumed_lora, *in_tf32],
    )


def _of_strategy(job: Job, thorough: bool) -> Collection[Trait]:
    if job.strategy == "fsdp-full-shard":
        return (*options.FSDP, *(options.FIRST_FSDP if thorough or job.precision == "fp32" else ()))
    if job.strategy == "fsdp-shard-grad-op":
        return (*options.FSDP, *(options.UNWRAPPED if job.precision == "fp32" else ()))
    if job.strategy == "deepspeed-zero2":
        return (*options.STAGES.values(), *options.DEEPSPEED)
    return options.DDP if job.strategy == "ddp" else ()


def _declined(job: Job, offered: Collection[Trait]) -> dict[Trait, str]:
    declined = {traits.ASYNCHRONOUS_SAVES: "the Trainer saves synchronously"}
    if reason := _why_no_peft():
        declined[traits.LORA] = reason
    if job.strategy not in ("single", "ddp"):
        declined[traits.UNUSED_ON_RANKS] = "ranks that shard must all reduce the same gradients"
    if job.strategy.startswith("deepspeed"):
        declined[traits.UNFROZEN] = "DeepSpeed fixes what is trained when it makes its engine"
    if job.strategy == "fsdp-full-shard" and options.FSDP1 not in offered:
        declined[options.FSDP1] = "without --thorough only fp32 on two devices has it"
    return declined


def _suspects(job: Job) -> Sets:
    """The known issues of suite.toml."""
    if job.strategy == "fsdp-full-shard":
        states = [options.SHARDED_STATE, *([traits.ADAMW] if job.accelerator == "cpu" else [])]
        shown = [_LORA_CANNOT_LOAD] if job.precision == "bf16" else []
        return [*((state, traits.RESUME, options.FSDP1) for state in states), *shown]
    if job.strategy == "deepspeed-zero2":
        return [(traits.GROWING_SCALE,)]
    return [(traits.ACCUMULATION, options.STATIC_GRAPH)] if job.strategy == "ddp" else []
