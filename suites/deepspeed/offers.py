"""The traits of `test_combinations` in each cell: what is declined, what does not go together, and what is known."""

import importlib.util
from collections.abc import Collection, Iterator
from itertools import combinations, product

import options
import schedules
from deepspeed.git_version_info import installed_ops
from strategies import is_moe, is_pipeline, offloads, replicas, zero_stage

from trainmatrix_kit import traits
from trainmatrix_kit.job import Job
from trainmatrix_kit.traits import Offer, Trait

#: Jobs take as many traits as they can, and most options replace the code that runs by default. This one keeps them out.
DEFAULTS = Trait("the default options")


def offer(job: Job) -> Offer:
    own, rates = options.offered(job), schedules.offered(job)
    listed = [DEFAULTS, *traits.COMMON, traits.LORA, *own, *rates]
    switches = [trait for trait in own if trait not in (options.UNUSED_ON_ALL, options.TO_FP32, options.SAVE_16BIT)]
    alternatives = (rates, options.OPTIMIZERS, options.LOOPS, options.CHECKPOINTS)
    return Offer(
        traits=listed,
        declined={trait: reason for trait, reason in _declined(job) if trait in listed},
        conflicts=[
            *product([DEFAULTS], switches),
            *(pair for group in alternatives for pair in combinations(group, 2)),
            *_conflicts(job),
        ],
        suspects=list(_suspects(job)),
    )


def _declined(job: Job) -> Iterator[tuple[Trait, str]]:
    yield traits.ASYNCHRONOUS_SAVES, "this adapter does not start DeepSpeed's decoupled checkpoint writer yet"
    yield options.BF16_MASTERS, "weights that are rounded to bf16 after each step are further off than the limit allows"
    if not importlib.util.find_spec("peft"):
        yield traits.LORA, "PEFT is not installed"
    if not installed_ops.get(kernel := "cpu_adam" if offloads(job) else "fused_adam"):
        yield options.OWN_KERNEL, f"DeepSpeed was installed without {kernel}, and takes minutes to compile it"
    if zero_stage(job) >= 2 and replicas(job) > 1:
        yield traits.UNUSED_ON_RANKS, "from ZeRO-2 on, ranks that use different parameters start different collectives"
    if is_pipeline(job):
        yield traits.EVALUATION_IN_WINDOW, "a pipeline's train_batch runs a whole window"
    if job.strategy == "pipeline" and job.devices == 2:
        yield traits.MORE_DEVICES, "without ZeRO there is no universal checkpoint to take one stage's state to two"
    if is_moe(job):
        yield traits.MORE_DEVICES, "universal checkpoints do not hold the experts of DeepSpeed's MoE layer"


def _conflicts(job: Job) -> Iterator[Collection[Trait]]:
    stage = zero_stage(job)
    if stage > 0 or job.precision != "fp32":
        # DeepSpeed decides at its start which tensors have masters, and gives each a gradient, if only of zeros.
        yield traits.UNFROZEN, traits.ADAMW
    if stage == 1:
        # The engine refuses these.
        yield options.UNMANAGED, options.OVERLAP
        yield options.NO_NORM, options.OFFLOAD
        # ZeRO-1 then reduces during the backward pass, as ZeRO-2 does.
        yield options.OVERLAP, traits.UNUSED_ON_RANKS
    if stage == 1 and job.precision == "bf16":
        # This option replaces ZeRO-1 with BF16_Optimizer, which refuses the first two and ignores the others.
        others = (options.NO_NORM, options.COALESCED, options.OVERLAP, options.SCATTERED, options.ONE_RANK_BUCKETS)
        yield from product([options.FP32_ACCUMULATION], (*others, options.OFFLOAD))
    if is_pipeline(job):
        # A universal checkpoint merges tied layers only by patterns that the client has put into its checkpoint.
        yield traits.TIED, traits.MORE_DEVICES
    if is_moe(job):
        yield from product([options.STAGE_0], (options.PLAIN_BACKWARD, options.COALESCED))
        yield options.STAGE_1, options.UNMANAGED, options.OVERLAP
        yield options.STAGE_1, options.FP32_ACCUMULATION, options.NO_NORM
        yield options.STAGE_1, options.FP32_ACCUMULATION, options.COALESCED


def _suspects(job: Job) -> Iterator[Collection[Trait]]:
    """The known issues of suite.toml."""
    stage = zero_stage(job)
    if job.precision == "fp16":
        yield [traits.GROWING_SCALE] if stage else []
    if job.strategy == "zero0" and job.precision == "bf16":
        yield [traits.ADAMW]
    if job.strategy == "pipeline":
        yield [traits.RESUME if job.precision == "bf16" else traits.CLIPPING]
