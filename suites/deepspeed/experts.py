"""The workload's mixture as DeepSpeed's MoE layer, whose experts are spread over the ranks."""

import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import options
import torch.distributed as dist
from deepspeed.moe import sharded_moe
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups
from strategies import expert_ranks
from torch import Tensor, nn
from torch.nn import functional

from trainmatrix_kit.job import Job
from trainmatrix_kit.pytorch import Transformer
from trainmatrix_kit.pytorch.model import Mixture
from trainmatrix_kit.workloads import Workload

#: The experts hold four fifths of the parameters, so a rank's share shows whether they are spread.
WORKLOAD = Workload(experts=8, hidden=160)
#: The process groups of every `ep_size` so far, by DeepSpeed's table and their name in it.
_groups: dict[str, dict[str, dist.ProcessGroup]] = {"_EXPERT_PARALLEL_GROUP": {}, "_EXPERT_DATA_PARALLEL_GROUP": {}}


class _Padded(nn.Module):
    """DeepSpeed gives its router and its experts the same input, and the workload's router takes a wider one."""

    def __init__(self, mlp: nn.Module, width: int) -> None:
        super().__init__()
        self.mlp, self.width = mlp, width

    def forward(self, x: Tensor) -> Tensor:
        return functional.pad(self.mlp(x[..., : self.width]), (0, x.shape[-1] - self.width))


class _Spread(nn.Module):
    def __init__(self, job: Job, mixture: Mixture) -> None:
        super().__init__()
        count, self.width = job.workload.experts, job.workload.width
        size = expert_ranks(job) // 2 if job.has(options.FEWER_EXPERT_RANKS) else expert_ranks(job)
        self.router_input = mixture.router_input
        self.moe = MoE(
            self.width + count,
            _Padded(mixture.experts[0], self.width),
            num_experts=count,
            ep_size=size,
            capacity_factor=count,
            eval_capacity_factor=count,
            min_capacity=0,
            drop_tokens=job.has(options.CAPACITY),
            use_rts=False,
        )
        _show_only_groups(self.moe.expert_group_name)
        layer = self.moe.deepspeed_moe
        layer.gate.wg.load_state_dict(mixture.router.state_dict())
        first = dist.get_rank() % size * (count // size)
        #: The workload's name of each of this rank's layers.
        self.names = {"router": layer.gate.wg}
        for number, expert in enumerate(layer.experts.deepspeed_experts, first):
            expert.mlp.load_state_dict(mixture.experts[number].state_dict())
            expert.mlp.witness = mixture.experts[number].witness
            self.names[f"experts.{number}"] = expert.mlp

    def forward(self, x: Tensor) -> Tensor:
        return self.moe(self.router_input(x))[0][..., : self.width]


def _show_only_groups(name: str) -> None:
    """DeepSpeed keeps the groups of a process's earlier models, and saves by the largest. Each job starts afresh."""
    for attribute, known in _groups.items():
        table = getattr(groups, attribute)
        known.update(table)
        table.clear()
        table.update({name: known[name]} if name in known else {})


def gate_eagerly(announce: Callable[[str], None]) -> None:
    """A shim for CPU ranks. Some releases give the gate's helpers to torch.compile, which builds C++ for minutes."""
    for name, function in list(vars(sharded_moe).items()):
        if isinstance(function, FunctionType) and hasattr(function, "_torchdynamo_orig_callable"):
            announce("the helpers of DeepSpeed's MoE gate are not compiled")
            setattr(sharded_moe, name, inspect.unwrap(function))


def spread(job: Job, model: Transformer) -> None:
    block: Any = model.blocks[0]
    block.mlp = _Spread(job, block.mlp)


def named_parameters(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    """This rank's parameters by the workload's names, whether or not it has experts."""
    names: dict[Tensor, str] = {}
    for prefix, module in model.named_modules():
        if isinstance(module, _Spread):
            for part, layer in module.names.items():
                names |= {own: name for name, own in layer.named_parameters(f"{prefix}.{part}")}
    return ((names.get(parameter, name), parameter) for name, parameter in model.named_parameters())
