"""Which elements of each parameter this rank holds, under DDP, FSDP, FSDP2 and ZeRO. Nothing here is a collective."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainmatrix_kit.probe.account import Piece
from trainmatrix_kit.probe.models import joined
from trainmatrix_kit.probe.sketches import sketch, unseen


@dataclass(frozen=True, kw_only=True, eq=False)
class Shard:
    name: str
    shape: tuple[int, ...]
    trainable: bool
    #: The tensor that an optimizer would hold: the parameter, or a flat buffer of several.
    owner: torch.Tensor
    #: Its elements within a flat owner.
    within: slice | None = None
    #: Where they start in the whole parameter.
    offset: int = 0
    #: The whole parameter that the model computes with, if the owner is a master copy.
    copy: torch.Tensor | None = None

    @property
    def is_plain(self) -> bool:
        return self.within is None and self.copy is None and not hasattr(self.owner, "placements")

    @property
    def is_split_across(self) -> bool:
        return any(getattr(placement, "dim", 0) for placement in getattr(self.owner, "placements", ()))

    def piece(self, tensor: torch.Tensor, scale: float = 1.0) -> Piece:
        """`tensor` is the owner or its gradient, which is divided by `scale`."""
        with unseen(tensor):
            if hasattr(tensor, "placements"):
                elements, offset, place = _of_distributed(tensor)
            else:
                elements = tensor.detach().to_dense().reshape(-1)[self.within or slice(None)]
                offset, place = self.offset, (self.offset, elements.numel())
            values, squares = sketch(elements, offset)
        return Piece(place, [value / scale for value in values], squares / scale**2)

    def piece_of_copy(self) -> Piece:
        assert self.copy is not None
        with unseen(self.copy):
            return Piece((0, self.copy.numel()), *sketch(self.copy.detach()))


def local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def _of_distributed(tensor: Any) -> tuple[torch.Tensor, int, tuple[int, ...]]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    elements, mesh = local(tensor).detach(), tensor.device_mesh
    shape, starts = compute_local_shape_and_global_offset(tensor.shape, mesh, tensor.placements)
    # The terms of a sum that has not been reduced are no replicas of each other.
    terms = [
        at for at, placement in zip(mesh.get_coordinate(), tensor.placements, strict=True) if placement.is_partial()
    ]
    place = (*starts, *shape, *terms)
    if tuple(shape[1:]) == tuple(tensor.shape[1:]) or not elements.numel():
        return elements, (starts[0] if starts else 0) * math.prod(tensor.shape[1:]), place
    whole = elements.new_zeros(tensor.shape)
    whole[tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))] = elements
    return whole, 0, place


def find_shards(modules: Sequence[tuple[str, nn.Module]], engines: Sequence[Any]) -> list[Shard]:
    """One for each parameter, in the model's order. A tied parameter has its first name."""
    names = {id(module): name for name, module in modules}
    masters = {id(parameter): master for engine in engines for parameter, *master in _masters(engine.optimizer)}
    shards: dict[str, Shard] = {}
    seen: set[int] = set()
    for prefix, module in modules:
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
            shards |= {shard.name: shard for shard in _of_flat(flat, names)}
            seen |= {id(flat), *map(id, flat._params or ())}
        for key, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                shards.setdefault(name := joined(prefix, key), _of_parameter(name, parameter, masters))
    return list(shards.values())


def _of_flat(flat: Any, names: dict[int, str]) -> Iterator[Shard]:
    """FSDP keeps a unit's parameters in one flat tensor. With `use_orig_params`, optimizers hold views of it."""
    for place, (info, part) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        owner = flat._params[place] if flat._params else flat
        start = 0 if flat._params else part.offset_in_shard or 0
        yield Shard(
            name=joined(names[id(info.module)], info.param_name),
            shape=tuple(flat._shapes[place]),
            trainable=owner.requires_grad,
            owner=owner,
            within=slice(start, start + (part.numel_in_shard or 0)),
            offset=part.intra_param_start_idx or 0,
        )


def _of_parameter(name: str, parameter: Any, masters: dict[int, list[Any]]) -> Shard:
    shape = tuple(getattr(parameter, "ds_shape", parameter.shape))
    owner, start, count, offset = masters.get(id(parameter), (None, 0, 0, 0))
    partitioned = getattr(parameter, "ds_tensor", None) is not None
    if partitioned:  # by ZeRO-3, in equal parts, of which the last may be padding
        size = parameter.ds_tensor.ds_numel
        offset = torch.distributed.get_rank(parameter.ds_process_group) * size
        owner, count = parameter.ds_tensor if owner is None else owner, max(0, min(size, parameter.ds_numel - offset))
    if owner is None:
        return Shard(name=name, shape=shape, trainable=parameter.requires_grad, owner=parameter)
    return Shard(
        name=name,
        shape=shape,
        trainable=parameter.requires_grad,
        owner=owner,
        within=slice(start, start + count),
        offset=offset,
        copy=None if partitioned else parameter,
    )


def _masters(optimizer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor, int, int, int]]:
    """For each of DeepSpeed's parameters: its master's buffer, its start and length there, and its own offset."""
    if hasattr(optimizer, "grad_position"):  # ZeRO-3
        for parameter in (parameter for group in optimizer.fp16_groups for parameter in group):
            group, start, count = optimizer.grad_position[optimizer.get_param_id(parameter)]
            yield parameter, optimizer.fp32_partitioned_groups_flat[group], start, count, 0
    elif flats := _either(optimizer, "single_partition_of_fp32_groups", "fp32_groups_flat_partition"):
        for flat, group in zip(flats, _either(optimizer, "bit16_groups", "bf16_groups"), strict=True):
            for parameter in group:
                if held := parameter._hp_mapping:
                    there = held.hp_fragment_address
                    yield parameter, flat, there.start, there.numel, held.lp_fragment_address.start
                else:
                    yield parameter, flat, 0, 0, 0
    elif hasattr(optimizer, "fp32_groups_flat"):  # 16 bits without ZeRO, with a fused optimizer
        for flat, group in zip(optimizer.fp32_groups_flat, optimizer.fp16_groups, strict=True):
            start = 0
            for parameter in group:
                yield parameter, flat, start, parameter.numel(), 0
                start += parameter.numel()
    elif hasattr(optimizer, "fp32_groups"):
        for masters, group in zip(optimizer.fp32_groups, optimizer.fp16_groups, strict=True):
            yield from ((one, master, 0, one.numel(), 0) for one, master in zip(group, masters, strict=True))


def _either(owner: object, *names: str) -> Any:
    return next((getattr(owner, name) for name in names if hasattr(owner, name)), None)
