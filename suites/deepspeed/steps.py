"""One optimizer step, in each of the ways that DeepSpeed lets a loop drive it."""

from collections.abc import Callable
from contextlib import nullcontext

import options
import torch
import torch.distributed as dist
from batches import MicroBatch, weighted_loss
from deepspeed import utils
from strategies import is_pipeline, zero_stage
from torch import Tensor

from trainmatrix_kit.frameworks.deepspeed_engine import Engine
from trainmatrix_kit.job import AdamW, Job


def engine_accumulates(job: Job) -> bool:
    return not any(map(job.has, (options.NO_SYNC, options.COALESCED, options.ONE_BACKWARD)))


def take_step(engine: Engine, job: Job, window: list[MicroBatch], before: Callable[[int], None]) -> float:
    """Returns the loss. `before` is called with the number of each micro-batch but the first."""
    if engine_accumulates(job):
        _fit_accumulation(engine, window)
    loss = float(engine.train_batch(iter(window))) if is_pipeline(job) else _loop(engine, job, window, before)
    _rewrite_state(engine, job)
    if job.has(options.EMPTIED_CACHE):
        engine.empty_partition_cache()
    return loss


def _fit_accumulation(engine: Engine, window: list[MicroBatch]) -> None:
    """An epoch's last window may be shorter than the others."""
    if len(window) != engine.gradient_accumulation_steps():
        engine.set_train_batch_size(len(window) * engine.train_micro_batch_size_per_gpu() * engine.dp_world_size)
        # The engine steps whenever this count divides by the window's length.
        engine.micro_steps = 0


def _loop(engine: Engine, job: Job, window: list[MicroBatch], before: Callable[[int], None]) -> float:
    losses = []
    with engine.coalesce_grad_reduction() if job.has(options.COALESCED) else nullcontext():
        for number, (tokens, target) in enumerate(window):
            last = number == len(window) - 1
            if number:
                before(number)
            if job.has(options.BOUNDARY):
                engine.set_gradient_accumulation_boundary(last)
            with engine.no_sync() if job.has(options.NO_SYNC) and not last else nullcontext():
                losses.append(weighted_loss(engine(tokens), target))
                if not job.has(options.ONE_BACKWARD):
                    _backward(engine, job, losses[-1], len(window))
            if not last and not any(map(job.has, options.LOOPS)):
                engine.step()
    total = torch.stack(losses).sum()
    if job.has(options.ONE_BACKWARD):
        _backward(engine, job, total, len(window))
    if job.has(options.GRADIENT_ACCESS):
        for parameter in _writable(engine, job):
            if (gradient := utils.safe_get_full_grad(parameter)) is not None:
                utils.safe_set_full_grad(parameter, gradient)
    engine.step()
    total = total.detach()
    dist.all_reduce(total)
    return float(total) / len(window) / dist.get_world_size()


def _backward(engine: Engine, job: Job, loss: Tensor, micro_batches: int) -> None:
    if job.has(options.SUMMED):
        loss = loss / engine.dp_world_size
    if job.has(options.OWN_DIVISION) or not engine_accumulates(job):
        loss = loss / micro_batches
    if job.has(options.PLAIN_BACKWARD):
        engine.scale(loss).backward()
    else:
        engine.backward(loss, scale_wrt_gas=not job.has(options.OWN_DIVISION))


def _writable(engine: Engine, job: Job) -> list[Tensor]:
    """ZeRO-3's setters raise on only some ranks if a shard is padded. `test_writes_padded_shards` shows it."""
    trained = [parameter for parameter in engine.module.parameters() if parameter.requires_grad]
    return [parameter for parameter in trained if zero_stage(job) < 3 or parameter.ds_numel % job.devices == 0]


def _rewrite_state(engine: Engine, job: Job) -> None:
    """Only some tensors, since each read is a collective."""
    key = "exp_avg" if isinstance(job.optimizer, AdamW) else "momentum_buffer"
    for parameter in _writable(engine, job)[::5]:
        if job.has(options.MASTER_ACCESS):
            utils.safe_set_full_fp32_param(parameter, utils.safe_get_full_fp32_param(parameter))
        if job.has(options.STATE_ACCESS):
            utils.safe_set_full_optimizer_state(parameter, utils.safe_get_full_optimizer_state(parameter, key), key)
