"""Training on one device, and with whole replicas. Every strategy overrides what differs from one device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar

import checkpoints
import optimizers
import options
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

from trainmatrix_kit import Job, Layout, Step, pytorch, traits
from trainmatrix_kit.workloads import Weights


class Single:
    scaler_class = torch.amp.GradScaler
    #: False where the strategy has a mixed precision of its own.
    autocasts = True
    #: The arguments of `StateDictOptions`, where no rank has the whole model and so `get_state_dict` is needed.
    state_options: ClassVar[dict[str, bool] | None] = None

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        self.dtype = pytorch.DTYPES[job.precision]
        self.rank = checkpoints.own_rank()
        self.replicas = self.layout(job.devices).replicas or job.devices
        self.replica = self.rank // (job.devices // self.replicas)
        #: The ranks that have the other shares of the data. None means all ranks.
        self.replica_group: dist.ProcessGroup | None = None
        #: The first of the ranks that draw the same random numbers as this one.
        self.random_stream = self.rank
        #: What the reduction divides the sum of the replicas' gradients by.
        self.divisor = job.options.get("divide_factor", self.replicas)
        self.model = _model_for(job).to(device)
        self.split()
        if job.has(options.CHECKPOINT_WRAPPER):
            self.model.blocks = nn.ModuleList(map(checkpoint_wrapper, self.model.blocks))
        self.module = self.wrap()
        self.optimizer = self.make_optimizer()
        self.checkpoint = self.make_checkpoint()
        self.scaler = self.scaler_class(
            device.type, init_scale=job.loss_scale, growth_interval=job.growth_interval, enabled=job.precision == "fp16"
        )

    @staticmethod
    def layout(devices: int) -> Layout:
        return Layout()

    def split(self) -> None:
        """Divide single layers among the ranks, before anything wraps them."""

    def wrap(self) -> nn.Module:
        return self.model

    def make_optimizer(self) -> torch.optim.Optimizer:
        return optimizers.optimizer_for(self.job, self.module)

    def make_checkpoint(self) -> checkpoints.Plain:
        if self.state_options is None and "state" not in self.job.options:
            return checkpoints.Plain(self.model, self.optimizer)
        settings = StateDictOptions(**(self.state_options or {}) | self.job.options.get("state", {}))
        kind = checkpoints.Full if settings.full_state_dict else checkpoints.Distributed
        kind = checkpoints.Asynchronous if self.job.has(traits.ASYNCHRONOUS_SAVES) else kind
        return kind(self.module, self.optimizer, settings)

    def autocast(self) -> AbstractContextManager[None]:
        if self.autocasts and self.dtype != torch.float32:
            return torch.autocast(self.device.type, dtype=self.dtype)
        return nullcontext()

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        """Around the forward and backward pass. By default, gradients are reduced after a step's last one only."""
        syncs = last or self.job.has(options.ALWAYS_SYNC) or not hasattr(self.module, "no_sync")
        with nullcontext() if syncs else self.module.no_sync():
            yield

    def logits(self, tokens: Tensor) -> Tensor | None:
        with self.autocast():
            return pytorch.whole(self.module(tokens.to(self.device)))

    def backward(self, step: Step, events: pytorch.Events) -> list[float]:
        """Accumulate the step's gradients, and return its loss if this rank has it."""
        total = torch.zeros((), device=self.device)
        # The replicas' losses are parts of a sum, so the reduction's division is undone.
        factor = -self.divisor if self.job.has(options.MAXIMIZE) else self.divisor
        loss_sum = _from_log_softmax if self.job.has(options.LOG_SOFTMAX) else pytorch.loss_sum
        for position, batch in enumerate(step.batches):
            events.before(step.index, position)
            tokens, labels = (torch.from_numpy(array).to(self.device) for array in (batch.tokens, batch.labels))
            with self.micro_batch(last=batch is step.batches[-1]):
                with self.autocast():
                    loss = pytorch.whole(loss_sum(self.module(tokens), labels)) / step.labels
                self.scaler.scale(loss * factor).backward()
            total += loss.detach()
        if self.replicas > 1:
            dist.all_reduce(total, group=self.replica_group)
        return [total.item()]

    def clip(self, limit: float) -> Tensor:
        return pytorch.whole(nn.utils.clip_grad_norm_(self.module.parameters(), limit))

    def weights(self) -> Weights:
        return pytorch.arrays(self.model.named_parameters())

    def optimizer_state(self) -> list[Tensor]:
        return pytorch.optimizer_state(self.optimizer)


def _from_log_softmax(logits: Tensor, labels: Tensor) -> Tensor:
    targets = (labels[..., None] == torch.arange(logits.shape[-1], device=labels.device)).float()
    if isinstance(logits, DTensor):
        targets = distribute_tensor(targets, logits.device_mesh, logits.placements)
    return -(logits.float().log_softmax(-1) * targets).sum()


def _model_for(job: Job) -> pytorch.Transformer:
    model = pytorch.Transformer(job)
    if job.has(options.TRAINABLE_STATE):
        # The checkpoint leaves the frozen weights out, so they come from the base model.
        base = job.workload.initial_weights(job.seed)
        for name in (*job.workload.frozen, *job.unfrozen_after()):
            model.get_parameter(name).detach().copy_(torch.from_numpy(base[name]))
    for block in model.blocks:
        if job.has(options.REENTRANT):
            block.checkpoint = partial(checkpoint.checkpoint, use_reentrant=True)
        if job.has(options.SELECTIVE):
            kept = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
            block.checkpoint = partial(checkpoint.checkpoint, use_reentrant=False, context_fn=kept)
    return model


class Ddp(Single):
    def wrap(self) -> nn.Module:
        device_ids = [self.device] if self.device.type == "cuda" else None
        settings = pytorch.ddp_settings(self.job) | self.job.options.get("ddp", {})
        module = DistributedDataParallel(self.model, device_ids=device_ids, **settings)
        if name := self.job.options.get("comm_hook"):
            observed = self.model.witness.observed

            def watched(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
                observed.add(name)
                return getattr(default_hooks, name)(group, bucket)

            module.register_comm_hook(None, watched)
        return module


class Zero1(Ddp):
    @staticmethod
    def layout(devices: int) -> Layout:
        return Layout(optimizer_shards=devices, uneven=True)

    def make_optimizer(self) -> torch.optim.Optimizer:
        build = partial(ZeroRedundancyOptimizer, **self.job.options.get("zero", {}))
        return optimizers.optimizer_for(self.job, self.module, build)

    def optimizer_state(self) -> list[Tensor]:
        return pytorch.optimizer_state(self.optimizer.optim)


class Split(Single):
    """A strategy under which no rank has the whole model, so that it needs a distributed checkpoint."""

    state_options: ClassVar[dict[str, bool]] = {}

    @staticmethod
    def layout(devices: int) -> Layout:
        return split_into(devices)


def split_into(shards: int, replicas: int | None = None) -> Layout:
    """With `replicas`, the model is split by its layers' shapes or by whole layers, and so unevenly."""
    uneven = replicas is not None
    return Layout(
        parameter_shards=shards, gradient_shards=shards, optimizer_shards=shards, replicas=replicas, uneven=uneven
    )
