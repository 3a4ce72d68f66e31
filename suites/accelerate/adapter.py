"""Accelerate's strategies. The loop that they share is the kit's, since the ray suite trains with it too."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from accelerate.utils import FullyShardedDataParallelPlugin
from torch.distributed.fsdp import FullyShardedDataParallel

from trainmatrix_kit import Job, Layout, Reading, Trained, pytorch
from trainmatrix_kit.pytorch import accelerate_cpu, accelerate_loop
from trainmatrix_kit.pytorch.accelerate_deepspeed import Zero2
from trainmatrix_kit.pytorch.accelerate_loop import DataParallel
from trainmatrix_kit.workload import Weights


class Sharded(DataParallel):
    #: The plugin's arguments that select a version of FSDP.
    version: ClassVar[Mapping[str, object]]

    @staticmethod
    def layout(devices: int) -> Layout:
        return Layout(parameter_shards=devices, gradient_shards=devices, optimizer_shards=devices)

    @staticmethod
    def prepare_cpu(precision: str, announce: Callable[[str], None]) -> None:
        announce(accelerate_cpu.allow_fsdp())
        DataParallel.prepare_cpu(precision, announce)

    def settings(self) -> dict[str, Any]:
        plugin = FullyShardedDataParallelPlugin(
            auto_wrap_policy="transformer_based_wrap", transformer_cls_names_to_wrap=["Block"], **self.version
        )
        return {**super().settings(), "fsdp_plugin": plugin}


class Fsdp(Sharded):
    """Its checkpoints are whole, as is the default for this version."""

    # Only with the original parameters can an optimizer be prepared together with its model.
    version: ClassVar = {"use_orig_params": True}

    def weights(self) -> Weights:
        with FullyShardedDataParallel.summon_full_params(self.model, writeback=False):
            return pytorch.arrays(self.model.named_parameters())


class Fsdp2(Sharded):
    """Its checkpoints are sharded, as is the default for this version."""

    version: ClassVar = {"fsdp_version": 2, "reshard_after_forward": True}


STRATEGIES: dict[str, type[DataParallel]] = {
    "single": DataParallel,
    "ddp": DataParallel,
    "fsdp": Fsdp,
    "fsdp2": Fsdp2,
    "deepspeed-zero2": Zero2,
}


def layout(job: Job) -> Layout:
    return STRATEGIES[job.strategy].layout(job.devices)


def train(job: Job) -> Trained:
    return accelerate_loop.train(job, STRATEGIES[job.strategy])


def read(job: Job) -> Reading:
    return accelerate_loop.read(job, STRATEGIES[job.strategy])
