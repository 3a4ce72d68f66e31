"""A job as `TrainingArguments`, in the spelling of the installed release."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from trainmatrix_kit.frameworks import accelerate_state
from trainmatrix_kit.job import AdamW, Job
from trainmatrix_kit.pytorch import await_rendezvous
from trainmatrix_kit.traits import merged

FIELDS = {field.name: field for field in dataclasses.fields(TrainingArguments)}
#: Older releases take FSDP's strategy as words in `fsdp`. Newer ones take `fsdp=True`, and all else in `fsdp_config`.
FSDP_BY_WORDS = "FSDPOption" in str(FIELDS["fsdp"].type)
FSDP_VERSIONS = (1,) if FSDP_BY_WORDS else (1, 2)

_STARTED_WITH = frozenset(os.environ)
_STARTED_WITH_TF32 = torch.backends.cuda.matmul.allow_tf32


def training_arguments(job: Job, output_dir: Path, **changes: Any) -> TrainingArguments:
    """`changes` and the job's options may hold an `fsdp_config` or a `deepspeed`, which adds to the strategy's own."""
    _forget_last_trainer()
    if job.accelerator == "cuda":
        # For a compiled model, Accelerate turns it on for the rest of the process.
        torch.backends.cuda.matmul.allow_tf32 = _STARTED_WITH_TF32
    changes = merged(job.options.get("arguments", {}), changes)
    share = job.batch_size // job.devices
    settings: dict[str, Any] = {
        "output_dir": str(output_dir),
        "use_cpu": job.accelerator == "cpu",
        "bf16": job.precision == "bf16",
        "fp16": job.precision == "fp16",
        "seed": job.seed % 2**31,
        **_length(job),
        **_optimizer(job),
        "per_device_train_batch_size": share,
        "per_device_eval_batch_size": share,
        "gradient_accumulation_steps": job.accumulation,
        "max_grad_norm": job.clip or 0.0,
        "save_strategy": "steps" if job.save_to else "no",
        "save_steps": job.steps,
        "logging_steps": 1,
        "disable_tqdm": True,
        "report_to": "none",
    }
    if "average_tokens_across_devices" in FIELDS:
        # Off by default in the first releases that have it.
        settings["average_tokens_across_devices"] = job.devices > 1
    if job.workload.branch_samples or job.unfrozen_after():
        # With activation checkpointing it is off by default.
        settings["ddp_find_unused_parameters"] = True
    if not job.shuffle and "train_sampling_strategy" in FIELDS:
        settings["train_sampling_strategy"] = "sequential"
    if job.strategy.startswith("fsdp"):
        settings |= _fsdp(job, changes.pop("fsdp_config", {}))
        if job.accelerator == "cuda":
            # Offloaded shards need gloo beside NCCL: see `test_offloads_with_default_backend`. A cell forms its group
            # once, and scenarios turn offload on in the other FSDP strategies too.
            settings["ddp_backend"] = "cuda:nccl,cpu:gloo"
    elif job.strategy.startswith("deepspeed"):
        from trainmatrix_kit.frameworks.deepspeed_engine import plugin_config

        settings["deepspeed"] = merged(plugin_config(job) | {"gradient_clipping": "auto"}, changes.pop("deepspeed", {}))
    settings |= changes
    if settings.get("accelerator_config", {}).get("split_batches"):
        settings["per_device_train_batch_size"] *= job.devices
        settings["per_device_eval_batch_size"] *= job.devices
    await_rendezvous()
    return TrainingArguments(**settings)


def _length(job: Job) -> dict[str, Any]:
    """The Trainer's schedules depend on it, so a job that stops early still names their whole length."""
    steps = len(job.lr_factors) or job.steps
    # The Trainer rounds a part of an epoch up to whole steps.
    return (
        {"num_train_epochs": (steps - 0.5) / job.steps_per_epoch} if "epochs" in job.options else {"max_steps": steps}
    )


def _optimizer(job: Job) -> dict[str, Any]:
    own = job.optimizer
    if not (job.options.get("optimizer") or job.lr_factors):
        return {}
    if not isinstance(own, AdamW):
        return {"learning_rate": own.lr}
    moments = {"adam_beta1": own.betas[0], "adam_beta2": own.betas[1], "adam_epsilon": own.eps}
    return {"learning_rate": own.lr, "weight_decay": own.weight_decay, **moments}


def _fsdp(job: Job, config: dict[str, Any]) -> dict[str, Any]:
    """The version of FSDP is the release's default, unless `config` names one."""
    strategy = "shard_grad_op" if job.strategy == "fsdp-shard-grad-op" else "full_shard"
    # The first version broadcasts rank 0's weights by default, and can do so only between GPUs.
    config = {"cpu_offload": job.strategy == "fsdp-offload", "sync_module_states": job.accelerator == "cuda", **config}
    if FSDP_BY_WORDS:
        return {"fsdp": f"{strategy} auto_wrap{' offload' * config['cpu_offload']}", "fsdp_config": config}
    reshard = strategy if config.get("version") == 1 else strategy == "full_shard"
    return {"fsdp": True, "fsdp_config": {"reshard_after_forward": reshard, **config}}


def _forget_last_trainer() -> None:
    """Older releases hand their settings to Accelerate through variables, which they never remove."""
    for name in os.environ.keys() - _STARTED_WITH:
        if name.startswith(("ACCELERATE_", "FSDP_")):
            del os.environ[name]
    accelerate_state.reset()
