"""Follows the calls of a script's modules: the samples that go in, and what each module makes of them."""

import inspect
import weakref
import zlib
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as global_hooks

from trainmatrix_kit.probe.account import Batch, Call, Rows
from trainmatrix_kit.probe.conditions import NoDropout, round_in_place, rounded_gradient
from trainmatrix_kit.probe.sketches import sketch_rows, unseen

# In each step, modules are followed for this many batches, and this many samples of each.
_MOST_BATCHES, _MOST_ROWS = 16, 256
_MOST_CALLS = 20_000
_MULTIPLYING = (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.MultiheadAttention, nn.RNNBase)


@dataclass
class _OpenCall:
    module: nn.Module
    #: By the fields of `Call`: a sample's shape, and the sketches, which are still on their device.
    sketches: dict[str, tuple[tuple[int, ...], torch.Tensor]] = field(default_factory=dict)

    def keep(self, role: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None and not tensor.is_sparse:
            self.sketches[role] = tuple(tensor.shape[1:]), sketch_rows(tensor[:_MOST_ROWS])

    def follow(self, role: str, tensor: torch.Tensor) -> None:
        self.keep(role, tensor)
        if tensor.grad_fn:
            tensor.register_hook(lambda gradient: self.keep(f"{role}_gradient", gradient))


class Tracer:
    def __init__(self, mantissa: int | None) -> None:
        self.dropout = NoDropout()
        #: The modules that were called with autograd on, in the order of their first calls.
        self.called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.batch_norms: dict[int, nn.Module] = {}
        #: Dictionaries, since torch.compile can trace an assignment to one.
        self.dtypes: dict[torch.dtype | str, bool] = {}
        self.compiled: dict[str, bool] = {}
        self._mantissa = mantissa
        self._prepared: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._kinds: set[tuple[torch.dtype, torch.device]] = set()
        self._first_layer: nn.Module | None = None
        self._batches: list[tuple[Batch, list[_OpenCall]]] = []
        register = global_hooks.register_module_forward_hook
        global_hooks.register_module_forward_pre_hook(self._before)
        if "with_kwargs" in inspect.signature(register).parameters:
            register(self._after, with_kwargs=True)
        else:
            register(lambda module, args, output: self._after(module, args, {}, output))

    def take_batches(self, names: Mapping[int, str]) -> list[Batch]:
        """The batches since the last call. `names` has the modules by their ids."""
        taken, self._batches, self._first_layer = self._batches, [], None
        self._kinds.clear()
        for batch, calls in taken:
            for call in (call for call in calls if id(call.module) in names):
                rows = {role: Rows(shape, values.tolist()) for role, (shape, values) in call.sketches.items()}
                batch.calls.append(Call(module=names[id(call.module)], **rows))
        return [batch for batch, _ in taken]

    def _before(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            return
        if torch.is_grad_enabled():
            self.called.setdefault(id(module), module)
        if id(module) not in self._prepared:
            self._prepared[id(module)] = module
            self.dropout.turn_off(module)
            if self._mantissa:
                for parameter in module.parameters(recurse=False):
                    round_in_place(parameter, self._mantissa)

    def _after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            self.compiled["a module"] = True
            if isinstance(module, _MULTIPLYING) and isinstance(output, torch.Tensor) and module.training:
                self.dtypes[output.dtype] = True
            return
        result = next((one for one in _tensors(output) if one.is_floating_point() and one.dim()), None)
        if result is None:
            return
        if self._mantissa and not module._modules:
            self._round(result, self._mantissa)
        recomputing = torch._C._current_graph_task_id() != -1
        if not torch.is_grad_enabled():
            return
        # Telling tf32 from fp32 waits for the GPU, so it is done once a step.
        if (kind := (result.dtype, result.device)) not in self._kinds and _multiplies(module):
            self._kinds.add(kind)
            self.dtypes[_arithmetic(result)] = True
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and _uses_own_batch(module):
            self.batch_norms[id(module)] = module
        if not recomputing:
            self._trace(module, next(_tensors([args, kwargs]), None), result)

    def _round(self, result: torch.Tensor, mantissa: int) -> None:
        round_in_place(result, mantissa)
        if result.grad_fn:
            result.register_hook(lambda gradient: None if gradient is None else rounded_gradient(gradient, mantissa))

    def _trace(self, module: nn.Module, given: torch.Tensor | None, result: torch.Tensor) -> None:
        if self._first_layer is None and given is not None and _has_weights(module) and _holds_samples(given):
            self._first_layer = module
        if module is self._first_layer and given is not None and given.dim():
            self._batches.append((_batch(given), []))
        if not 0 < len(self._batches) <= _MOST_BATCHES or len(self._batches[-1][1]) >= _MOST_CALLS:
            return
        batch, calls = self._batches[-1]
        if len(result) == len(batch):
            calls.append(call := _OpenCall(module))
            call.follow("output", result)
            if given is not None and given.dim() and len(given) == len(batch):
                call.follow("input", given)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    """The ordinary tensors among a module's arguments or results."""
    if isinstance(value, torch.Tensor):
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested and value.numel():
            yield from () if value.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(value) else [value]
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _has_weights(module: nn.Module) -> bool:
    """FSDP makes a layer's parameters plain attributes."""
    return bool(module._parameters) or isinstance(vars(module).get("weight"), torch.Tensor)


def _multiplies(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    matrix = isinstance(weight, torch.Tensor) and len(getattr(weight, "ds_shape", weight.shape)) > 1
    return isinstance(module, _MULTIPLYING) or (matrix and not isinstance(module, nn.Embedding | nn.EmbeddingBag))


def _arithmetic(result: torch.Tensor) -> torch.dtype | str:
    """tf32 shows in no dtype, but in a product: it drops the last bits of its factors."""
    if result.dtype != torch.float32 or not result.is_cuda:
        return result.dtype
    with unseen(result):
        ones = result.new_ones(64, 64)
        return "tf32" if ((ones + 2**-14) @ ones)[0, 0].item() == 64 else result.dtype


def _uses_own_batch(module: Any) -> bool:
    return (module.training or module.running_mean is None) and not isinstance(module, nn.SyncBatchNorm)


def _holds_samples(given: torch.Tensor) -> bool:
    """Positions and token types are the same for every sample."""
    if given.is_floating_point() or not given.dim():
        return given.dim() > 0
    steps = given.diff()
    return not steps.numel() or not bool((steps == 1).all() or not given.any())


def _batch(given: torch.Tensor) -> Batch:
    if given.is_floating_point():
        return Batch(values=sketch_rows(given).tolist())
    return Batch(tokens=[_checksums(row) for row in given.reshape(len(given), -1).long().tolist()])


def _checksums(row: list[int]) -> tuple[int, int, int]:
    """How far a sample is padded depends on its batch, and so on the number of ranks."""
    right = list(dropwhile(row[-1].__eq__, reversed(row)))[::-1]
    left = list(dropwhile(row[0].__eq__, row))
    whole, without_right, without_left = (zlib.crc32(array("q", part or row)) for part in (row, right, left))
    return whole, without_right, without_left
