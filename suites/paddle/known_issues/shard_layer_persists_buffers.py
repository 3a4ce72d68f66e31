"""`shard_layer` makes every buffer persistable, so it cannot load the checkpoint of one card. Run: python FILE"""

import paddle
import paddle.distributed as dist

layer = paddle.nn.Layer()
layer.register_buffer("cache", paddle.ones([2]), persistable=False)
names = list(dist.shard_layer(layer, dist.ProcessMesh([0], dim_names=["x"])).state_dict())
assert names == [], f"the state dict has {names}"
