"""The options that people set in torch, as traits. Each table of `Job.options` holds arguments under torch's names."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from releases import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from trainmatrix_kit import Job, traits
from trainmatrix_kit.job import Adam
from trainmatrix_kit.traits import ACCUMULATION, Trait, setting

_HALF = ("bf16", "fp16")


def _argument(table: str, name: str, value: Any = True, **more: Any) -> Trait:
    return Trait(name if value is True else f"{name}={value}", options={table: {name: value}}, **more)


def _one_of(*alternatives: Trait) -> list[Trait]:
    """Traits that set the same thing, so that no job has two of them."""
    return [
        replace(trait, excludes=[*trait.excludes, *alternatives[:position]])
        for position, trait in enumerate(alternatives)
    ]


def _accepted(function: Callable[..., Any], table: str, *offered: Trait) -> list[Trait]:
    """Those whose arguments the installed release has."""
    return [one for one in offered if one.options[table].keys() <= inspect.signature(function).parameters.keys()]


# Optimizers

ADAM = Trait("Adam", setting(optimizer=Adam()), excludes=[traits.ADAMW])
FOREACH = _argument("optimizer", "foreach", excludes=[traits.FUSED_OPTIMIZER])
#: Adam refuses it with `foreach`, which is the default on CUDA, unless the step is capturable.
TENSOR_RATE = Trait("a tensor as learning rate", excludes=[FOREACH])
MAXIMIZE = _argument("optimizer", "maximize")
DECOUPLED = _argument("optimizer", "decoupled_weight_decay", needs=[traits.ADAMW])
ADDED_GROUP = Trait("add_param_group", needs=[traits.GROUPS])
ZEROED = Trait("zero_grad(set_to_none=False)")

# Schedules. Each has its arguments in optimizers.py, and here the factors that its documented formula gives for them.


def _schedule(name: str, factor: Callable[[int], float]) -> Trait:
    factors = tuple(map(factor, range(4)))
    return Trait(name, setting(lr_factors=factors), options={"scheduler": name}, excludes=[traits.OVERFLOW])


def _cosine(part: float) -> float:
    return (1 + math.cos(math.pi * part)) / 2


SCHEDULES = _one_of(
    _schedule("SequentialLR", lambda step: 0.5 + step / 4 if step < 2 else _cosine((step - 2) / 3)),
    _schedule("CosineAnnealingLR", lambda step: _cosine(step / 5)),
    _schedule("LinearLR", lambda step: 0.4 + 0.2 * step),
    _schedule("OneCycleLR", lambda step: 0.25 + 0.75 * step if step < 2 else 0.125 + 0.875 * _cosine((step - 1) / 6)),
    _schedule("ChainedScheduler", lambda step: 0.9**step * 0.5 ** (step // 3)),
    _schedule("CosineAnnealingWarmRestarts", lambda step: _cosine(step % 3 / 3)),
)

#: The same loss, written as those with soft labels or distillation are.
LOG_SOFTMAX = Trait("a loss from log_softmax")

# Activation checkpointing

REENTRANT = Trait("use_reentrant", needs=[traits.CHECKPOINTING], recomputes=True)
#: Its dispatch mode keeps the compiler from running.
SELECTIVE = Trait(
    "selective checkpointing", needs=[traits.CHECKPOINTING], excludes=[REENTRANT, traits.COMPILE], recomputes=True
)
CHECKPOINT_WRAPPER = Trait("checkpoint_wrapper", excludes=[traits.CHECKPOINTING], recomputes=True)

# State dicts

#: Strategies that split the model always use it.
STATE_API = Trait("get_state_dict", options={"state": {}})
#: One rank writes it with `torch.save`.
FULL_STATE = _argument("state", "full_state_dict", needs=[traits.SAVES], excludes=[traits.ASYNCHRONOUS_SAVES])
BROADCAST = _argument("state", "broadcast_from_rank0", needs=[FULL_STATE, traits.RESUME])
OFFLOADED_STATE = _argument("state", "cpu_offload", needs=[traits.SAVES])
TRAINABLE_STATE = _argument("state", "ignore_frozen_params", needs=[traits.SAVES, traits.FROZEN])
FLAT_STATE = _argument("state", "flatten_optimizer_state_dict", needs=[traits.SAVES])

# DistributedDataParallel

ALWAYS_SYNC = Trait("a reduction in each micro-batch", needs=[ACCUMULATION])
FIND_UNUSED = _argument("ddp", "find_unused_parameters")
STATIC_GRAPH = _argument("ddp", "static_graph", excludes=[traits.UNFROZEN, traits.UNUSED_ON_RANKS])
BUCKET_VIEW = _argument("ddp", "gradient_as_bucket_view")
SMALL_BUCKETS = _argument("ddp", "bucket_cap_mb", 0.01)
ZERO_BUCKET_VIEW = _argument("zero", "parameters_as_bucket_view")


def _hook(name: str, *precisions: str) -> Trait:
    return Trait(name, options={"comm_hook": name}, precisions=precisions, observable=True)


def _ddp() -> list[Trait]:
    arguments = _accepted(
        DistributedDataParallel,
        "ddp",
        FIND_UNUSED,
        STATIC_GRAPH,
        BUCKET_VIEW,
        SMALL_BUCKETS,
        _argument("ddp", "broadcast_buffers", False, needs=[traits.BUFFERS]),
        _argument("ddp", "batched_grad_copy"),
        _argument("ddp", "lazy_bucket_allocation"),
    )
    hooks = _one_of(_hook("allreduce_hook"), _hook("bf16_compress_hook", "bf16"), _hook("fp16_compress_hook", "fp16"))
    return [ALWAYS_SYNC, *arguments, *hooks]


# FSDP

ORIGINAL_PARAMETERS = _argument("fsdp", "use_orig_params")
#: It may put tied weights into different units, and units into the compiled module.
WRAP_BY_SIZE = Trait("size_based_auto_wrap_policy", excludes=[traits.TIED, traits.COMPILE, CHECKPOINT_WRAPPER])
#: Of torch's optimizers, only SGD's loop takes gradients of another dtype than their parameters.
LOW_PRECISION_GRADIENTS = _argument(
    "precision",
    "keep_low_precision_grads",
    precisions=["bf16"],
    excludes=[traits.ADAMW, traits.FUSED_OPTIMIZER, FOREACH],
)
#: The default is a trait too. Otherwise its alternatives would be in every job.
FULL_SHARD, SHARD_GRAD_OP, NO_SHARD, HYBRID_SHARD = _one_of(
    *(
        Trait(name, options={"sharding_strategy": name})
        for name in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD")
    )
)


def _fsdp(job: Job) -> list[Trait]:
    return [
        ALWAYS_SYNC,
        ORIGINAL_PARAMETERS,
        FULL_SHARD,
        SHARD_GRAD_OP,
        NO_SHARD,
        *([HYBRID_SHARD] if job.devices >= 4 else []),
        WRAP_BY_SIZE,
        _argument("fsdp", "forward_prefetch"),
        _argument("fsdp", "limit_all_gathers", False),
        Trait("BACKWARD_POST", options={"backward_prefetch": "BACKWARD_POST"}),
        LOW_PRECISION_GRADIENTS,
        Trait("reduce_dtype=fp32", options={"precision": {"reduce_dtype": torch.float32}}, precisions=_HALF),
        Trait(
            "buffer_dtype",
            options={"precision": {"buffer_dtype": torch.float16 if job.precision == "fp16" else torch.bfloat16}},
            needs=[traits.BUFFERS],
            precisions=_HALF,
        ),
    ]


# FSDP2

STAY_UNSHARDED = Trait("set_reshard_after_backward", needs=[ACCUMULATION])
LAST_BACKWARD = Trait("set_is_last_backward", needs=[ACCUMULATION])
LATE_ALL_REDUCE = Trait("set_requires_all_reduce", needs=[ALWAYS_SYNC])
SUM_REDUCTION = Trait("set_force_sum_reduction_for_comms")
#: gloo can only sum.
DIVIDE_FACTOR = Trait("set_gradient_divide_factor", options={"divide_factor": 0.5}, needs=[SUM_REDUCTION])
PREFETCH = Trait("set_modules_to_forward_prefetch")
#: FSDP2 refuses uneven shards of any dimension but the first.
COLUMN_SHARDS = Trait("shard_placement_fn", excludes=[traits.ODD_SIZES])
IGNORED = Trait("ignored_params", needs=[traits.FROZEN])
#: The embedding is one unit, and the head's two layers together another.
MORE_UNITS = Trait("fully_shard on the embedding and the head", excludes=[traits.TIED])


def _fsdp2(job: Job) -> list[Trait]:
    setters = [STAY_UNSHARDED, LAST_BACKWARD, SUM_REDUCTION, DIVIDE_FACTOR, PREFETCH]
    setters += [LATE_ALL_REDUCE] if job.strategy == "hsdp" else []
    arguments = [] if job.strategy == "fsdp2-tp" else [COLUMN_SHARDS, IGNORED]
    resharding = [False, True, 2] if job.strategy == "fsdp2" and job.devices >= 4 else [False, True]
    return [
        ALWAYS_SYNC,
        MORE_UNITS,
        *_one_of(*(_argument("fully_shard", "reshard_after_forward", value) for value in resharding)),
        *(one for one in setters if hasattr(FSDPModule, one.name)),
        *(one for one in arguments if one.name in inspect.signature(fully_shard).parameters),
        Trait("reduce_dtype=None", options={"precision": {"reduce_dtype": None}}, precisions=_HALF),
    ]


# Tensor and pipeline parallelism

#: SGD would keep the norms' momentum as partial sums, which a distributed checkpoint refuses.
SEQUENCE_PARALLEL = Trait("SequenceParallel", needs=[traits.ADAMW])
SPLIT_VOCABULARY = Trait("a split vocabulary")
LOSS_PARALLEL = Trait("loss_parallel", needs=[SPLIT_VOCABULARY])
#: It divides all that has been accumulated, at the end of each call.
SCALE_GRADS = Trait("scale_grads", excludes=[ACCUMULATION])
ONE_F_ONE_B, GPIPE, INTERLEAVED, ZERO_BUBBLE = _one_of(
    *(
        Trait(name, options={"pipeline": name})
        for name in ("Schedule1F1B", "ScheduleGPipe", "ScheduleInterleaved1F1B", "ScheduleInterleavedZeroBubble")
    )
)


def of_strategy(job: Job) -> list[Trait]:
    """What does not depend on the strategy, such as most schedules, is tried on one device only."""
    everywhere = [FOREACH, ZEROED, REENTRANT, CHECKPOINT_WRAPPER, SCHEDULES[0], traits.DIRTY_MEMORY]
    state = [FULL_STATE, OFFLOADED_STATE, TRAINABLE_STATE, FLAT_STATE]
    split = [SEQUENCE_PARALLEL, SPLIT_VOCABULARY, LOSS_PARALLEL, LOG_SOFTMAX]
    # Two stages for each device need four layers for two devices, and the model has no more.
    schedules = [ONE_F_ONE_B, GPIPE, *([INTERLEAVED, ZERO_BUBBLE] if job.devices == 2 else [])]
    alone = [
        ADAM,
        *SCHEDULES[1:],
        MAXIMIZE,
        ADDED_GROUP,
        SELECTIVE,
        *_accepted(torch.optim.Adam, "optimizer", DECOUPLED),
    ]
    # Tensor parallelism needs even heads, and the others shard nothing.
    odd = [traits.ODD_SIZES] if job.strategy in ("zero1", "fsdp", "fsdp2", "hsdp") else []
    own = {
        "single": [*alone, LOG_SOFTMAX, *([TENSOR_RATE] if job.accelerator == "cpu" else []), STATE_API, *state],
        "ddp": [*_ddp(), STATE_API, *state, BROADCAST],
        "zero1": [*_ddp(), ADAM, ZERO_BUCKET_VIEW, ADDED_GROUP, SCHEDULES[1]],
        "fsdp": [*_fsdp(job), FULL_STATE, OFFLOADED_STATE, TRAINABLE_STATE, BROADCAST],
        "fsdp2": [*_fsdp2(job), *state, BROADCAST],
        "hsdp": [*_fsdp2(job), *state, BROADCAST],
        "expert": [*_fsdp2(job), *state, BROADCAST],
        "tp": [*split, *state, BROADCAST],
        "fsdp2-tp": [*_fsdp2(job), *split, *state, BROADCAST],
        "pipeline": [*schedules, SCALE_GRADS, OFFLOADED_STATE, TRAINABLE_STATE],
    }
    return everywhere + odd + own[job.strategy]
