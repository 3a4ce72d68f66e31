"""The options that people give Accelerate, as traits. The kit's loop and strategies.py take them from `Job.options`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import accelerate
import installed
import torch
from accelerate import utils
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.distributed.fsdp import MixedPrecision

from trainmatrix_kit import AdamW, Job, Offer, Trait, pytorch, traits
from trainmatrix_kit.traits import ACCUMULATION, MORE_DEVICES, SAVES, setting

#: For each observable option, how it shows on the prepared model.
SIGNS: dict[Trait, Callable[[Any], object]] = {}


def _argument(table: str, name: str, value: object = True, **more: Any) -> Trait:
    return Trait(name if value is True else f"{name}={value}", options={table: {name: value}}, **more)


def _seen(trait: Trait, sign: Callable[[Any], object]) -> Trait:
    SIGNS[trait] = sign
    return replace(trait, observable=True)


# The loop

SYNC_EACH_BATCH = _argument("accumulation", "sync_each_batch", needs=[ACCUMULATION])
#: A window then runs on into the next epoch.
ACROSS_EPOCHS = _argument(
    "accumulation", "sync_with_dataloader", False, needs=[ACCUMULATION], excludes=[traits.SHORT_WINDOW]
)
#: The schedule then counts in processes, so its saved position means another step on more of them.
WHOLE_BATCHES = _argument("loader", "split_batches", False, excludes=[MORE_DEVICES])
DISPATCH = _argument("loader", "dispatch_batches")
_SKIPS_TOO_FEW = (traits.RESUME, WHOLE_BATCHES, DISPATCH)
LOOP = (
    SYNC_EACH_BATCH,
    ACROSS_EPOCHS,
    _argument("accumulation", "adjust_scheduler", False, needs=[ACCUMULATION]),
    _argument("accelerator", "step_scheduler_with_optimizer", False),
    WHOLE_BATCHES,
    DISPATCH,
    Trait("unwrap_model", options={"unwrap_model": True}, needs=[traits.STATE_READ]),
)

# Wherever DeepSpeed does not take the step

NO_SYNC = Trait(
    "no_sync by hand", options={"no_sync": True}, needs=[ACCUMULATION], excludes=[SYNC_EACH_BATCH, ACROSS_EPOCHS]
)
AUTOMATIC_NAMING = Trait("automatic_checkpoint_naming", needs=[SAVES])
TWICE = Trait("preparing twice", options={"prepare": "twice"})
#: FSDP 2 refuses it.
MODEL_FIRST = Trait("preparing the model first", options={"prepare": "model first"}, excludes=[TWICE])
KEPT_GRADIENTS = _argument("zero_grad", "set_to_none", False)
NATIVE = (
    *LOOP,
    NO_SYNC,
    AUTOMATIC_NAMING,
    TWICE,
    KEPT_GRADIENTS,
    Trait("accelerator.autocast", options={"autocast": True}, precisions=["bf16", "fp16"]),
)
UNSHARDED = (
    *NATIVE,
    MODEL_FIRST,
    Trait("preparing separately", options={"prepare": "separately"}, excludes=[TWICE, MODEL_FIRST]),
    _argument("save_state", "safe_serialization", False, needs=[SAVES]),
)

# DDP

#: DDP documents that the weights in use must then stay the same.
STATIC_GRAPH = _seen(
    _argument("ddp", "static_graph", excludes=[traits.UNUSED_ON_RANKS, traits.UNFROZEN]), lambda ddp: ddp.static_graph
)


def _comm_hook(precision: str) -> Trait:
    hook = getattr(getattr(utils, "DDPCommunicationHookType", None), precision.upper(), None)
    trait = Trait(f"comm_hook={precision}", options={"ddp": {"comm_hook": hook}}, precisions=[precision])
    return _seen(trait, lambda ddp: ddp._comm_hooks)


DDP = (
    STATIC_GRAPH,
    _seen(_argument("ddp", "find_unused_parameters"), lambda ddp: ddp.find_unused_parameters),
    _seen(_argument("ddp", "gradient_as_bucket_view"), lambda ddp: ddp.gradient_as_bucket_view),
    # The compiler refuses buckets below 1 MB.
    _seen(_argument("ddp", "bucket_cap_mb", 0.01, excludes=[traits.COMPILE]), lambda ddp: ddp.bucket_bytes_cap < 2**20),
    _seen(_argument("ddp", "broadcast_buffers", False), lambda ddp: not ddp.broadcast_buffers),
    _comm_hook("bf16"),
    _comm_hook("fp16"),
)

# FSDP

#: The units are then the attentions and the MLPs.
BY_SIZE = Trait("size_based_wrap", options={"fsdp": {"auto_wrap_policy": "size_based_wrap", "min_num_params": 4000}})
NO_WRAP = Trait("no_wrap", options={"fsdp": {"auto_wrap_policy": "no_wrap"}}, excludes=[BY_SIZE])
#: Accelerate checkpoints the modules that the policy wraps.
FSDP_CHECKPOINTING = _seen(
    _argument("fsdp", "activation_checkpointing", excludes=[NO_WRAP], recomputes=True),
    lambda model: any(isinstance(module, CheckpointWrapper) for module in model.modules()),
)
SHARDED = (*NATIVE, BY_SIZE, NO_WRAP, FSDP_CHECKPOINTING)


def _sharding(name: str, **more: Any) -> Trait:
    return _seen(_argument("fsdp", "sharding_strategy", name, **more), lambda fsdp: fsdp.sharding_strategy.name == name)


SHARDED_STATE = _argument("fsdp", "state_dict_type", "SHARDED_STATE_DICT", needs=[SAVES])
SHARD_GRAD_OP = _sharding("SHARD_GRAD_OP")
NO_SHARD = _sharding("NO_SHARD", excludes=[SHARD_GRAD_OP])
#: A unit's weights are then one tensor, which is in one group and is frozen as a whole.
FLAT = _argument(
    "fsdp",
    "use_orig_params",
    False,
    needs=[MODEL_FIRST],
    excludes=[traits.GROUPS, traits.FROZEN, traits.UNFROZEN, traits.LORA, traits.COMPILE],
)
#: The default is a trait too. Otherwise its alternatives would be in every job.
FULL_SHARD = Trait("FULL_SHARD by blocks", excludes=[SHARD_GRAD_OP, NO_SHARD, BY_SIZE, NO_WRAP])
FSDP = (
    FULL_SHARD,
    *SHARDED,
    MODEL_FIRST,
    SHARDED_STATE,
    SHARD_GRAD_OP,
    NO_SHARD,
    _seen(FLAT, lambda fsdp: not fsdp._use_orig_params),
    _seen(_argument("fsdp", "backward_prefetch", "BACKWARD_PRE"), lambda fsdp: fsdp.backward_prefetch),
    _seen(_argument("fsdp", "forward_prefetch"), lambda fsdp: fsdp.forward_prefetch),
    _seen(_argument("fsdp", "limit_all_gathers", False), lambda fsdp: not fsdp.limit_all_gathers),
)

FULL_STATE = _argument("fsdp", "state_dict_type", "FULL_STATE_DICT", needs=[SAVES])
#: The model moves to the meta device, after which only a `tie_weights` method of its own could tie it again.
RAM_EFFICIENT = _argument("fsdp", "cpu_ram_efficient_loading", excludes=[traits.TIED])
REPLICATED = _seen(
    Trait("dp_replicate_size=2", excludes=[MORE_DEVICES]), lambda model: next(model.parameters()).device_mesh.ndim == 2
)
STAYS_WHOLE = _argument("fsdp", "reshard_after_forward", False)
RESHARDED = Trait("resharding by blocks", excludes=[STAYS_WHOLE, BY_SIZE, NO_WRAP])
FSDP2 = (RESHARDED, *SHARDED, FULL_STATE, RAM_EFFICIENT, STAYS_WHOLE)


def _reduction_in_fp32(job: Job) -> Trait:
    dtypes = {"param_dtype": pytorch.DTYPES[job.precision], "reduce_dtype": torch.float32}
    kind = MixedPrecision if job.strategy == "fsdp" else getattr(torch.distributed.fsdp, "MixedPrecisionPolicy", dict)
    policy = {"mixed_precision_policy": kind(**dtypes)}
    return Trait("reduce_dtype=fp32", options={"fsdp": policy}, precisions=["bf16", "fp16"])


# DeepSpeed


def _zero(name: str, settings: dict[str, Any], **more: Any) -> Trait:
    return Trait(name, options={"deepspeed": {"zero_optimization": settings}}, **more)


#: Without ZeRO the engine reports no gradient norm in fp32, and in bf16 it has no master weights.
STAGE_0 = _zero("zero_stage=0", {"stage": 0}, excludes=[traits.CLIPPING], precisions=["fp32"])
STAGE_1 = _zero("zero_stage=1", {"stage": 1}, excludes=[STAGE_0])
#: Every rank must gather the same weights in the same order. Its universal checkpoints are the deepspeed suite's.
STAGE_3 = _zero(
    "zero_stage=3",
    {
        "stage": 3,
        "stage3_param_persistence_threshold": 100,
        "stage3_prefetch_bucket_size": 8192,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    excludes=[STAGE_0, STAGE_1, traits.UNUSED_ON_RANKS, traits.COMPILE, MORE_DEVICES],
)
#: The default is a trait too. Otherwise the other stages would be in every job.
STAGE_2 = _zero("zero_stage=2", {"stage": 2}, excludes=[STAGE_0, STAGE_1, STAGE_3])
_ADAM = {"lr": "auto", "weight_decay": "auto", "betas": AdamW().betas, "eps": AdamW().eps, "torch_adam": True}
DUMMY_OPTIM = Trait(
    "DummyOptim",
    options={"deepspeed": {"optimizer": {"type": "AdamW", "params": _ADAM}}},
    needs=[traits.ADAMW],
    excludes=[traits.FUSED_OPTIMIZER],
)
_WARM_UP = {
    "warmup_min_lr": AdamW().lr / 2,
    "warmup_max_lr": "auto",
    "warmup_num_steps": "auto",
    "warmup_type": "linear",
}
#: The engine steps the schedule after the optimizer, from -1, so two steps have the least rate. Groups share it.
DUMMY_SCHEDULER = Trait(
    "DummyScheduler",
    setting(lr_factors=(0.5, 0.5, 0.75, 1.0)),
    options={
        "deepspeed": {"scheduler": {"type": "WarmupLR", "params": _WARM_UP}},
        "DummyScheduler": {"warmup_num_steps": 2},
    },
    needs=[DUMMY_OPTIM],
    excludes=[traits.GROUPS, traits.OVERFLOW],
)
OFFLOAD = Trait(
    "offload_optimizer",
    options={
        "deepspeed": {
            "zero_optimization": {"offload_optimizer": {"device": "cpu"}},
            "zero_force_ds_cpu_optimizer": False,
        }
    },
    excludes=[STAGE_0],
)
DEEPSPEED = (*LOOP, STAGE_2, STAGE_0, STAGE_1, STAGE_3, DUMMY_OPTIM, DUMMY_SCHEDULER, OFFLOAD)


def _of_strategy(job: Job) -> Sequence[Trait]:
    if job.strategy == "fsdp":
        return (*FSDP, _reduction_in_fp32(job))
    if job.strategy == "fsdp2":
        meshes = [REPLICATED] if job.devices >= 4 and hasattr(accelerate, "ParallelismConfig") else []
        return (*FSDP2, _reduction_in_fp32(job), *meshes)
    if job.strategy == "deepspeed-zero2":
        return DEEPSPEED
    return (*UNSHARDED, *DDP) if job.devices > 1 else UNSHARDED


def _suspects(job: Job) -> list[Collection[Trait]]:
    """The known issues of suite.toml."""
    suspects: list[Collection[Trait]] = []
    if job.strategy == "ddp" and job.devices > 1:
        suspects += [[STATIC_GRAPH, ACCUMULATION], _SKIPS_TOO_FEW]
    if job.strategy == "fsdp" and job.accelerator == "cpu":
        suspects.append([traits.ADAMW, traits.RESUME])
    if job.strategy == "fsdp":
        suspects += [[traits.RESUME, SHARDED_STATE], [traits.OVERFLOW, traits.FUSED_OPTIMIZER]]
    if job.strategy == "fsdp2":
        suspects.append([traits.ADAMW, traits.SAVE_FIRST])
    return suspects


def _conflicts(job: Job) -> list[Collection[Trait]]:
    # The loader's known issue is the same under every strategy, so only `ddp` spends jobs on it.
    conflicts: list[Collection[Trait]] = [] if job.strategy in ("single", "ddp") else [_SKIPS_TOO_FEW]
    if job.strategy == "fsdp":
        # Compiling raises on some ranks while FSDP holds sharded gradients, which the lightning suite shows.
        conflicts += [(traits.COMPILE, SYNC_EACH_BATCH), (traits.COMPILE, KEPT_GRADIENTS)]
    return conflicts


def added_to(common: Offer, job: Job) -> Offer:
    own = _of_strategy(job)
    declined = {**common.declined, **installed.unknown_options(own), **installed.without_package("peft", traits.LORA)}
    # The few jobs that save would seldom have LoRA.
    resumed_lora = [(traits.LORA, traits.RESUME)] if job.precision == "fp32" else []
    return Offer(
        traits=(*common.traits, traits.LORA, *own),
        declined=declined,
        conflicts=(*common.conflicts, *_conflicts(job)),
        suspects=(*common.suspects, *_suspects(job), *resumed_lora),
    )
