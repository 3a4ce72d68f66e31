"""A single process silently loads nothing of a sharded checkpoint into a distributed tensor. Run: python FILE"""

import tempfile

import paddle
import paddle.distributed as dist


def save(folder: str) -> None:
    dist.init_parallel_env()
    weight = dist.shard_tensor(paddle.arange(4.0), dist.ProcessMesh([0, 1]), [dist.Shard(0)])
    dist.save_state_dict({"weight": weight}, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        dist.spawn(save, (folder,), nprocs=2, backend="gloo")
        plain = paddle.zeros([4])
        dist.load_state_dict({"weight": plain}, folder)
        distributed = dist.shard_tensor(paddle.zeros([4]), dist.ProcessMesh([0]), [dist.Replicate()])
        dist.load_state_dict({"weight": distributed}, folder)
    assert distributed.tolist() == plain.tolist(), f"{distributed.tolist()}, and {plain.tolist()} in a plain tensor"
