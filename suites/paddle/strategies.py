"""How each strategy wraps the model, the optimizer and the batches, and how it saves and loads them."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import options
import paddle
import paddle.distributed as dist
from observe import whole
from paddle import Tensor, nn
from paddle.distributed.auto_parallel.api import dtensor_from_local
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

from trainmatrix_kit import Job, Layout


class Single:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.replica, self.replicas = dist.get_rank(), job.devices
        #: The loss is multiplied by this, so that the gradient is that of the loss summed over the replicas.
        self.loss_factor = 1

    def layout(self) -> Layout:
        return Layout()

    def model(self, layer: nn.Layer) -> nn.Layer:
        return layer

    def optimizer(self, optimizer: Any) -> Any:
        return optimizer

    def scaler(self, scaler: Any) -> Any:
        return scaler

    def batch(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors

    def micro_batch(self, model: nn.Layer, *, last: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def reduce(self, model: nn.Layer) -> None:
        """Called after a step's last backward pass."""

    def total(self, value: Tensor) -> float:
        """The sum of a scalar over the replicas."""
        return float(value)

    def save(self, model: nn.Layer, optimizer: Any, folder: Path) -> None:
        if dist.get_rank() == 0:
            paddle.save(model.state_dict(), str(folder / "model.pdparams"))
            paddle.save(optimizer.state_dict(), str(folder / "optimizer.pdopt"))

    def load(self, model: nn.Layer, optimizer: Any, folder: Path) -> None:
        model.set_state_dict(paddle.load(str(folder / "model.pdparams")))
        optimizer.set_state_dict(paddle.load(str(folder / "optimizer.pdopt")))


class DataParallel(Single):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.loss_factor = job.devices

    def model(self, layer: nn.Layer) -> nn.Layer:
        unused = {"find_unused_parameters": bool(self.job.workload.branch_samples or self.job.unfrozen_after())}
        return paddle.DataParallel(layer, **unused | self.job.options.get("parallel", {}))

    def micro_batch(self, model: nn.Layer, *, last: bool) -> AbstractContextManager[None]:
        synced = (last or self.job.has(options.SYNC_EACH_BATCH)) and not self.job.has(options.OWN_REDUCTION)
        return nullcontext() if synced else model.no_sync()

    def reduce(self, model: nn.Layer) -> None:
        if self.job.has(options.OWN_REDUCTION) and self.replicas > 1:
            fused_allreduce_gradients(model.parameters(), None)

    def total(self, value: Tensor) -> float:
        value = value.detach().clone()
        if self.replicas > 1:
            dist.all_reduce(value)
        return float(value)


class SemiAutomatic(Single):
    """Runs single-device code on tensors that are annotated with their placement on a mesh."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.mesh = dist.ProcessMesh(list(range(job.devices)), dim_names=["x"])

    def placement(self, name: str) -> Any:
        return dist.Replicate()

    def model(self, layer: nn.Layer) -> nn.Layer:
        # By the name of the original, so that tied layers go on sharing their tensor.
        placed: dict[str, Tensor] = {}

        def place(prefix: str, sublayer: nn.Layer, mesh: Any) -> None:
            for name, parameter in list(sublayer.named_parameters(include_sublayers=False)):
                if parameter.name not in placed:
                    placed[parameter.name] = dist.shard_tensor(parameter, mesh, [self.placement(f"{prefix}.{name}")])
                setattr(sublayer, name, placed[parameter.name])

        return dist.shard_layer(layer, self.mesh, place)

    def scaler(self, scaler: Any) -> Any:
        return dist.shard_scaler(scaler)

    def batch(self, tensors: list[Tensor]) -> list[Tensor]:
        # What `shard_dataloader` does, which itself fails with NumPy 2.4: see `test_shard_dataloader`.
        placement = dist.Shard(0) if self.replicas > 1 else dist.Replicate()
        return [dtensor_from_local(tensor, self.mesh, [placement]) for tensor in tensors]

    def total(self, value: Tensor) -> float:
        return float(whole(value))

    def save(self, model: nn.Layer, optimizer: Any, folder: Path) -> None:
        _save_shards(model, optimizer, folder)

    def load(self, model: nn.Layer, optimizer: Any, folder: Path) -> None:
        _load_shards(model, optimizer, folder)


class ShardOptimizer(SemiAutomatic):
    """Splits each block's matrices by column and then by row. `shard_optimizer` splits the moments in the same way."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.replica, self.replicas = 0, 1

    def layout(self) -> Layout:
        shards = self.job.devices
        return Layout(parameter_shards=shards, gradient_shards=shards, optimizer_shards=shards, replicas=1, uneven=True)

    def placement(self, name: str) -> Any:
        if name.endswith(("query.weight", "key.weight", "value.weight", "up.weight")):
            return dist.Shard(1)
        return dist.Shard(0) if name.endswith(("up.bias", "down.weight", "attention.out.weight")) else dist.Replicate()

    def optimizer(self, optimizer: Any) -> Any:
        return dist.shard_optimizer(optimizer)


