"""The traits of `test_combinations` in each cell: what is declined, what does not go together, and what is known."""

import importlib.util
import inspect
import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import combinations, product

import options
import schedules
from deepspeed import checkpointing
from deepspeed.git_version_info import installed_ops
from strategies import is_moe, is_pipeline, offloads, replicas, zero_stage

from trainmatrix_kit import traits
from trainmatrix_kit.job import Job
from trainmatrix_kit.traits import Offer, Trait

#: Jobs take as many traits as they can, and most options replace the code that runs by default. This keeps them out.
DEFAULTS = Trait("the default options")
#: The options whose code depends most on the number of devices. One job can have them all.
_ON_ALL_DEVICES = (
    *(options.UNUSED_ON_ALL, options.FP32_COMMUNICATION, options.BOUNDARY, options.TO_FP32, options.PARALLEL_WRITE),
    *(options.SMALL_BUCKETS, options.OVERLAP, options.ONE_RANK_BUCKETS, options.ROUND_ROBIN, options.ALIGNED),
    *(options.SUB_GROUPS, options.PERSISTENCE, options.SECONDARY_SHARDS, options.FEWER_EXPERT_RANKS),
)


def offer(job: Job) -> Offer:
    own, rates = options.offered(job), schedules.offered(job)
    listed = [DEFAULTS, *(_common(job, trait) for trait in traits.COMMON), traits.LORA, *own, *rates]
    listed += [traits.DIRTY_MEMORY, *([traits.ODD_SIZES] if zero_stage(job) else [])]
    narrow = job.devices != 2 and job.accelerator == "cpu"
    spared = [trait for trait in (*own, *rates[1:]) if narrow and trait not in _ON_ALL_DEVICES]
    switches = [trait for trait in own if trait not in (options.UNUSED_ON_ALL, options.TO_FP32, options.SAVE_16BIT)]
    alternatives = (rates, options.OPTIMIZERS, options.LOOPS, options.CHECKPOINTS)
    return Offer(
        traits=listed,
        declined=dict.fromkeys(spared, "on CPU ranks only cells of two devices have it, to save time")
        | {trait: reason for trait, reason in _declined(job) if trait in listed},
        conflicts=[
            *product([DEFAULTS], switches),
            *(pair for group in alternatives for pair in combinations(group, 2)),
            *_too_slow(job),
            *_conflicts(job),
            *(known for known, shown in _known_issues(job) if not shown),
        ],
        suspects=[*_masked(job), *(known for known, shown in _known_issues(job) if shown)],
    )


def _common(job: Job, trait: Trait) -> Trait:
    # The converter to universal checkpoints knows only Adam's state.
    converts = trait == traits.MORE_DEVICES and zero_stage(job) > 0
    return replace(trait, needs=[*trait.needs, traits.ADAMW]) if converts else trait


def _masked(job: Job) -> Iterator[Collection[Trait]]:
    """`immediate_grad_update` needs this option and replaces its code, so a job with both says nothing about it."""
    if zero_stage(job) == 1 and not is_pipeline(job):
        yield traits.ACCUMULATION, options.FP32_ACCUMULATION


def _too_slow(job: Job) -> Iterator[Collection[Trait]]:
    """Saving takes most of a job's time, and each job that resumes would compile again."""
    if job.accelerator == "cpu":
        loops = [loop for loop in options.LOOPS if loop != options.BOUNDARY]
        yield from product([traits.COMPILE, *loops], (traits.SAVE_FIRST, traits.SAVES, options.TO_FP32))


