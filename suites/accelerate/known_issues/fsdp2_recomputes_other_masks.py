"""With FSDP 2's `activation_checkpointing`, dropout draws other masks in the backward pass (accelerate 1.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 fsdp2_recomputes_other_masks.py

Accelerate wraps each layer with `preserve_rng_state=False`, so the gradient is that of another forward pass.
"""

import torch
from accelerate import Accelerator
from accelerate.utils import FullyShardedDataParallelPlugin

if cpu := not torch.cuda.is_available():
    # Accelerate keeps FSDP from CPU ranks.
    from trainmatrix_kit.frameworks import accelerate_cpu

    accelerate_cpu.allow_fsdp()


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(64))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.dropout(x * self.weight)


plugin = FullyShardedDataParallelPlugin(
    fsdp_version=2,
    activation_checkpointing=True,
    auto_wrap_policy="transformer_based_wrap",
    transformer_cls_names_to_wrap=["Layer"],
)
accelerator = Accelerator(cpu=cpu, fsdp_plugin=plugin)
layers = torch.nn.Sequential(Layer())
model, _ = accelerator.prepare(layers, torch.optim.SGD(layers.parameters()))
x = torch.ones(64, device=accelerator.device, requires_grad=True)
output = model(x)
accelerator.backward(output.sum())
accelerator.end_training()
# With weights and inputs of one, both the output and the input's gradient are the mask.
assert torch.equal(x.grad, output), f"{int((x.grad != output).sum())} of 64 elements had another mask"
