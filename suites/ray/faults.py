"""The faults of faults.toml. Each changes Ray Train in the workers, underneath the adapter."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import ray.train
import ray.train.torch
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from trainmatrix_kit.planting import fired, replace

Original = Callable[..., Any]


def _in_workers(patch: Callable[[], None]) -> None:
    """Workers may be new interpreters, so the function that they are given patches them first."""

    @replace(ray.train.torch.TorchTrainer, "__init__")
    def _(original: Original, self: Any, function: Original, **settings: Any) -> None:
        original(self, partial(_patched, patch, function), **settings)


def _patched(patch: Callable[[], None], function: Original, config: dict[str, Any]) -> None:
    patch()
    function(config)


def _never_reduce() -> None:
    @replace(ray.train.torch, "prepare_model")
    def _(original: Original, *args: Any, **kwargs: Any) -> Any:
        model = original(*args, **kwargs)
        model.register_comm_hook(None, noop_hook)
        fired()
        return model


def prepared_model_never_reduces() -> None:
    _in_workers(_never_reduce)


def _store_the_previous_checkpoint() -> None:
    copies: list[str] = []

    @replace(ray.train, "report")
    def _(original: Original, metrics: dict[str, Any], checkpoint: Any, **kwargs: Any) -> None:
        copies.append(shutil.copytree(checkpoint.path, tempfile.mkdtemp(), dirs_exist_ok=True))
        if metrics["step"] == 2 and len(copies) > 1:
            fired()
            shutil.copytree(copies[-2], checkpoint.path, dirs_exist_ok=True)
        original(metrics, checkpoint=checkpoint, **kwargs)


def report_stores_the_previous_checkpoint() -> None:
    _in_workers(_store_the_previous_checkpoint)


def _forget_drop_last() -> None:
    @replace(ray.train.torch, "prepare_data_loader")
    def _(original: Original, loader: Any, **kwargs: Any) -> Any:
        if loader.batch_sampler.drop_last:
            fired()
            loader.batch_sampler.drop_last = False
        return original(loader, **kwargs)


def prepared_loader_forgets_drop_last() -> None:
    _in_workers(_forget_drop_last)