def _declined(job: Job) -> Iterator[tuple[Trait, str]]:
    yield traits.ASYNCHRONOUS_SAVES, "this adapter does not start DeepSpeed's decoupled checkpoint writer yet"
    yield options.BF16_MASTERS, "weights that are rounded to bf16 after each step are further off than the limit allows"
    if int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1:
        yield options.NODE_LOCAL, "checkpoints go to a shared folder, in which the nodes would write the same files"
    if not importlib.util.find_spec("peft"):
        yield traits.LORA, "PEFT is not installed"
    elif is_moe(job):
        yield traits.LORA, "it freezes the experts, and ZeRO needs a trainable group of them"
    if not installed_ops.get(kernel := "cpu_adam" if offloads(job) else "fused_adam"):
        yield options.OWN_KERNEL, f"DeepSpeed was installed without {kernel}, and takes minutes to compile it"
    if zero_stage(job) > 0 and replicas(job) > 1:
        yield traits.UNUSED_ON_RANKS, "under ZeRO, ranks that use different parameters start different collectives"
    if job.accelerator == "cpu" and ".Stream(" in inspect.getsource(checkpointing):
        for trait in (options.OWN_CHECKPOINT, options.OWN_NON_REENTRANT, options.INTERVAL):
            yield trait, "this release's activation checkpointing needs a GPU's streams"
    if is_pipeline(job):
        yield traits.EVALUATION_IN_WINDOW, "a pipeline's train_batch runs a whole window"
    if job.strategy == "pipeline" and job.devices == 2:
        yield traits.MORE_DEVICES, "without ZeRO there is no universal checkpoint to take one stage's state to two"
    if is_moe(job):
        yield traits.MORE_DEVICES, "universal checkpoints do not hold the experts of DeepSpeed's MoE layer"


def _conflicts(job: Job) -> Iterator[Collection[Trait]]:
    stage = zero_stage(job)
    # A compiled graph may go on treating a tensor as frozen. That fault is torch's, and torch's suite looks for it.
    yield traits.UNFROZEN, traits.COMPILE
    if stage == 0 or is_moe(job):
        # So is that of fused SGD, which raises if a tensor gets its first gradient late.
        yield traits.UNFROZEN, traits.FUSED_OPTIMIZER
    if stage > 0 or job.precision != "fp32":
        # DeepSpeed decides at its start which tensors have masters, and gives each a gradient, if only of zeros.
        yield traits.UNFROZEN, traits.ADAMW
    if stage > 0:
        # Each reentrant call has a backward pass of its own, and ZeRO refuses to reduce a gradient twice.
        reducing = [options.OVERLAP] if stage == 1 else []
        pairs = product((traits.CALLED_TWICE, options.ONE_BACKWARD), (options.OWN_CHECKPOINT, options.TORCH_REENTRANT))
        yield from ([*pair, *reducing] for pair in pairs)
    if stage == 3:
        # LoRA's tensors are too few to fill a sub-group.
        yield traits.LORA, options.SUB_GROUPS
    if stage in (1, 2):
        # It raises on only some ranks. `test_reads_state_of_second_group` shows it.
        yield traits.GROUPS, options.STATE_ACCESS
        # These use the links that `test_reads_masters_in_round_robin` shows to be wrong, and may raise on one rank.
        yield from product([options.ROUND_ROBIN], (options.GRADIENT_ACCESS, traits.MORE_DEVICES))
        # Padded for alignment, the buffer is rearranged too.
        yield options.ALIGNED, options.GRADIENT_ACCESS
    if stage == 1:
        # The engine refuses these.
        yield options.UNMANAGED, options.OVERLAP
        yield options.NO_NORM, options.OFFLOAD
    if stage == 1 and job.precision == "bf16":
        # This option replaces ZeRO-1 with BF16_Optimizer, which refuses the first two and ignores the others.
        others = (options.NO_NORM, options.COALESCED, options.OVERLAP, options.SCATTERED, options.ONE_RANK_BUCKETS)
        yield from product([options.FP32_ACCUMULATION], (*others, options.OFFLOAD))
    if is_pipeline(job):
        # A universal checkpoint merges tied layers only by patterns that the client has put into its checkpoint.
        yield traits.TIED, traits.MORE_DEVICES
        # It holds none of a pipeline's buffers, and loading it warns of that.
        yield traits.BUFFERS, traits.MORE_DEVICES
    if is_moe(job):
        yield from product([options.STAGE_0], (options.PLAIN_BACKWARD, options.COALESCED, options.NO_NORM))
        # Without ZeRO the engine clips by the mean of the ranks' norms, which with experts is only an estimate.
        yield options.STAGE_0, traits.CLIPPING
        yield from product((options.STAGE_0, options.STAGE_1), [options.UNMANAGED], [options.OVERLAP])
        yield options.STAGE_1, options.FP32_ACCUMULATION, options.NO_NORM
        yield options.STAGE_1, options.FP32_ACCUMULATION, options.COALESCED