class Sharding(SemiAutomatic):
    """Data parallelism with sharded optimizer state, from stage 2 on gradients too, and in stage 3 parameters too."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.stage = int(job.strategy.removeprefix("sharding"))

    def layout(self) -> Layout:
        return Layout(
            optimizer_shards=self.job.devices,
            gradient_shards=self.job.devices if self.stage >= 2 else 1,
            parameter_shards=self.job.devices if self.stage >= 3 else 1,
        )

    def optimizer(self, optimizer: Any) -> Any:
        return dist.shard_optimizer(optimizer, getattr(dist, f"ShardingStage{self.stage}")("x", self.mesh))


class OneCard(Single):
    """Loads a mesh's checkpoint into plain tensors, because a mesh of one loads nothing: see `test_mesh_of_one`."""

    def optimizer(self, optimizer: Any) -> Any:
        # The `state_dict` of `shard_optimizer` would take a step here: see `test_state_dict_changes_nothing`.
        # A job that resumes needs that step, which makes the tensors to load into.
        return dist.shard_optimizer(optimizer) if self.job.resume_from else optimizer

    def save(self, model: nn.Layer, optimizer: Any, folder: Path) -> None:
        _save_shards(model, optimizer, folder)

    def load(self, model: nn.Layer, optimizer: Any, folder: Path) -> None:
        _load_shards(model, optimizer, folder)


def _save_shards(model: nn.Layer, optimizer: Any, folder: Path) -> None:
    dist.save_state_dict(model.state_dict() | tensors_of(optimizer), str(folder / "shards"))
    if dist.get_rank() == 0:
        paddle.save(optimizer._learning_rate.state_dict(), str(folder / "schedule.pdopt"))


def _load_shards(model: nn.Layer, optimizer: Any, folder: Path) -> None:
    # Loading is in place. A new optimizer makes its state, when asked for it, by a step with zero gradients.
    dist.load_state_dict(model.state_dict() | tensors_of(optimizer), str(folder / "shards"))
    optimizer._learning_rate.set_state_dict(paddle.load(str(folder / "schedule.pdopt")))


def tensors_of(optimizer: Any) -> dict[str, Any]:
    """For a distributed checkpoint, which holds only tensors, and no nested ones: see `test_nested_checkpoint`."""
    state = dict(optimizer.state_dict())
    state.pop("LR_Scheduler", None)
    masters = state.pop("master_weights", {})
    state |= {f"master_weights.{name}": value for name, value in masters.items()}
    # Sharding adds ".dist" to a parameter's name. It is removed, so that a single card finds the state too.
    return {name.replace(".dist", ""): value for name, value in state.items()}


def strategy_for(job: Job) -> Single:
    if job.strategy.startswith("shard") and job.devices == 1:
        return OneCard(job)
    kinds = {"single": Single, "ddp": DataParallel, "shard-optimizer": ShardOptimizer}
    return kinds.get(job.strategy, Sharding)(job)
