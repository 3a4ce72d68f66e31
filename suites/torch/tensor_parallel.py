"""Tensor parallelism, alone and under FSDP2 on a mesh of two dimensions."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import options
import torch.distributed as dist
from sharding import Fsdp2
from strategies import Split, split_into
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from trainmatrix_kit import Layout, pytorch


class TensorParallel(Split):
    @staticmethod
    def layout(devices: int) -> Layout:
        return split_into(devices, replicas=1)

    def tensor_mesh(self) -> dist.DeviceMesh:
        return pytorch.mesh(self.device.type, tensor=self.job.devices)

    def split(self) -> None:
        job, model, mesh = self.job, self.model, self.tensor_mesh()
        # Dropout acts on activations that these ranks hold whole, so all must draw the same masks.
        self.random_stream = self.rank - mesh.get_local_rank()
        for block in model.blocks:
            (_split_with_sequence if job.has(options.SEQUENCE_PARALLEL) else _split)(block, mesh)
        if job.has(options.SPLIT_VOCABULARY):
            parallelize_module(model.embed.tokens, mesh, RowwiseParallel(input_layouts=Replicate()))
            sharded, whole = ColwiseParallel(use_local_output=False), ColwiseParallel(output_layouts=Replicate())
            parallelize_module(model.head.out, mesh, sharded if job.has(options.LOSS_PARALLEL) else whole)
        # The rest become replicated DTensors, since the scaler and clipping refuse a mix with plain tensors.
        for layer in model.modules():
            if any(not isinstance(parameter, DTensor) for parameter in layer.parameters(recurse=False)):
                distribute_module(
                    layer,
                    mesh,
                    input_fn=lambda _, inputs, mesh: DTensor.from_local(
                        inputs[0], mesh, [Replicate()], run_check=False
                    ),
                    output_fn=lambda _, output, mesh: output.to_local(),
                )
        # Each layer has got parameters of its own.
        for alias, name in job.workload.aliases.items():
            owner, _, attribute = alias.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(name))

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        with super().micro_batch(last), loss_parallel() if self.job.has(options.LOSS_PARALLEL) else nullcontext():
            yield


def _split(block: nn.Module, mesh: dist.DeviceMesh, **others: ParallelStyle) -> None:
    plan = {name: ColwiseParallel() for name in ("attention.query", "attention.key", "attention.value", "mlp.up")}
    plan |= {name: RowwiseParallel() for name in ("attention.out", "mlp.down")}
    parallelize_module(block, mesh, plan | others)


def _split_with_sequence(block: nn.Module, mesh: dist.DeviceMesh) -> None:
    """The activations between a block's layers stay DTensors, as the length does not divide among the ranks."""
    gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    scatter = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    plan = dict.fromkeys(("norm1", "norm2"), SequenceParallel()) | dict.fromkeys(("attention", "mlp"), gather)
    _split(block, mesh, **plan, **dict.fromkeys(("attention.out", "mlp.down"), scatter))
    parallelize_module(block, mesh, PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1)))
    parallelize_module(block, mesh, PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate()))


class Fsdp2TensorParallel(TensorParallel, Fsdp2):
    """Pairs of ranks split each layer, and FSDP2 shards the halves among the pairs."""

    @staticmethod
    def layout(devices: int) -> Layout:
        return split_into(devices, replicas=devices // 2)

    def _both(self) -> dist.DeviceMesh:
        return pytorch.mesh(self.device.type, shard=self.replicas, tensor=2)

    def tensor_mesh(self) -> dist.DeviceMesh:
        return self._both()["tensor"]

    def mesh(self) -> dist.DeviceMesh:
        return self._both()["shard"]

    def wrap(self) -> nn.Module:
        self.replica_group = self.mesh().get_group()
        return super().wrap()