def _known_issues(job: Job) -> Iterator[tuple[Collection[Trait], bool]]:
    """The sets of suite.toml that fail in this cell, and whether it shows them.

    Showing one takes several jobs, so where the fault does not depend on the strategy, only one strategy does.
    """
    stage, strategy, precision = zero_stage(job), job.strategy, job.precision
    if precision == "fp16":
        yield [traits.GROWING_SCALE] if stage else [], True
    if strategy == "zero0" and precision == "bf16":
        yield [traits.ADAMW], True
    if strategy == "pipeline":
        yield [traits.RESUME if precision == "bf16" else traits.CLIPPING], True
    if strategy == "pipeline-zero1" and precision == "fp16":
        yield [traits.TIED, options.FP32_ACCUMULATION], True
    if stage > 0:
        yield [traits.FROZEN, traits.MORE_DEVICES], strategy == "zero1"
        yield [options.ONE_BACKWARD, options.PLAIN_BACKWARD], strategy == "zero2" and precision == "bf16"
    if stage == 1:
        yield [traits.FROZEN, options.TO_FP32], precision == "bf16"
        yield [traits.LORA, options.TO_FP32], False
    if stage == 1 or is_moe(job):
        stage_1 = [options.STAGE_1] if is_moe(job) else []
        yield [*stage_1, traits.ACCUMULATION, options.UNUSED_ON_ALL, options.OVERLAP], strategy == "zero1"
        if precision == "bf16":
            # Each of these completes a gradient before the backward pass has reached the output of every forward.
            for early in (options.TORCH_REENTRANT, options.OWN_CHECKPOINT, options.UNUSED_ON_ALL):
                shown = strategy == "zero1" and early == options.TORCH_REENTRANT
                yield [*stage_1, options.ONE_BACKWARD, options.FP32_ACCUMULATION, early], shown
    if stage == 3:
        yield [traits.GROUPS, traits.MORE_DEVICES], strategy == "zero3-offload"
        yield [options.UNCAST], True
        first = strategy == "zero3" and precision == "fp32"
        yield [options.OWN_NON_REENTRANT], first
        yield [traits.CALLED_TWICE, options.ONE_BUCKET, options.LEAVES], first
    for function in (options.OWN_CHECKPOINT, options.OWN_NON_REENTRANT):
        yield [options.AUTOCAST, function], strategy == "zero0"
    if job.accelerator == "cuda":
        yield from _known_on_cuda(job)


def _known_on_cuda(job: Job) -> Iterator[tuple[Collection[Trait], bool]]:
    """Sets that fail only on a GPU, or that the few jobs of a default run on CPU never have."""
    stage, strategy = zero_stage(job), job.strategy
    stage_1 = [options.STAGE_1] if is_moe(job) else []
    if stage == 1 or is_moe(job):
        yield [*stage_1, options.NO_SYNC, options.OVERLAP], strategy == "zero1"
        # In bf16, fp32 accumulation takes an optimizer that does not overlap.
        for copying in (options.OFFLOAD, *[options.FP32_ACCUMULATION] * (job.precision == "fp16")):
            yield [*stage_1, traits.ACCUMULATION, traits.UNUSED_ON_RANKS, options.OVERLAP, copying], strategy == "zero1"
    if stage == 1 and job.precision == "bf16":
        yield [options.TO_FP32, options.FP32_ACCUMULATION], True
    if stage == 3:
        yield [traits.BUFFERS, options.ZERO_INIT], strategy == "zero3"
        yield [traits.UNFROZEN, options.OPTIMIZER_STAYS], True
        yield [traits.LORA, options.LEAVES], True
        traced = [traits.LORA, options.PERSISTENCE, options.EMPTIED_CACHE]
        yield [*traced, traits.SAVE_FIRST, options.NO_PREFETCH], True
        # Either way a leaf is called twice before its backward pass.
        yield [traits.CALLED_TWICE, options.LEAVES], strategy == "zero3" and job.precision == "fp32"
        yield [options.ONE_BACKWARD, options.LEAVES], False
