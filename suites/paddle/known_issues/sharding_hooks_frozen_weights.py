"""From stage 2 on, `shard_optimizer` raises if one of the optimizer's parameters is frozen. Run: python FILE"""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0], dim_names=["x"])
layer = dist.shard_layer(paddle.nn.Linear(2, 2), mesh)
layer.bias.trainable = False
dist.shard_optimizer(paddle.optimizer.AdamW(parameters=layer.parameters()), dist.ShardingStage2("x", mesh))
