"""With a sharding stage, `shard_optimizer` raises for an optimizer with parameter groups. Run: python FILE"""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0], dim_names=["x"])
layer = dist.shard_layer(paddle.nn.Linear(2, 2), mesh)
optimizer = paddle.optimizer.AdamW(parameters=[{"params": [layer.weight]}, {"params": [layer.bias]}])
dist.shard_optimizer(optimizer, dist.ShardingStage1("x", mesh))
