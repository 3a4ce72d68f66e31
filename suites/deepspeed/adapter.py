"""Trains the workload with `deepspeed.initialize`: the engine accumulates, clips, scales the loss and checkpoints."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import checkpoints
import experts
import exports
import options
import torch
import torch.distributed as dist
from batches import epoch_of, windows
from deepspeed.runtime import engine as engine_module
from engines import engine_for, join_ranks
from loading import load, loader_offer
from offers import offer
from steps import take_step
from strategies import expert_ranks, is_moe, is_pipeline, offloads, replicas, stages, zero_stage

from trainmatrix_kit.adapter import Layout, Reading, Trained
from trainmatrix_kit.frameworks.deepspeed_engine import Engine, Observer, loss_scale, master_weights, working_copies
from trainmatrix_kit.job import Job
from trainmatrix_kit.pytorch import Events, Transformer, memory_for, seed

__all__ = ["layout", "load", "loader_offer", "offer", "read", "train"]

WATCHED = "the norm that DeepSpeed's clip_grad_norm_ returns is noted, and passed on unchanged"


def layout(job: Job) -> Layout:
    zero = zero_stage(job)
    # A bf16 pipeline gets DeepSpeed's BF16_Optimizer, which shards its state even without ZeRO.
    sharded_optimizer = zero >= 1 or (is_pipeline(job) and job.precision == "bf16")
    return Layout(
        parameter_shards=job.devices if zero == 3 else expert_ranks(job) if is_moe(job) else stages(job),
        # By the time of the step, ZeRO-1 too has dropped the gradients of the other ranks' shards.
        gradient_shards=job.devices if zero >= 1 else stages(job),
        optimizer_shards=job.devices if sharded_optimizer else stages(job),
        reduces_each_micro_batch=zero >= 2,
        # Every rank has all parameters that are not an expert's.
        uneven=is_moe(job),
        replicas=replicas(job),
        parameters_offloaded=offloads(job) and zero == 3,
        optimizer_offloaded=offloads(job),
    )


def train(job: Job) -> Trained:
    with memory_for(job):
        return _train(job)


def _train(job: Job) -> Trained:
    join_ranks(job.accelerator)
    universal = job.resume_from is not None and checkpoints.needs_conversion(job.resume_from, job.devices)
    model = Transformer(job)
    engine = engine_for(job, model, universal=universal)
    observer = Observer(engine)
    events = Events(
        job=job,
        model=model,
        save=lambda folder, _: checkpoints.save(engine, folder),
        read=partial(_state_dicts, engine, job),
        forward=partial(_logits, engine, job),
        wrapped=engine,
    )
    seed(job, dist.get_rank())
    if job.resume_from:
        if universal:
            checkpoints.convert(job.resume_from)
        checkpoints.load(engine, job.resume_from)

    losses, norms, scales, rates = [], [], [], []
    for step, window in enumerate(windows(engine, job), engine.global_steps):
        events.before(step)
        rates.append(engine.get_lr()[0])
        with _clipped_norms(job) as found:
            losses.append(take_step(engine, job, window, partial(events.before, step)))
        if job.clip:
            norms.append(float(found[0] if found else engine.get_global_grad_norm()))
        if job.precision == "fp16":
            scales.append(loss_scale(engine))

    if job.save_to:
        checkpoints.save(engine, job.save_to)
    # A pipeline stage has only some of the parameters, and knows them by other names.
    own = set(engine.module.parameters())
    parameters = [(name, parameter) for name, parameter in experts.named_parameters(model) if parameter in own]
    model.witness.observed |= _options_at_work(engine)
    return Trained(
        weights=exports.as_exported(engine, job, master_weights(engine, parameters)),
        replicated=working_copies(engine, parameters),
        losses=losses,
        gradient_norms=norms,
        loss_scales=scales,
        learning_rates=rates,
        samples=model.witness.samples,
        evaluations=events.evaluations,
        evidence=observer.evidence(model.witness),
    )


def read(job: Job) -> Reading:
    """DeepSpeed has nothing that gathers the results of an evaluation."""
    join_ranks(job.accelerator)
    engine = engine_for(job, Transformer(job))
    if is_pipeline(job) and not engine.is_first_stage():
        return Reading(epochs=[])
    tokens = (torch.cat([batch["tokens"] for batch in epoch_of(engine, job, epoch)]) for epoch in range(2))
    return Reading(epochs=[job.workload.identify(epoch.numpy()) for epoch in tokens])


def _state_dicts(engine: Engine, job: Job) -> list[Sized]:
    weights = exports.saved_16bit(engine) if job.has(options.SAVE_16BIT) else engine.module.state_dict()
    return [weights, engine.optimizer.state_dict()]


def _logits(engine: Engine, job: Job, tokens: torch.Tensor) -> torch.Tensor | None:
    if not is_pipeline(job):
        return engine(tokens.to(engine.device))
    # The stages remember the shape of what they exchange, and this batch has another.
    engine.reset_activation_shape()
    batch = tokens, (torch.from_numpy(job.evaluation_batch().labels), torch.ones(()))
    _, logits = engine.eval_batch(iter([batch]), return_logits=True, num_micro_batches=1)
    engine.reset_activation_shape()
    return logits if engine.is_last_stage() else None


def _options_at_work(engine: Engine) -> set[str]:
    parameters = list(engine.module.parameters())
    seen = {
        options.AUTOCAST: all(parameter.dtype == torch.float32 for parameter in parameters),
        options.PERSISTENCE: any(getattr(parameter, "ds_persist", False) for parameter in parameters),
        options.SUB_GROUPS: len(getattr(engine.optimizer, "fp16_groups", [])) > len(engine.optimizer.param_groups),
    }
    return {trait.name for trait, at_work in seen.items() if at_work}


@contextmanager
def _clipped_norms(job: Job) -> Iterator[list[torch.Tensor]]:
    """In fp32 without ZeRO, the engine clips by this function and then forgets the norm that it found."""
    clip, found = engine_module.clip_grad_norm_, []

    def watched(*args: Any, **kwargs: Any) -> torch.Tensor:
        found.append(clip(*args, **kwargs))
        return found[-1]

    with mock.patch.object(engine_module, "clip_grad_norm_", watched if job.clip else clip):
        yield found
