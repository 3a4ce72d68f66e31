"""Fully sharded data parallelism, in both versions."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import checkpoints
import options
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from releases import MUST_SUM_ON_GLOO, FSDPModule, MixedPrecisionPolicy, fully_shard
from strategies import Split, split_into
from torch import Tensor, nn
from torch.distributed.fsdp import BackwardPrefetch, FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy
from torch.distributed.tensor import Shard

from trainmatrix_kit import Layout, pytorch
from trainmatrix_kit.workloads import Weights


class Fsdp(Split):
    scaler_class = ShardedGradScaler
    autocasts = False

    def wrap(self) -> nn.Module:
        job = self.job
        by_size = partial(size_based_auto_wrap_policy, min_num_params=2200)
        by_class = ModuleWrapPolicy({type(self.model.blocks[0])})
        precision = {"param_dtype": self.dtype, "reduce_dtype": self.dtype} | job.options.get("precision", {})
        return FullyShardedDataParallel(
            self.model,
            auto_wrap_policy=by_size if job.has(options.WRAP_BY_SIZE) else by_class,
            mixed_precision=MixedPrecision(**precision),
            sharding_strategy=ShardingStrategy[job.options.get("sharding_strategy", "FULL_SHARD")],
            backward_prefetch=BackwardPrefetch[job.options.get("backward_prefetch", "BACKWARD_PRE")],
            device_id=self.device,
            device_mesh=_two_replicas(self.device, job.devices) if job.has(options.HYBRID_SHARD) else None,
            **job.options.get("fsdp", {}),
        )

    def make_checkpoint(self) -> checkpoints.Plain:
        checkpoint = super().make_checkpoint()
        if isinstance(checkpoint, checkpoints.Distributed):
            # The default fails on a rank that holds none of a tensor's rows, as test_loads_few_rows shows.
            checkpoint.planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
        if isinstance(checkpoint, checkpoints.Asynchronous):
            # The default fails on FSDP's tensors, as test_saves_asynchronously shows.
            checkpoint.writer_stages = True
        return checkpoint

    def clip(self, limit: float) -> Tensor:
        return self.module.clip_grad_norm_(limit)

    def weights(self) -> Weights:
        with FullyShardedDataParallel.summon_full_params(self.module, writeback=False):
            return pytorch.arrays(self.module.named_parameters())


def _two_replicas(device: torch.device, devices: int) -> dist.DeviceMesh:
    return pytorch.mesh(device.type, replicate=2, shard=devices // 2)


class Fsdp2(Split):
    autocasts = False

    def mesh(self) -> dist.DeviceMesh:
        return pytorch.mesh(self.device.type, shard=self.job.devices)

    def ignored(self) -> set[nn.Parameter]:
        """The parameters that FSDP leaves alone."""
        return {self.model.head.norm.bias} if self.job.has(options.IGNORED) else set()

    def wrap(self) -> nn.Module:
        job, model = self.job, self.model
        precision = {"param_dtype": self.dtype, "reduce_dtype": torch.float32} | job.options.get("precision", {})
        settings: dict[str, Any] = {"mesh": self.mesh(), "mp_policy": MixedPrecisionPolicy(**precision)}
        if ignored := self.ignored():
            settings["ignored_params"] = ignored
        if job.has(options.COLUMN_SHARDS):
            settings["shard_placement_fn"] = lambda parameter: Shard(parameter.dim() - 1)
        more = [model.embed, [model.head.norm, model.head.out]] if job.has(options.MORE_UNITS) else []
        for unit in (*model.blocks, *more, model):
            fully_shard(unit, **settings, **job.options.get("fully_shard", {}))
        for unit in (module for module in model.modules() if isinstance(module, FSDPModule)):
            if job.has(options.SUM_REDUCTION) or (MUST_SUM_ON_GLOO and job.accelerator == "cpu"):
                unit.set_force_sum_reduction_for_comms(True)
            if job.has(options.DIVIDE_FACTOR):
                unit.set_gradient_divide_factor(self.divisor)
        if job.has(options.PREFETCH):
            for earlier, later in pairwise(model.blocks):
                earlier.set_modules_to_forward_prefetch([later])
                later.set_modules_to_backward_prefetch([earlier])
        if job.workload.branch_samples:
            model.set_reduce_scatter_unused_params(True)
        return model

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        self.module.set_requires_gradient_sync(last or self.job.has(options.ALWAYS_SYNC))
        for option in (options.LATE_ALL_REDUCE, options.STAY_UNSHARDED, options.LAST_BACKWARD):
            if self.job.has(option):
                getattr(self.module, option.name)(last)
        with super().micro_batch(last):
            yield


class Hsdp(Fsdp2):
    @staticmethod
    def layout(devices: int) -> Layout:
        return split_into(devices // 2)

    def mesh(self) -> dist.DeviceMesh:
        return _two_replicas(self.device, self.job.devices)
