"""With bf16 and fp32 accumulation, one backward through several forward passes loses gradients.

BF16_Optimizer clears all gradients whenever the backward pass reaches the output of a forward pass. That drops those
that are already there: of a reentrant checkpoint, and of a parameter that only a later forward pass used.
Run with `torchrun --nproc-per-node 1 second_forward_clears_gradients.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch
from torch.utils.checkpoint import checkpoint


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.checkpointed = torch.nn.Parameter(torch.zeros(1))
        self.branch = torch.nn.Parameter(torch.zeros(1))

    def forward(self, takes_branch: bool) -> torch.Tensor:
        inputs = torch.ones_like(self.checkpointed, requires_grad=True)
        output = checkpoint(lambda inputs: inputs * self.checkpointed, inputs, use_reentrant=True)
        return (output + self.branch if takes_branch else output).sum()


model = Model()
config = {
    "train_batch_size": 1,
    "gradient_clipping": 0.0,
    "bf16": {"enabled": True},
    "data_types": {"grad_accum_dtype": "fp32"},
    "zero_optimization": {"stage": 1},
    "zero_allow_untested_optimizer": True,
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0), config=config)

engine.backward(engine(False) + engine(True))
engine.step()
moves = [-model.checkpointed.item(), -model.branch.item()]
assert moves == [2, 1], f"gradients of 2 and 1 at a rate of 1 moved the weights by {moves}"
