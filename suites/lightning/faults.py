"""The faults of faults.toml. Each changes Lightning, underneath an adapter and checks that know nothing of it."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import Fabric
from lightning.fabric import wrappers
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from trainmatrix_kit.planting import fired, replace

Original = Callable[..., Any]


def micro_batches_not_averaged() -> None:
    @replace(ClosureResult, "from_training_step_output")
    def _(original: Original, output: Any, normalize: int = 1) -> Any:
        if normalize > 1:
            fired()
        return original(output)


def schedule_not_restored() -> None:
    replace(_CheckpointConnector, "restore_lr_schedulers")(lambda *_: fired())


def epoch_never_set() -> None:
    replace(wrappers, "_set_sampler_epoch")(lambda *_: fired())


def saving_clears_momentum() -> None:
    @replace(Fabric, "save")
    def _(original: Original, fabric: Fabric, path: Any, state: dict[str, Any]) -> None:
        original(fabric, path, state)
        if state["optimizer"].state:
            fired()
            state["optimizer"].state.clear()


def evaluation_clears_gradients() -> None:
    @replace(wrappers._FabricModule, "forward")
    def _(original: Original, module: Any, *args: Any) -> Any:
        if not torch.is_grad_enabled() and any(parameter.grad is not None for parameter in module.parameters()):
            fired()
            module.zero_grad()
        return original(module, *args)
