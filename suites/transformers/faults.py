"""The faults of faults.toml. Each changes the Trainer itself, underneath an adapter that knows nothing of it."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import Trainer

from trainmatrix_kit.planting import fired, replace

Original = Callable[..., Any]


def first_batch_counted() -> None:
    @replace(Trainer, "_get_num_items_in_batch")
    def _(original: Original, self: Trainer, batches: list[Any], *args: Any) -> Any:
        if len(batches) > 1:
            fired()
        return original(self, batches[:1], *args)


def schedule_restarts() -> None:
    @replace(Trainer, "_load_optimizer_and_scheduler")
    def _(original: Original, self: Trainer, checkpoint: str | None) -> None:
        original(self, checkpoint)
        if checkpoint:
            fired()
            self.lr_scheduler.last_epoch = 0


def biases_decay() -> None:
    @replace(Trainer, "get_decay_parameter_names")
    def _(original: Original, self: Trainer, model: nn.Module) -> list[str]:
        fired()
        return [name for name, _ in model.named_parameters()]


def adapter_not_loaded() -> None:
    @replace(Trainer, "_load_from_checkpoint")
    def _(original: Original, self: Trainer, *args: Any) -> None:
        if hasattr(self.model, "peft_config"):
            fired()
        else:
            original(self, *args)


def evaluation_drops_gradients() -> None:
    @replace(Trainer, "evaluate")
    def _(original: Original, self: Trainer, *args: Any, **kwargs: Any) -> Any:
        if any(parameter.grad is not None for parameter in self.model.parameters()):
            fired()
        self.model.zero_grad()
        return original(self, *args, **kwargs)
