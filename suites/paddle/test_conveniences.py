"""Two parts of Paddle's API that the adapter does without, because there are releases in which they raise."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from observe import local, whole

pytestmark = [pytest.mark.cells("*/sharding1/fp32/2"), pytest.mark.usefixtures("adapter")]


def test_shard_dataloader(cell):
    """`shard_dataloader` gives each rank its half of a batch."""
    rows = np.arange(8, dtype="float32").reshape(4, 2)
    loader = paddle.io.DataLoader(paddle.io.TensorDataset([paddle.to_tensor(rows)]), batch_size=4)
    [[batch]] = dist.shard_dataloader(loader, dist.ProcessMesh([0, 1], dim_names=["x"]), shard_dims="x")
    assert np.array_equal(local(batch).numpy(), np.split(rows, 2)[cell.rank])


def test_nested_checkpoint(cell):
    """A nested state, such as an optimizer's with master weights, loads as it was saved."""
    mesh, folder = dist.ProcessMesh([0, 1], dim_names=["x"]), str(cell.directory("checkpoint"))
    saved, loaded = (dist.shard_tensor(paddle.arange(4.0) * factor, mesh, [dist.Shard(0)]) for factor in (1, 0))
    dist.save_state_dict({"model": {"weight": saved}}, folder)
    dist.load_state_dict({"model": {"weight": loaded}}, folder)
    assert whole(loaded).tolist() == [0, 1, 2, 3]
