"""`DataParallel` gives the other ranks no gradient for what one rank used only under `no_sync`. Run: python FILE"""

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
        model(x, branch=dist.get_rank() == 0).backward()
    model(x, branch=False).backward()
    gradient = layer.branch.grad
    assert gradient is not None, f"rank {dist.get_rank()} has no gradient, and the mean over the ranks is 0.5"


if __name__ == "__main__":
    dist.spawn(compare, nprocs=2, backend="gloo")
