"""Translates torchrun's variables, which every rank gets, into Paddle's, and starts the process group."""

import os

import paddle
import paddle.distributed as dist

from trainmatrix_kit.launcher import ADDRESSES
from trainmatrix_kit.ports import await_listener


def join_ranks(accelerator: str) -> None:
    rank, size, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    address = os.environ["MASTER_ADDR"]
    hosts, nodes = os.environ.get(ADDRESSES, address).split(","), int(os.environ.get("GROUP_WORLD_SIZE", 1))
    # Only the first is listened on. The others give the ranks their names.
    endpoints = [f"{hosts[other * nodes // size]}:{port + other}" for other in range(size)]
    os.environ.update(
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(size),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
    )
    if accelerator == "cuda":
        os.environ.update(FLAGS_selected_gpus=os.environ["LOCAL_RANK"])
    paddle.set_device(f"gpu:{os.environ['LOCAL_RANK']}" if accelerator == "cuda" else "cpu")
    if rank > 0:
        # Paddle sleeps for three seconds if rank 0 is not there yet.
        await_listener(address, port)
    if size > 1:
        dist.init_parallel_env()
