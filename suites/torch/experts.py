"""Expert parallelism: each rank holds some of the experts, and FSDP2 shards the rest of the model."""

import torch
import torch.distributed as dist
from sharding import Fsdp2
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn import functional

from trainmatrix_kit.pytorch.model import Mixture
from trainmatrix_kit.workloads import Weights


class SpreadMixture(Mixture):
    """Each of the experts' tensors is stacked, and sharded by expert. Tokens travel to their expert's rank and back."""

    def __init__(self, whole: Mixture, mesh: dist.DeviceMesh, divisor: float) -> None:
        nn.Module.__init__(self)
        self.router, self.witness, self.mesh = whole.router, whole.experts[0].witness, mesh
        self.stacked = nn.ParameterDict()
        for name, _ in whole.experts[0].named_parameters():
            stack = torch.stack([expert.get_parameter(name).detach() for expert in whole.experts])
            parameter = self.stacked[name.replace(".", "_")] = nn.Parameter(distribute_tensor(stack, mesh, [Shard(0)]))
            # An expert's gradient is the sum over all ranks' tokens, and must be divided as FSDP divides the others.
            parameter.register_hook(lambda gradient: gradient / divisor)

    def forward(self, x: Tensor) -> Tensor:
        gate, choice = self.route(x)
        order, ranks, group = choice.flatten().argsort(stable=True), self.mesh.size(), self.mesh.get_group()
        sent = choice.flatten().bincount(minlength=self.router.out_features)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        outgoing, incoming = (counts.view(ranks, -1).sum(1).tolist() for counts in (sent, received))
        tokens = all_to_all_single_autograd(x.flatten(0, 1)[order], incoming, outgoing, group)
        own = torch.arange(len(sent) // ranks, device=x.device).repeat(ranks).repeat_interleave(received)
        returned = all_to_all_single_autograd(self._apply_experts(tokens, own), outgoing, incoming, group)
        return (gate[..., None] * returned[order.argsort()].view_as(x)).to(x.dtype)

    def _apply_experts(self, tokens: Tensor, own: Tensor) -> Tensor:
        """`own` gives each token's expert, counted among this rank's."""
        names = ("up_weight", "up_bias", "down_weight", "down_bias")
        experts = zip(*(self.stacked[name].to_local().to(tokens.dtype) for name in names), strict=True)
        results = tokens.new_zeros(tokens.shape)
        for index, (up, up_bias, down, down_bias) in enumerate(experts):
            hidden = self.witness.product(functional.linear(tokens[own == index], up, up_bias))
            results[own == index] = functional.linear(functional.gelu(hidden, approximate="tanh"), down, down_bias)
        return results


class Expert(Fsdp2):
    def split(self) -> None:
        block = self.model.blocks[0]
        self.mixture = block.mlp = SpreadMixture(block.mlp, self.mesh(), self.divisor)

    def ignored(self) -> set[nn.Parameter]:
        return super().ignored() | set(self.mixture.stacked.values())

    def weights(self) -> Weights:
        weights = super().weights()
        for name in [name for name in weights if ".stacked." in name]:
            mixture, _, tensor = name.partition(".stacked.")
            for index, value in enumerate(weights.pop(name)):
                weights[f"{mixture}.experts.{index}.{tensor.replace('_', '.')}"] = value
        return weights
