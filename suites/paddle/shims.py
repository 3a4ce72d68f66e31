"""Opens the gates that keep Paddle's semi-automatic parallelism from CPU ranks. None of this is used on CUDA."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import paddle
import paddle.distributed as dist

from trainmatrix_kit import Cell


@contextmanager
def for_cell(cell: Cell) -> Iterator[None]:
    with ExitStack() as stack:
        if cell.accelerator == "cpu" and cell.strategy.startswith("shard"):
            cell.shim("Tensor.cuda(), which loading a distributed checkpoint calls, leaves a tensor on the CPU")
            stack.enter_context(patch.object(paddle.Tensor, "cuda", lambda tensor, *_, **__: tensor))
        if cell.accelerator == "cpu" and cell.strategy.startswith("sharding"):
            cell.shim("reduce-scatter, which Paddle lacks on CPU, is an all-reduce of which each rank keeps its part")
            for module in (dist, dist.auto_parallel.api):
                stack.enter_context(patch.object(module, "reshard", _reshard_by_all_reduce))
        yield


_reshard = dist.reshard


def _reshard_by_all_reduce(tensor: Any, mesh: Any, placements: list[Any]) -> Any:
    pairs = zip(tensor.placements, placements, strict=True)
    if any(now.is_partial() and wanted.is_shard() for now, wanted in pairs):
        tensor = _reshard(tensor, mesh, [dist.Replicate()] * mesh.ndim)
    return _reshard(tensor, mesh, placements)
