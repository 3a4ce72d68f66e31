"""Records the workload's activations and their gradients between its layers, under any framework."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from trainmatrix_kit.adapter import Passage
from trainmatrix_kit.pytorch.model import Embed, Head, Norm


@contextlib.contextmanager
def following() -> Iterator[list[Passage]]:
    """Each half of a block begins with a norm, as does the head, so the norms' inputs are the layers' outputs."""
    passages: list[Passage] = []

    def keep(tensor: torch.Tensor) -> None:
        passage, place = passages[-1], len(passages[-1].outputs)
        passage.outputs.append(tensor.detach().float().cpu().numpy().copy())
        if tensor.requires_grad:
            tensor.register_hook(lambda seen: passage.gradients.update({place: seen.float().cpu().numpy().copy()}))

    def after(module: torch.nn.Module, args: Any, output: Any) -> None:
        if not module.training or torch._C._current_graph_task_id() != -1:
            return
        if isinstance(module, Embed):
            passages.append(Passage(module.workload.identify(args[0].cpu().numpy())))
        elif isinstance(module, Norm | Head) and passages:
            tensor = output if isinstance(module, Head) else args[0]
            if type(tensor) is torch.Tensor:
                keep(tensor)

    with register_module_forward_hook(after):
        yield passages
