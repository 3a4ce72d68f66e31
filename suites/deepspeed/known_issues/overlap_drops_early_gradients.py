"""Under ZeRO-1 with `overlap_comm`, even one rank loses a gradient that a step's last micro-batch does not add to.

Only the hooks of the last backward pass reduce, and with offload or fp32 accumulation the optimizer gets only what was
reduced. Run with `torchrun --nproc-per-node 1 overlap_drops_early_gradients.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch


class Branches(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(4) for _ in range(2))

    def forward(self, branch: int) -> torch.Tensor:
        return self.weights[branch].sum()


def first_branch_after_a_step(overlap: bool) -> float:
    model = Branches()
    config = {
        "train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": {
            "stage": 1,
            "reduce_bucket_size": 100,
            "offload_optimizer": {"device": "cpu"},
            "overlap_comm": overlap,
        },
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0), config=config)
    for branch in range(2):
        engine.backward(engine(branch))
        engine.step()
    return model.weights[0][0].item()


plain, overlapped = first_branch_after_a_step(False), first_branch_after_a_step(True)
assert overlapped == plain, f"the weight is {plain} without overlap_comm, and {overlapped} with it"
