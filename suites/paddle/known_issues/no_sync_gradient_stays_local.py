"""`DataParallel` does not average the gradient of a parameter that was used only under `no_sync`. Run: python FILE"""

import paddle
import paddle.distributed as dist


class Branching(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.trunk, self.branch = self.create_parameter([1]), self.create_parameter([1])

    def forward(self, x: paddle.Tensor, *, branch: bool) -> paddle.Tensor:
        return x * self.trunk + x * self.branch if branch else x * self.trunk


def compare() -> None:
    dist.init_parallel_env()
    layer, x = Branching(), paddle.full([1], 1.0 + dist.get_rank())
    model = paddle.DataParallel(layer, find_unused_parameters=True)
    with model.no_sync():
        model(x, branch=True).backward()
    model(x, branch=False).backward()
    gradient = layer.branch.grad.item()
    assert gradient == 1.5, f"the gradient is {gradient}, and the mean over the ranks is 1.5"


if __name__ == "__main__":
    dist.spawn(compare, nprocs=2, backend="gloo")
