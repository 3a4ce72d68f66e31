"""A distributed parameter's cleared gradient is not None, so a step that does not use it raises. Run: python FILE"""

import paddle
import paddle.distributed as dist

layer = dist.shard_layer(paddle.nn.Linear(2, 2), dist.ProcessMesh([0], dim_names=["x"]))
optimizer = dist.shard_optimizer(paddle.optimizer.AdamW(parameters=layer.parameters()))
for loss in (layer.weight.sum() + layer.bias.sum(), layer.weight.sum()):
    loss.backward()
    optimizer.step()
    optimizer.clear_grad(set_to_zero=False)
