"""The faults of faults.toml. Each is on the last rank, or on the host that FAULTY_HOST names."""

import itertools
import os
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainmatrix_kit.planting import fired, replace

Original = Callable[..., Any]


def _is_here() -> bool:
    if host := os.environ.get("FAULTY_HOST"):
        return socket.gethostname() == host
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def _flip_last_bit(tensor: Tensor) -> None:
    fired()
    tensor.view(-1).view(torch.uint8)[-tensor.element_size()] ^= 1


def one_bit_in_transit() -> None:
    @replace(dist, "all_gather_into_tensor")
    def _(original: Original, result: Tensor, own: Tensor) -> None:
        original(result, own)
        if _is_here() and own.numel() > 10_000:
            _flip_last_bit(result)


def summed_in_bf16() -> None:
    @replace(dist, "all_reduce")
    def _(original: Original, tensor: Tensor, *args: Any) -> None:
        if _is_here() and tensor.dtype == torch.float32:
            fired()
            tensor.copy_(tensor.bfloat16())
        original(tensor, *args)


def odd_tail_dropped() -> None:
    @replace(dist, "broadcast")
    def _(original: Original, tensor: Tensor, root: int) -> None:
        tail = tensor[-1].clone()
        original(tensor, root)
        if _is_here() and tensor.numel() % 2:
            fired()
            tensor[-1] = tail


def parts_swapped() -> None:
    @replace(dist, "all_to_all_single")
    def _(original: Original, result: Tensor, own: Tensor) -> None:
        original(result, own)
        if _is_here():
            fired()
            result.copy_(torch.cat(result.chunk(dist.get_world_size())[::-1]))


def one_device_rounds_apart() -> None:
    @replace(torch.optim.SGD, "step")
    def _(original: Original, self: torch.optim.SGD) -> None:
        original(self)
        if _is_here():
            _flip_last_bit(self.param_groups[0]["params"][-1].data)


def one_bit_flips_once() -> None:
    steps = itertools.count()

    @replace(torch.optim.SGD, "step")
    def _(original: Original, self: torch.optim.SGD) -> None:
        original(self)
        if _is_here() and next(steps) == 2:
            _flip_last_bit(self.param_groups[0]["params"][-1].data)
