"""DeepSpeed's commonly set options, as traits. Those with a `config` table are merged into the configuration."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import deepspeed
from deepspeed import DeepSpeedEngine
from deepspeed.pipe import PipelineModule
from deepspeed.runtime import constants
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from strategies import is_moe, is_pipeline, offloads, zero_stage

from trainmatrix_kit import traits
from trainmatrix_kit.job import Adam, Job
from trainmatrix_kit.traits import ACCUMULATION, ADAMW, CHECKPOINTING, SAVES, Trait, setting

_LOW = ["bf16", "fp16"]


def _config(name: str, config: dict[str, Any], **more: Any) -> Trait:
    return Trait(name, options={"config": config}, **more)


def _zero(name: str, values: dict[str, Any], **more: Any) -> Trait:
    return _config(name, {"zero_optimization": values}, **more)


def _zero_key(key: str, value: object, **more: Any) -> Trait:
    return _zero(f"{key}={str(value).lower()}", {key: value}, **more)


# Models


def _branch_on_all_ranks(job: Job) -> Job:
    """Whole micro-batches take the branch: the first of step 1, none of step 2, and the last of step 3."""
    size = 8 * job.scale
    workload = replace(job.workload, branch_samples=(*range(size), *range(5 * size, 6 * size)))
    return replace(job, workload=workload, zero_if_unused=True)


UNUSED_ON_ALL = Trait(
    "a branch unused on all ranks in a step", _branch_on_all_ranks, excludes=[traits.UNUSED_ON_RANKS, traits.LORA]
)

# Optimizers. Without `torch_adam` DeepSpeed takes its own kernels, CPUAdam under offload and FusedAdam otherwise.


def _optimizer(name: str, kind: str, parameters: dict[str, Any], **more: Any) -> Trait:
    return Trait(name, options={"optimizer": {"type": kind, "params": parameters}}, needs=[ADAMW], **more)


CONFIG_ADAMW = _optimizer("optimizer.type=AdamW", "AdamW", {"torch_adam": True})
CONFIG_ADAM = _optimizer("optimizer.type=Adam", "Adam", {"torch_adam": True})
CLASSIC_ADAM = _optimizer(
    "adam_w_mode=false", "Adam", {"torch_adam": True, "adam_w_mode": False}, change=setting(optimizer=Adam())
)
OWN_KERNEL = _optimizer("torch_adam=false", "AdamW", {}, excludes=[traits.FUSED_OPTIMIZER])
OPTIMIZERS = (CLASSIC_ADAM, CONFIG_ADAMW, CONFIG_ADAM, OWN_KERNEL)

# Precision

FP32_ACCUMULATION = _config("grad_accum_dtype=fp32", {"data_types": {"grad_accum_dtype": "fp32"}}, precisions=_LOW)
FP32_COMMUNICATION = _config("communication_data_type=fp32", {"communication_data_type": "fp32"}, precisions=_LOW)
IMMEDIATE_UPDATE = _config("immediate_grad_update", {"bf16": {"immediate_grad_update": True}}, precisions=["bf16"])
AUTOCAST = _config(
    "torch_autocast",
    {"bf16": {"enabled": False}, "torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
    excludes=[FP32_ACCUMULATION, IMMEDIATE_UPDATE],
    precisions=["bf16"],
    observable=True,
)
STATIC_SCALE = _config(
    "a static loss_scale",
    {"fp16": {"loss_scale": 1024}},
    excludes=[traits.GROWING_SCALE, traits.OVERFLOW],
    precisions=["fp16"],
)
BF16_MASTERS = Trait("bf16_master_weights_and_grads", precisions=["bf16"])

# Reduction. Options that would hide one another's code exclude each other.

SMALL_BUCKETS = _zero(
    "buckets smaller than a tensor",
    {"reduce_bucket_size": 500, "allgather_bucket_size": 500, "stage3_prefetch_bucket_size": 500},
)
ONE_BUCKET = _zero(
    "buckets larger than the model",
    {"reduce_bucket_size": 200_000, "allgather_bucket_size": 200_000, "stage3_prefetch_bucket_size": 200_000},
    excludes=[SMALL_BUCKETS],
)
OVERLAP, NO_OVERLAP = _zero_key("overlap_comm", True), _zero_key("overlap_comm", False)
NO_SCATTER = _zero_key("reduce_scatter", False)
SCATTERED = _zero_key("contiguous_gradients", False, excludes=[NO_SCATTER])
ONE_RANK_BUCKETS = _zero_key("use_multi_rank_bucket_allreduce", False, excludes=[NO_SCATTER, SCATTERED])
ROUND_ROBIN = _zero_key("round_robin_gradients", True)
NO_ALLGATHER = _zero_key("allgather_partitions", False)
ALIGNED = _zero_key("parameter_alignment", True)
NO_NORM = _zero_key("compute_grad_norm", False, excludes=[traits.CLIPPING])
PRESCALE = _config("prescale_gradients", {"prescale_gradients": True})
PREDIVIDE = _config("gradient_predivide_factor=4", {"gradient_predivide_factor": 4.0}, excludes=[PRESCALE])
SUMMED = _config("gradient_allreduce_op=sum", {"gradient_allreduce_op": "sum"}, excludes=[PRESCALE, PREDIVIDE])
OFFLOAD = _zero("offload_optimizer", {"offload_optimizer": {"device": "cpu", "pin_memory": False}})

# ZeRO-3

SUB_GROUPS = _zero_key("sub_group_size", 2000, observable=True)
PERSISTENCE = _zero_key("stage3_param_persistence_threshold", 1500, observable=True)
NO_PREFETCH = _zero_key("stage3_prefetch_bucket_size", 0, excludes=[SMALL_BUCKETS, ONE_BUCKET])
FEW_LIVE = _zero_key("stage3_max_live_parameters", 3000)
NO_REUSE = _zero_key("stage3_max_reuse_distance", 0)
FETCH_BY_REDUCE = _zero_key("stage3_use_all_reduce_for_fetch_params", True)
FETCH_ONE_BY_ONE = _zero_key("stage3_allgather_sequential", True, excludes=[FETCH_BY_REDUCE])
SECONDARY_SHARDS = _zero_key("zero_hpz_partition_size", 2, excludes=[traits.MORE_DEVICES])
PARAMETERS_STAY = _zero("offload_param.device=none", {"offload_param": {"device": "none"}})
OPTIMIZER_STAYS = _zero(
    "offload_optimizer.device=none", {"offload_optimizer": {"device": "none"}}, excludes=[PARAMETERS_STAY]
)
LEAVES = Trait("set_z3_leaf_modules")
ZERO_INIT = Trait("zero.Init")
#: Otherwise the model already has the dtype in which that context would have built it.
UNCAST = Trait("zero.Init of an fp32 model", needs=[ZERO_INIT], excludes=[AUTOCAST], precisions=_LOW)
EMPTIED_CACHE = Trait("empty_partition_cache")

# Ways to drive a step. In the first three the engine is told of no accumulation, and sees a window as one batch.

NO_SYNC = Trait("no_sync", needs=[ACCUMULATION])
COALESCED = Trait("coalesce_grad_reduction", needs=[ACCUMULATION])
ONE_BACKWARD = Trait("several forwards for one backward", needs=[ACCUMULATION])
BOUNDARY = Trait("set_gradient_accumulation_boundary", needs=[ACCUMULATION])
UNMANAGED = _config(
    "managed_gradient_accumulation=false", {"managed_gradient_accumulation": False}, needs=[ACCUMULATION]
)
LOOPS = (NO_SYNC, COALESCED, ONE_BACKWARD, BOUNDARY, UNMANAGED)
PLAIN_BACKWARD = Trait("loss.backward()")
OWN_DIVISION = Trait("scale_wrt_gas=False", needs=[ACCUMULATION], excludes=[PLAIN_BACKWARD])
#: These three read values and write them back.
GRADIENT_ACCESS = Trait("safe_set_full_grad", excludes=[UNMANAGED])
MASTER_ACCESS = Trait("safe_set_full_fp32_param")
STATE_ACCESS = Trait("safe_set_full_optimizer_state")

# Activation checkpointing

OWN_CHECKPOINT = Trait(
    "deepspeed.checkpointing.checkpoint", needs=[CHECKPOINTING], excludes=[traits.LORA], recomputes=True
)
OWN_NON_REENTRANT = Trait("non_reentrant_checkpoint", needs=[CHECKPOINTING], recomputes=True)
TORCH_REENTRANT = Trait("use_reentrant=True", needs=[CHECKPOINTING], excludes=[traits.LORA], recomputes=True)
CHECKPOINTS = (OWN_CHECKPOINT, OWN_NON_REENTRANT, TORCH_REENTRANT)

# Saving. The exports take the place of the weights that the job returns.

NODE_LOCAL = _config("use_node_local_storage", {"checkpoint": {"use_node_local_storage": True}}, needs=[SAVES])
TO_FP32 = Trait("zero_to_fp32", ration=2, saves=True)
SAVE_16BIT = _zero("save_16bit_model", {"stage3_gather_16bit_weights_on_model_save": True}, ration=1, saves=True)

# Pipelines

INTERVAL = _config(
    "activation_checkpoint_interval=1",
    {"pipeline": {"activation_checkpoint_interval": 1}},
    excludes=[CHECKPOINTING, traits.LORA],
    recomputes=True,
)
NON_REENTRANT_INTERVAL = _config(
    "pipeline.use_reentrant=false", {"pipeline": {"use_reentrant": False}}, needs=[INTERVAL], recomputes=True
)
BY_PARAMETERS = Trait(
    "partition_method=parameters",
    options={"pipeline": {"partition_method": "parameters"}},
    # The two calls of a module must stay on one stage.
    excludes=[traits.CALLED_TWICE, traits.LORA],
)
DYNAMIC_SHAPE = Trait("dynamic_shape", options={"pipeline": {"dynamic_shape": True}})
PARALLEL_WRITE = _config(
    "parallel_write.pipeline_stage", {"checkpoint": {"parallel_write": {"pipeline_stage": True}}}, needs=[SAVES]
)

# Mixtures of experts

STAGE_0 = _zero("ZeRO stage 0", {"stage": 0}, precisions=["fp32"])
STAGE_1 = _zero("ZeRO stage 1", {"stage": 1}, excludes=[STAGE_0])
FEWER_EXPERT_RANKS = Trait("half the ep_size")
CAPACITY = Trait("drop_tokens with room for all")


def offered(job: Job) -> list[Trait]:
    """Those that mean something in the cell, and that the installed release has."""
    stage, pipeline = zero_stage(job), is_pipeline(job)
    engine_loop = not pipeline
    flat = stage in (1, 2)
    # ZeRO refuses to scale before it reduces, unless it uses a plain all-reduce.
    scalings = [replace(one, needs=[NO_SCATTER]) if stage else one for one in (PRESCALE, PREDIVIDE)]
    # Pipelines without ZeRO always have the optimizer that this option is for.
    immediate = replace(IMMEDIATE_UPDATE, needs=[FP32_ACCUMULATION]) if stage else IMMEDIATE_UPDATE
    table = [
        (True, [CLASSIC_ADAM, CONFIG_ADAMW, OWN_KERNEL, FP32_COMMUNICATION, STATIC_SCALE]),
        (job.strategy == "zero0", [CONFIG_ADAM]),
        (job.devices > 1, [UNUSED_ON_ALL]),
        (engine_loop, [AUTOCAST, NODE_LOCAL, BOUNDARY, ONE_BACKWARD, UNMANAGED, OWN_DIVISION, *CHECKPOINTS]),
        (engine_loop and stage < 2, [NO_SYNC]),
        (engine_loop and stage < 3, [SUMMED]),
        (engine_loop and not is_moe(job), [SAVE_16BIT]),
        (engine_loop and stage > 0, [PLAIN_BACKWARD, COALESCED, GRADIENT_ACCESS]),
        (engine_loop and stage > 0 and not is_moe(job), [TO_FP32]),
        (stage > 0, [FP32_ACCUMULATION, BF16_MASTERS, SMALL_BUCKETS, ONE_BUCKET, MASTER_ACCESS]),
        (stage == 1 or job.strategy == "pipeline", [immediate]),
        (job.strategy == "zero1", [OFFLOAD]),
        (not is_moe(job), scalings),
        (stage > 0 and not is_moe(job), [NO_SCATTER, SCATTERED, STATE_ACCESS]),
        (flat, [ONE_RANK_BUCKETS, ROUND_ROBIN, NO_ALLGATHER, ALIGNED]),
        (flat and engine_loop, [OVERLAP]),
        (flat and not offloads(job), [NO_NORM]),
        (stage == 3, [NO_OVERLAP, SUB_GROUPS, PERSISTENCE, NO_PREFETCH, FEW_LIVE, NO_REUSE, LEAVES]),
        (stage == 3, [FETCH_BY_REDUCE, FETCH_ONE_BY_ONE, ZERO_INIT, EMPTIED_CACHE]),
        (job.strategy == "zero3" and job.precision == "bf16", [UNCAST]),
        (job.strategy == "zero3" and job.devices > 2, [SECONDARY_SHARDS]),
        (job.strategy == "zero3-offload", [PARAMETERS_STAY, OPTIMIZER_STAYS]),
        (pipeline, [INTERVAL, NON_REENTRANT_INTERVAL, BY_PARAMETERS, DYNAMIC_SHAPE, PARALLEL_WRITE]),
        (is_moe(job), [STAGE_0, STAGE_1, CAPACITY]),
        (is_moe(job) and job.devices > 1, [FEWER_EXPERT_RANKS]),
    ]
    return [trait for applies, row in table if applies for trait in row if _is_released(trait)]


def _keys(table: Mapping[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        yield from _keys(value) if isinstance(value, Mapping) else [key]


_ZERO_KEYS = {key for name, own in DeepSpeedZeroConfig.model_fields.items() for key in (name, own.alias)}
_CONSTANTS = {value for value in vars(constants).values() if isinstance(value, str)}
_FUNCTIONS = {
    NO_SYNC: hasattr(DeepSpeedEngine, "no_sync"),
    COALESCED: hasattr(DeepSpeedEngine, "coalesce_grad_reduction"),
    PLAIN_BACKWARD: hasattr(DeepSpeedEngine, "scale"),
    GRADIENT_ACCESS: hasattr(deepspeed.utils, "safe_set_full_grad"),
    DYNAMIC_SHAPE: "dynamic_shape" in inspect.signature(PipelineModule).parameters,
    BF16_MASTERS: BF16_MASTERS.name in _CONSTANTS,
}


def _is_released(trait: Trait) -> bool:
    config = dict(trait.options.get("config", {}))
    zero = config.pop("zero_optimization", {})
    # The keys of this table have no constants.
    config.pop("pipeline", None)
    return _FUNCTIONS.get(trait, True) and set(zero) <= _ZERO_KEYS and {*config, *_keys(config)} <= _CONSTANTS
