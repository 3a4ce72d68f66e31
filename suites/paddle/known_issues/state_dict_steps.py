"""With unsharded layers and no gradients, `shard_optimizer`'s `state_dict()` takes a step. Run: python FILE"""

import paddle
import paddle.distributed as dist

layer = paddle.nn.Linear(4, 4)
optimizer = dist.shard_optimizer(paddle.optimizer.AdamW(0.1, parameters=layer.parameters()))
layer(paddle.ones([2, 4])).sum().backward()
optimizer.step()
optimizer.clear_grad(set_to_zero=False)
before = layer.weight.numpy().copy()
optimizer.state_dict()
assert (layer.weight.numpy() == before).all(), f"the weight moved by {abs(layer.weight.numpy() - before).max()}"
