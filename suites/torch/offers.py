"""Which traits each strategy honours, which of them torch does not allow together, and which sets are known to fail."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import options
import pipeline
from releases import FSDPModule
from torch.distributed import pipelining

from trainmatrix_kit import Job, Offer, traits
from trainmatrix_kit.traits import Trait

_FSDP2 = ("fsdp2", "hsdp", "fsdp2-tp", "expert")
_DTENSORS = (*_FSDP2, "tp")
_COMPILED_MODELS = (traits.COMPILE, *traits.MODELS, traits.EVALUATION, traits.CHECKPOINTING, traits.FUSED_ATTENTION)
#: The known issues that raise, by the cell that shows them. The others would only repeat them, or would hang where
#: some ranks raise, and so keep them out.
_RAISING: dict[str, list[Collection[Trait]]] = {
    "single/fp32/1": [
        (traits.FUSED_OPTIMIZER, traits.UNFROZEN),
        (options.FULL_STATE, options.FLAT_STATE, traits.RESUME),
    ],
    "ddp/fp32/2": [(traits.ACCUMULATION, options.STATIC_GRAPH)],
    "fsdp/bf16/2": [(traits.TIED, options.ORIGINAL_PARAMETERS, options.LOW_PRECISION_GRADIENTS)],
    "tp/fp32/2": [(options.SEQUENCE_PARALLEL, options.ZEROED, options.FOREACH)],
}


def offer(job: Job) -> Offer:
    needs = _further_needs(job)
    offered = [*traits.COMMON, *options.of_strategy(job)]
    offered = [replace(one, needs=[*one.needs, *needs[one]]) if one in needs else one for one in offered]
    # Only one job compiles. A graph may miss a change of the model, so without a wrapper that job has every model.
    compiled = [_COMPILED_MODELS] if job.strategy == "single" else []
    suspects = [*_suspects(job), *compiled]
    return Offer(traits=offered, declined=_declined(job), conflicts=_conflicts(job), suspects=suspects)


def _further_needs(job: Job) -> dict[Trait, list[Trait]]:
    if job.strategy in ("single", "ddp"):
        state = [one for one in options.of_strategy(job) if one.options.get("state")]
        return {one: [options.STATE_API] for one in (traits.ASYNCHRONOUS_SAVES, *state)}
    if job.strategy == "fsdp":
        # Without it a unit has one flat parameter, which is frozen or not and in one group.
        single = (traits.GROUPS, traits.FROZEN, traits.UNFROZEN, traits.COMPILE, options.TRAINABLE_STATE)
        return {one: [options.ORIGINAL_PARAMETERS] for one in single}
    if job.strategy in _DTENSORS:
        # DTensor refuses fused SGD, for which it has no sharding strategy.
        return {traits.FUSED_OPTIMIZER: [traits.ADAMW]}
    return {}


def _declined(job: Job) -> dict[Trait, str]:
    declined = {traits.LORA: "PEFT is tried in the suites of the libraries that are built on it"}
    if job.strategy == "zero1":
        declined[traits.ASYNCHRONOUS_SAVES] = "ZeroRedundancyOptimizer has no state dict for a distributed checkpoint"
    if job.strategy in _FSDP2 and not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        declined[traits.UNUSED_ON_RANKS] = "in this release, FSDP2 needs the same gradients on all ranks"
    if job.strategy == "pipeline":
        declined[traits.TIED] = "torch's pipelines do not share a parameter between stages"
        if not hasattr(pipelining.Schedule1F1B, "eval"):
            lacking = (traits.EVALUATION, traits.EVALUATION_IN_WINDOW)
            declined |= dict.fromkeys(lacking, "this release's schedules have no `eval`")
        if not pipeline.can_scale():
            declined[options.SCALE_GRADS] = "this release lacks it"
    return declined


def _conflicts(job: Job) -> list[Collection[Trait]]:
    conflicts = [known for sets in _RAISING.values() for known in sets if known not in _suspects(job)]
    conflicts += [known for known, shows in _local_issues(job) if not shows]
    # A fused optimizer zeroes gradients as `foreach` does.
    conflicts.append((options.SEQUENCE_PARALLEL, options.ZEROED, traits.FUSED_OPTIMIZER))
    # It would only repeat the known issue that AdamW shows.
    conflicts.append((options.STATE_API, traits.SAVE_FIRST, options.ADAM))
    if job.strategy in ("ddp", "zero1"):
        # DDP's docs rule out reentrant checkpoints with a search for unused parameters, and of one layer twice.
        searches = (options.FIND_UNUSED, traits.UNFROZEN, traits.UNUSED_ON_RANKS)
        conflicts += [(options.REENTRANT, other) for other in (*searches, traits.CALLED_TWICE)]
        # The compiler refuses buckets of less than 1 MiB.
        conflicts.append((options.SMALL_BUCKETS, traits.COMPILE))
    if job.strategy == "fsdp":
        # Each reentrant checkpoint is a backward pass of its own, and FSDP frees a unit's weights after the first.
        conflicts += [(options.REENTRANT, other) for other in (traits.CALLED_TWICE, options.WRAP_BY_SIZE)]
        # Compiling raises while FSDP holds sharded gradients, which the lightning suite shows.
        conflicts += [(traits.COMPILE, other) for other in (options.ZEROED, options.ALWAYS_SYNC)]
        # It raises on all ranks but the first, as test_leaves_frozen_weights_out shows.
        conflicts.append((options.FULL_STATE, options.OFFLOADED_STATE, options.TRAINABLE_STATE))
        if job.accelerator == "cpu":
            # It would only repeat the known issue that test_full_optimizer_state shows.
            whole = (options.FULL_STATE, options.OFFLOADED_STATE, options.ORIGINAL_PARAMETERS)
            conflicts.append((*whole, traits.ADAMW, traits.RESUME))
    if job.strategy == "pipeline":
        # It takes the gradients of inputs and weights apart, with `autograd.grad` and a retained graph.
        conflicts += [(options.ZERO_BUBBLE, other) for other in (options.REENTRANT, traits.COMPILE)]
        # It raises on one stage only, as test_zero_bubble_repeats_a_layer shows.
        conflicts.append((options.ZERO_BUBBLE, traits.CALLED_TWICE))
    return conflicts


def _suspects(job: Job) -> list[Collection[Trait]]:
    """The known issues of suite.toml."""
    state_api = [options.STATE_API] if job.strategy in ("single", "ddp") else []
    silent: list[Collection[Trait]] = [] if job.strategy == "zero1" else [(*state_api, traits.SAVE_FIRST, traits.ADAMW)]
    if job.strategy in ("fsdp", "pipeline"):
        silent.append((traits.OVERFLOW, traits.FUSED_OPTIMIZER))
    if job.strategy == "fsdp":
        silent.append((traits.ACCUMULATION, traits.UNFROZEN, options.NO_SHARD))
    shown = [known for known, shows in _local_issues(job) if shows]
    return [*silent, *shown, *_RAISING.get(f"{job.strategy}/{job.precision}/{job.devices}", [])]


def _local_issues(job: Job) -> Iterator[tuple[Collection[Trait], bool]]:
    """Known issues of sets that are sound in most cells, and whether this cell shows them or keeps them out."""
    if job.strategy in ("fsdp", "pipeline") and job.precision == "fp16":
        yield (traits.ADAMW, traits.CLIPPING, traits.FUSED_OPTIMIZER), job.strategy == "fsdp" and job.devices == 2
    if job.strategy == "single" and job.precision in ("bf16", "fp16"):
        yield (traits.CALLED_TWICE, options.SELECTIVE), job.precision == "bf16"
    if job.strategy in ("tp", "fsdp2-tp"):
        yield (options.LOSS_PARALLEL, options.LOG_SOFTMAX), job.strategy == "tp" and job.precision == "fp32"
