"""With optimizer offload, a parameter that a step does not use is updated with the gradient of an earlier step.

Run with `torchrun --nproc-per-node 1 offload_reuses_old_gradients.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch


class Branches(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(4) for _ in range(2))

    def forward(self, branch: int) -> torch.Tensor:
        return self.weights[branch].sum()


model = Branches()
offload = {"device": "cpu", "pin_memory": False}
config = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 100, "offload_optimizer": offload},
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0), config=config)

for branch in range(2):
    engine.backward(engine(branch))
    engine.step()
weights = [parameter[0].item() for parameter in model.weights]
assert weights == [-1, -1], f"each weight had one gradient of 1 at a rate of 1, and they are now {weights}"
