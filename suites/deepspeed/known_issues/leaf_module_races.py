"""Under ZeRO-3 with `overlap_comm`, its default, a leaf module that is called twice can silently lose gradients.

The first hook of the leaf puts zeros into the bucket, and autograd later adds the gradient there. The stream that
reduces the bucket does not wait for that. Run with `torchrun --nproc-per-node 1 leaf_module_races.py`, on a GPU.
"""

import deepspeed
import torch
from deepspeed.utils import safe_get_full_grad, set_z3_leaf_modules


class Leaf(torch.nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = super().forward(x)
        # The GPU lags behind the host, as it does in a model of real size.
        y.register_hook(lambda _: torch.cuda._sleep(10**9))
        return y


def last_gradient(overlap: bool) -> torch.Tensor:
    torch.manual_seed(0)
    leaf = Leaf(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), leaf, leaf)
    set_z3_leaf_modules(model, [Leaf])
    config = {
        "train_batch_size": 1,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 20, "overlap_comm": overlap},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    # The first steps allocate memory and load kernels, which makes the host wait.
    for _ in range(3):
        engine.backward(engine(torch.ones(1, 4, device=engine.device)).sum())
        gradient = safe_get_full_grad(leaf[1].weight).clone()
        engine.step()
    return gradient


plain, overlapped = last_gradient(False), last_gradient(True)
assert torch.equal(plain, overlapped), f"the gradient's norm is {overlapped.norm()}, and {plain.norm()} without overlap"
