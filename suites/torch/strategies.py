"""torch's parallel strategies. Each class overrides what differs from training on one device."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from trainmatrix_kit import Job, Layout, Step, pytorch
from trainmatrix_kit.workloads import Weights


class Single:
    scaler_class = torch.amp.GradScaler
    #: False where the strategy has a mixed precision of its own.
    autocasts = True

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        self.dtype = pytorch.DTYPES[job.precision]
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.replicas = self.layout(job.devices).replicas or job.devices
        self.replica = self.rank // (job.devices // self.replicas)
        self.random_stream = self.rank
        self.model = pytorch.Transformer(job).to(device)
        self.module = self.wrap()
        self.optimizer = self.make_optimizer()
        self.scaler = self.scaler_class(
            device.type, init_scale=job.loss_scale, growth_interval=job.growth_interval, enabled=job.precision == "fp16"
        )

    @staticmethod
    def layout(devices: int) -> Layout:
        return Layout()

    def wrap(self) -> nn.Module:
        return self.model

    def make_optimizer(self) -> torch.optim.Optimizer:
        return pytorch.optimizer_for(self.job, pytorch.parameter_groups(self.job, self.module.named_parameters()))

    def autocast(self) -> AbstractContextManager[None]:
        if self.autocasts and self.dtype != torch.float32:
            return torch.autocast(self.device.type, dtype=self.dtype)
        return nullcontext()

    def syncing(self, sync: bool) -> AbstractContextManager[None]:
        """Gradients are reduced after a step's last micro-batch only."""
        return nullcontext() if sync or not hasattr(self.module, "no_sync") else self.module.no_sync()

    def logits(self, tokens: Tensor) -> Tensor | None:
        with self.autocast():
            return self.module(tokens.to(self.device))

    def state_dicts(self) -> list[dict[str, object]]:
        return [self.module.state_dict(), self.optimizer.state_dict()]

    def backward(self, step: Step, events: pytorch.Events) -> list[float]:
        """Accumulate the step's gradients, and return its loss if this rank has it."""
        total = torch.zeros((), device=self.device)
        for position, batch in enumerate(step.batches):
            events.before(step.index, position)
            tokens, labels = (torch.from_numpy(array).to(self.device) for array in (batch.tokens, batch.labels))
            with self.syncing(batch is step.batches[-1]):
                with self.autocast():
                    loss = pytorch.loss_sum(self.module(tokens), labels) / step.labels
                # Gradients are averaged over the replicas, and their losses are parts of a sum.
                self.scaler.scale(loss * self.replicas).backward()
            total += loss.detach()
        if self.replicas > 1:
            dist.all_reduce(total)
        return [total.item()]

    def clip(self, limit: float) -> Tensor:
        return pytorch.whole(nn.utils.clip_grad_norm_(self.module.parameters(), limit))

    def weights(self) -> Weights:
        return pytorch.arrays(self.model.named_parameters())

    def optimizer_state(self) -> list[Tensor]:
        return pytorch.optimizer_state(self.optimizer)

    def save(self, folder: Path) -> None:
        if self.rank == 0:
            torch.save({"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}, folder / "all.pt")

    def load(self, folder: Path) -> None:
        state = torch.load(folder / "all.pt", map_location="cpu")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


class Ddp(Single):
    def wrap(self) -> nn.Module:
        device_ids = [self.device] if self.device.type == "cuda" else None
        return DistributedDataParallel(self.model, device_ids=device_ids, **pytorch.ddp_settings(self.job))


class Zero1(Ddp):
    @staticmethod
    def layout(devices: int) -> Layout:
        return Layout(optimizer_shards=devices, uneven=True)

    def make_optimizer(self) -> torch.optim.Optimizer:
        kind, settings = pytorch.optimizer_settings(self.job)
        return ZeroRedundancyOptimizer(self.module.parameters(), optimizer_class=kind, **settings)

    def optimizer_state(self) -> list[Tensor]:
        return pytorch.optimizer_state(self.optimizer.optim)

    def save(self, folder: Path) -> None:
        self.optimizer.consolidate_state_dict(to=0)
        super().save(folder)


class Split(Single):
    """A strategy under which no rank has the whole model, so that it needs a distributed checkpoint."""

    state_options = StateDictOptions()

    @staticmethod
    def layout(devices: int) -> Layout:
        return split_into(devices)

    def _state(self) -> dict[str, object]:
        model, optimizer = get_state_dict(self.module, self.optimizer, options=self.state_options)
        return {"model": model, "optimizer": optimizer}

    def save(self, folder: Path) -> None:
        dcp.save(self._state(), checkpoint_id=folder)

    def planner(self) -> dcp.LoadPlanner:
        return dcp.DefaultLoadPlanner()

    def load(self, folder: Path) -> None:
        state = self._state()
        dcp.load(state, checkpoint_id=folder, planner=self.planner())
        set_state_dict(
            self.module,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=self.state_options,
        )


def split_into(shards: int, replicas: int | None = None) -> Layout:
    """With `replicas`, the model is split by its layers' shapes or by whole layers, and so unevenly."""
    uneven = replicas is not None
    return Layout(
        parameter_shards=shards, gradient_shards=shards, optimizer_shards=shards, replicas=replicas, uneven=uneven
    )


class Fsdp(Split):
    scaler_class = ShardedGradScaler
    autocasts = False

    def wrap(self) -> nn.Module:
        return FullyShardedDataParallel(
            self.model,
            auto_wrap_policy=ModuleWrapPolicy({pytorch.Block}),
            mixed_precision=MixedPrecision(param_dtype=self.dtype, reduce_dtype=self.dtype),
            device_id=self.device,
        )

    def clip(self, limit: float) -> Tensor:
        return self.module.clip_grad_norm_(limit)

    def planner(self) -> dcp.LoadPlanner:
        # The default fails on a rank that holds none of a tensor's rows, as test_loads_few_rows shows.
        return dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)

    def weights(self) -> Weights:
        with FullyShardedDataParallel.summon_full_params(self.module, writeback=False):
            return pytorch.arrays(self.module.named_parameters())


class Fsdp2(Split):
    autocasts = False

    def mesh(self) -> dist.DeviceMesh:
        return pytorch.mesh(self.device.type, shard=self.job.devices)

    def wrap(self) -> nn.Module:
        policy = MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32)
        for module in (*self.model.blocks, self.model):
            fully_shard(module, mesh=self.mesh(), mp_policy=policy)
        return self.model

    def syncing(self, sync: bool) -> AbstractContextManager[None]:
        self.module.set_requires_gradient_sync(sync)
        return nullcontext()


