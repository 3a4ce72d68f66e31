"""The faults of faults.toml. Each changes DeepSpeed, underneath an adapter and checks that know nothing of it."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from trainmatrix_kit.planting import fired, replace

Original = Callable[..., Any]


def accumulation_not_averaged() -> None:
    @replace(DeepSpeedEngine, "backward")
    def _(original: Original, self: DeepSpeedEngine, loss: Tensor, **kwargs: Any) -> Tensor:
        fired()
        return original(self, loss * self.gradient_accumulation_steps(), **kwargs)


def experts_not_averaged() -> None:
    @replace(DeepSpeedZeroOptimizer, "_optimizer_step")
    def _(original: Original, self: DeepSpeedZeroOptimizer, group: int) -> None:
        if self.optimizer.param_groups[group].get("moe"):
            self.single_partition_of_fp32_groups[group].grad.mul_(dist.get_world_size())
            fired()
        original(self, group)


def zero_moments_lost() -> None:
    @replace(DeepSpeedZeroOptimizer, "load_state_dict")
    def _(original: Original, self: DeepSpeedZeroOptimizer, **kwargs: Any) -> None:
        fired()
        original(self, **{**kwargs, "load_optimizer_states": False})


def groups_share_a_rate() -> None:
    @replace(lr_schedules, "update_lr")
    def _(original: Original, groups: list[dict[str, Any]], rates: list[float]) -> list[float]:
        if len(set(rates)) > 1:
            fired()
        return original(groups, rates[:1] * len(groups))


def evaluation_ends_the_window() -> None:
    @replace(DeepSpeedEngine, "eval")
    def _(original: Original, self: DeepSpeedEngine) -> None:
        for gradients in self.optimizer.all_grad_tensors.values():
            for gradient in gradients or []:
                gradient.zero_()
                fired()
        original(self)


def loader_keeps_last_batch() -> None:
    @replace(DeepSpeedEngine, "dataloader_drop_last")
    def _(original: Original, self: DeepSpeedEngine) -> bool:
        if original(self):
            fired()
        return False
