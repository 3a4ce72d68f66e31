"""The faults of faults.toml. Each changes Accelerate itself, underneath the adapter."""

from collections.abc import Callable
from typing import Any

from accelerate import Accelerator, data_loader
from accelerate.scheduler import AcceleratedScheduler
from torch import Tensor

from trainmatrix_kit.planting import fired, replace

Original = Callable[..., Any]


def loss_not_divided() -> None:
    @replace(Accelerator, "backward")
    def _(original: Original, self: Any, loss: Tensor) -> None:
        if self.gradient_accumulation_steps > 1:
            fired()
        original(self, loss * self.gradient_accumulation_steps)


def load_state_skips_the_schedule() -> None:
    replace(AcceleratedScheduler, "load_state_dict")(lambda *_: fired())


def evaluation_drops_gradients() -> None:
    @replace(Accelerator, "gather_for_metrics")
    def _(original: Original, self: Any, values: Tensor) -> Tensor:
        for model in self._models:
            if any(parameter.grad is not None for parameter in model.parameters()):
                fired()
                model.zero_grad()
        return original(self, values)


def reading_rounds_the_weights() -> None:
    @replace(Accelerator, "unwrap_model")
    def _(original: Original, *args: Any, **kwargs: Any) -> Any:
        fired()
        return original(*args, **kwargs).half().float()


def schedule_by_hand_steps_twice() -> None:
    @replace(AcceleratedScheduler, "step")
    def _(original: Original, self: Any) -> None:
        original(self)
        if not self.step_with_optimizer:
            fired()
            original(self)


def ranks_shuffle_apart() -> None:
    replace(data_loader, "synchronize_rng_states")(lambda *_: fired())
