"""What the probe changes in a script: dropout is off, and a plain run rounds as a narrower precision would."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from trainmatrix_kit.probe.sketches import unseen

# For each function, the place and the name of its probability.
_DROPOUTS = {
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), (1, "p")),
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout"), (1, "p")),
    "scaled_dot_product_attention": (4, "dropout_p"),
}
# Attributes that layers hand to kernels of their own, or draw against themselves.
_PROBABILITY = re.compile(r"(.*_)?(dropout(_p|_prob|_rate)?|drop_prob|drop_rate|drop_path_rate|layerdrop)")


class NoDropout:
    def __init__(self) -> None:
        #: A dictionary, since torch.compile can trace an assignment to one.
        self.met: dict[str, bool] = {}
        for name, (place, keyword) in _DROPOUTS.items():
            setattr(functional, name, self._without(getattr(functional, name), place, keyword))

    def _without(self, function: Callable[..., Any], place: int, keyword: str) -> Callable[..., Any]:
        default = 0.5 if keyword == "p" else 0.0

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if len(args) > place:
                asked, args = args[place], (*args[:place], 0.0, *args[place + 1 :])
            else:
                asked, kwargs = kwargs.get(keyword, default), {**kwargs, keyword: 0.0}
            if asked and not torch.compiler.is_compiling():
                self.met["dropout"] = True
            return function(*args, **kwargs)

        return call

    def turn_off(self, module: torch.nn.Module) -> None:
        names = [name for name in vars(module) if _PROBABILITY.fullmatch(name)]
        for name in [*names, "p"] if type(module).__name__ == "StochasticDepth" else names:
            if isinstance(value := getattr(module, name), float) and 0 < value < 1:
                setattr(module, name, 0.0)
                self.met["dropout"] = True


def rounded(tensor: torch.Tensor, mantissa: int) -> torch.Tensor:
    if tensor.dtype != torch.float32 or tensor.is_sparse or hasattr(tensor, "placements"):
        return tensor
    with unseen(tensor):
        dropped = 23 - mantissa
        result = ((tensor.detach().view(torch.int32) + (1 << dropped - 1)) & -(1 << dropped)).view(torch.float32)
        # A mask's least number would become infinite.
        return torch.where(result.isfinite() & tensor.isfinite(), result, tensor)


def rounded_gradient(gradient: torch.Tensor, mantissa: int) -> torch.Tensor:
    """A gradient penalty differentiates a gradient, so it stays in its graph."""
    result = rounded(gradient, mantissa)
    return gradient + (result - gradient).detach() if gradient.requires_grad else result


def round_in_place(tensor: torch.Tensor, mantissa: int) -> None:
    """Through `.data`, so that what autograd has saved is rounded too, and autograd does not object."""
    if tensor.is_contiguous() and (result := rounded(tensor, mantissa)) is not tensor:
        with unseen(tensor):
            tensor.data.copy_(result)
