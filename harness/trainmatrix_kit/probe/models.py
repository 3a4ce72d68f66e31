"""Finds a script's models, and gives their modules the names that they have without a framework's wrappers."""

import gc
from collections import Counter
from collections.abc import Collection, Iterator

from torch import nn

_WRAPPED = {"_checkpoint_wrapped_module", "_forward_module", "_fsdp_wrapped_module", "_orig_mod", "_original_module"}
# These keep the model as `module`.
_WRAPPERS = {"DataParallel", "DeepSpeedEngine", "DistributedDataParallel"}


def name_modules(called: Collection[nn.Module], optimized: Collection[int]) -> list[tuple[str, nn.Module]]:
    """Every module of the models that hold a module that was called, or a tensor whose id is in `optimized`.

    A wrapper has the name of what it wraps. With several models, each name starts with its model's class.
    """
    # Lightning calls a model's parts and never the model, so the calls alone do not lead to it.
    modules = [one for one in gc.get_objects() if issubclass(type(one), nn.Module) and "_modules" in vars(one)]
    children = {id(child) for module in modules for child in module._modules.values()}
    order = {id(module): place for place, module in enumerate(called)}
    models = []
    for top in (module for module in modules if id(module) not in children):
        members = list(_walk(top, "", set()))
        tensors = {id(one) for _, member in members for one in member._parameters.values() if one is not None}
        first = min((order[id(member)] for _, member in members if id(member) in order), default=len(order))
        if tensors and (first < len(order) or not tensors.isdisjoint(optimized)):
            models.append((first, -len(members), tensors, members))
    known: set[int] = set()
    distinct = []
    for _, _, tensors, members in sorted(models, key=lambda model: model[:2]):
        if not tensors <= known:
            known |= tensors
            distinct.append(members)
    if len(distinct) == 1:
        return distinct[0]
    uses: Counter[str] = Counter()
    named = []
    for members in distinct:
        # FSDP2 gives a module a class of its own.
        kind = type([module for name, module in members if not name][-1]).__name__.removeprefix("FSDP")
        uses[kind] += 1
        label = kind if uses[kind] == 1 else f"{kind}#{uses[kind]}"
        named += [(joined(label, name), module) for name, module in members]
    return named


def joined(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner else outer or inner


def _walk(module: nn.Module, name: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    if id(module) in seen:
        return
    seen.add(id(module))
    yield name, module
    wraps = any(kind.__name__ in _WRAPPERS for kind in type(module).__mro__)
    for key, child in module._modules.items():
        if child is not None:
            hidden = key in _WRAPPED or (wraps and key == "module")
            yield from _walk(child, name if hidden else joined(name, key), seen)
