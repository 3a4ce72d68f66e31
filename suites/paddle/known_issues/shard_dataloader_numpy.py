"""`shard_dataloader` calls int() on an array of one element, which NumPy refuses since 2.4. Run: python FILE"""

import paddle
import paddle.distributed as dist

loader = paddle.io.DataLoader(paddle.io.TensorDataset([paddle.ones([4, 2])]), batch_size=2)
dist.shard_dataloader(loader, dist.ProcessMesh([0], dim_names=["x"]), shard_dims="x")
