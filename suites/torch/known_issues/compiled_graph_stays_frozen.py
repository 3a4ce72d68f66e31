"""A compiled module silently gives no gradient to a weight that was unfrozen after its first call (torch 2.8 to 2.11).

    python compiled_graph_stays_frozen.py

No guard of the graph watches a parameter's `requires_grad`, so the module is not compiled again.
"""

import torch


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(x).relu()


layer, x = Layer().requires_grad_(False), torch.ones(3, 4, requires_grad=True)
layer.compile(backend="aot_eager")
layer(x).sum().backward()
layer.requires_grad_(True)
layer(x).sum().backward()
assert layer.linear.weight.grad is not None, "the unfrozen weight got no gradient"