class Hsdp(Fsdp2):
    @staticmethod
    def layout(devices: int) -> Layout:
        return split_into(devices // 2)

    def mesh(self) -> dist.DeviceMesh:
        return pytorch.mesh(self.device.type, replicate=2, shard=self.job.devices // 2)


class TensorParallel(Split):
    @staticmethod
    def layout(devices: int) -> Layout:
        return split_into(devices, replicas=1)

    def wrap(self) -> nn.Module:
        mesh = pytorch.mesh(self.device.type, tensor=self.job.devices)
        # Dropout acts on activations that every rank holds whole, so all must draw the same masks.
        self.random_stream = 0
        plan = {name: ColwiseParallel() for name in ("attention.query", "attention.key", "attention.value", "mlp.up")}
        plan |= {name: RowwiseParallel() for name in ("attention.out", "mlp.down")}
        for block in self.model.blocks:
            parallelize_module(block, mesh, plan)
        # The rest become replicated DTensors, since the scaler and clipping refuse a mix with plain tensors.
        for layer in self.model.modules():
            if any(not isinstance(parameter, DTensor) for parameter in layer.parameters(recurse=False)):
                distribute_module(
                    layer,
                    mesh,
                    input_fn=lambda _, inputs, mesh: DTensor.from_local(
                        inputs[0], mesh, [Replicate()], run_check=False
                    ),
                    output_fn=lambda _, output, mesh: output.to_local(),
                )
        return self.model
