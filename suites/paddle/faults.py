"""The faults of faults.toml. Each changes Paddle itself, underneath an adapter and checks that know nothing of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle

from trainmatrix_kit.planting import fired, replace

Original = Callable[..., Any]


def no_sync_never_ends() -> None:
    @replace(paddle.DataParallel, "no_sync")
    def _(_: Original, model: paddle.DataParallel) -> AbstractContextManager[None]:
        fired()
        model.grad_need_sync = False
        return nullcontext()


def clipping_ignored() -> None:
    @replace(paddle.nn.ClipGradByGlobalNorm, "_dygraph_clip")
    def _(_: Original, clip: Any, gradients: Any) -> Any:
        fired()
        return gradients


def set_epoch_ignored() -> None:
    @replace(paddle.io.DistributedBatchSampler, "set_epoch")
    def _(_: Original, sampler: Any, epoch: int) -> None:
        if sampler.shuffle and epoch != sampler.epoch:
            fired()
