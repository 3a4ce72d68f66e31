"""`load_state_dict` refuses a nested state that `save_state_dict` has saved. Run: python FILE"""

import tempfile

import paddle
import paddle.distributed as dist

with tempfile.TemporaryDirectory() as folder:
    dist.save_state_dict({"model": {"weight": paddle.ones([2])}}, folder)
    dist.load_state_dict({"model": {"weight": paddle.zeros([2])}}, folder)
