"""A job's DeepSpeed configuration and engine."""

import gc
from functools import partial
from typing import Any

import deepspeed
import experts
import options
import schedules
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils import set_z3_leaf_modules
from pipelines import end_pipelines, pipeline_of
from steps import engine_accumulates
from strategies import is_moe, is_pipeline, offloads, replicas, stages, zero_stage
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainmatrix_kit.frameworks.deepspeed_engine import Engine, precision_config
from trainmatrix_kit.job import Job
from trainmatrix_kit.pytorch import (
    DTYPES,
    Block,
    Transformer,
    await_rendezvous,
    device_of,
    optimizer_for,
    optimizer_settings,
    parameter_groups,
    schedule_for,
)
from trainmatrix_kit.traits import merged

#: The bucket size in elements. The workload fills several such buckets, as a real model does at the default size.
_BUCKET = 6000
_CHECKPOINTS = {
    options.OWN_CHECKPOINT: deepspeed.checkpointing.checkpoint,
    options.OWN_NON_REENTRANT: deepspeed.checkpointing.non_reentrant_checkpoint,
    options.TORCH_REENTRANT: partial(checkpoint, use_reentrant=True),
}


def join_ranks(accelerator: str) -> None:
    """Call this before a job makes its model."""
    # ZeRO's hooks keep every engine alive, and each new engine collects garbage, which would scan them all again.
    gc.collect()
    gc.freeze()
    device_of(accelerator)
    await_rendezvous()
    deepspeed.init_distributed()


def configuration(job: Job) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": zero_stage(job),
        "reduce_bucket_size": _BUCKET,
        "allgather_bucket_size": _BUCKET,
        "stage3_prefetch_bucket_size": _BUCKET,
        # By default small tensors stay whole, and all of this model's are small.
        "stage3_param_persistence_threshold": 0,
    }
    if offloads(job):
        tables = ["offload_optimizer", "offload_param"] if zero_stage(job) == 3 else ["offload_optimizer"]
        zero |= {table: {"device": "cpu", "pin_memory": job.accelerator == "cuda"} for table in tables}
    standard = {
        "train_micro_batch_size_per_gpu": job.batch_size // replicas(job),
        "gradient_accumulation_steps": job.accumulation if engine_accumulates(job) else 1,
        "gradient_clipping": job.clip or 0.0,
        "steps_per_print": 10**6,
        "zero_optimization": zero,
        # ZeRO asks for these before it takes torch's SGD, or any torch optimizer with offload.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **precision_config(job),
    }
    return merged(standard, job.options.get("config", {}))


def engine_for(job: Job, model: Transformer, *, universal: bool = False, **arguments: Any) -> Engine:
    """A job has only one engine, so this first destroys the previous job's pipeline."""
    end_pipelines()
    config = merged(configuration(job), {"checkpoint": {"load_universal": universal}})
    module = _module(job, model, config)
    own = set(module.parameters())
    groups = parameter_groups(job, (named for named in experts.named_parameters(model) if named[1] in own))
    if is_moe(job):
        named = [group | {"name": f"group {number}"} for number, group in enumerate(groups)]
        groups = split_params_into_different_moe_groups_for_optimizer(named)
    if "schedule" in job.options:
        config["scheduler"] = schedules.configuration(job, groups)
    else:
        arguments["lr_scheduler"] = partial(schedule_for, job)
    if "optimizer" in job.options:
        config["optimizer"] = merged({"params": optimizer_settings(job)[1]}, job.options["optimizer"])
        arguments["model_parameters"] = groups
    else:
        arguments["optimizer"] = optimizer_for(job, groups)
    return deepspeed.initialize(model=module, config=config, **arguments)[0]


def _module(job: Job, model: Transformer, config: dict[str, Any]) -> nn.Module:
    for trait, function in _CHECKPOINTS.items():
        if job.has(trait):
            for block in model.blocks:
                block.checkpoint = function
    if is_moe(job):
        experts.spread(job, model)
    if job.has(options.LEAVES):
        set_z3_leaf_modules(model, [Block])
    if job.has(options.ZERO_INIT):
        if not (job.has(options.UNCAST) or job.has(options.AUTOCAST)):
            for parameter in model.parameters():
                parameter.data = parameter.data.to(DTYPES[job.precision])
        deepspeed.zero.Init(module=model, config_dict_or_path=config)
    return pipeline_of(model, stages(job), **job.options.get("pipeline", {})) if is_pipeline(job) else model
