"""The workload as a PipelineModule, and the process groups that it leaves behind."""

from typing import Any

import torch.distributed as dist
from batches import weighted_loss
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from torch import Tensor, nn

from trainmatrix_kit.pytorch import Transformer

#: The process groups of the pipelines made so far, which DeepSpeed never ends. On CUDA each is an NCCL communicator.
_groups: list[dist.ProcessGroup] = []


class _Tied(nn.Module):
    """Names a weight that the neighbouring layer uses. DeepSpeed ties whole layers, and those two have further ones."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return x


def pipeline_of(model: Transformer, stages: int, **arguments: Any) -> PipelineModule:
    layers: list[Any] = [model.embed, *(model.blocks[index] for index in model.block_order), model.head]
    if (weight := model.embed.tokens.weight) is model.head.out.weight:
        layers = [TiedLayerSpec("embedding", _Tied, weight), *layers, TiedLayerSpec("embedding", _Tied, weight)]
    arguments = {"partition_method": "uniform", "checkpointable_layers": ["Block"]} | arguments
    module = PipelineModule(layers, num_stages=stages, loss_fn=weighted_loss, **arguments)
    held = [module.world_group, *vars(module.mpu()).values(), *(tie["group"] for tie in module.tied_comms.values())]
    _groups.extend(dict.fromkeys(group for group in held if isinstance(group, dist.ProcessGroup)))
    return module


def end_pipelines() -> None:
    """Destroy the process groups of every pipeline so far. All ranks must call this."""
    while _groups:
        dist.destroy_process_group(_groups.pop())
