"""What one run of a script shows by itself."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trainmatrix_kit.judges.probed.samples import micro_batches_differ
from trainmatrix_kit.judges.probed.training import ZERO, Training, length
from trainmatrix_kit.phrases import listed, ranks
from trainmatrix_kit.probe.account import BACKWARD, CLIP, UNSCALE, Piece
from trainmatrix_kit.workloads import Array

_DTYPES = {"fp32": "float32", "tf32": "tf32", "bf16": "bfloat16", "fp16": "float16"}
# How many steps a gradient may need to get past layers that start at zero, after a warm-up's first rate of 0.
_STEPS_TO_REACH_ALL = 4


def _are(names: Sequence[str], one: str, several: str) -> str:
    return f"{listed(names)} {several if len(names) > 1 else one}"


def remarks(own: Training, wanted: int) -> list[str]:
    first = own.accounts[0]
    said = {
        "the probe turned dropout off": any(account.had_dropout for account in own.accounts),
        "the script does not seed torch, so the probe did": not first.seeded_itself,
        "modules under torch.compile are not followed, and the runs on one device are not compiled": first.compiled,
        f"the script ended after step {own.steps}, and {wanted} steps were asked for": own.steps < wanted,
    }
    return [remark for remark, holds in said.items() if holds]


def not_finite(own: Training) -> list[str]:
    if own.accounts[0].overflowed:
        return [f"steps overflow and are skipped, even at a loss scale of {own.accounts[0].overflowed:g}"]
    masks = {name for name, whole in own.weights[0].items() if math.isinf(whole.norm)}
    for step in range(own.steps):
        for what, tensors in (("the gradient of", own.gradients[step]), ("the weight", own.weights[step + 1])):
            if names := [
                name for name, whole in tensors.items() if name not in masks and not math.isfinite(whole.norm)
            ]:
                return [f"in step {step + 1}, {what} {listed(names)} is not finite"]
    return []


def summary(own: Training) -> dict[str, object]:
    first = own.accounts[0]
    return {
        "matmul dtypes": sorted(set().union(*(account.dtypes for account in own.accounts))),
        "weights' dtypes": sorted({parameter.dtype for parameter in own.parameters.values()}),
        "ranks": first.ranks,
        "backend": first.backend or "none",
        "parameters": sum(map(own.size, own.parameters)),
        **{f"{what} held by each rank": [one.held.get(what, 0) for one in own.accounts] for what in first.held},
    }


def against_precision(own: Training, precision: str, *, placeholder: bool) -> list[str]:
    wanted = _DTYPES[precision]
    for rank, account in enumerate(own.accounts):
        where = f" on rank {rank}" if rank else ""
        narrow = account.dtypes - {"float32", "float64"}
        if precision == "fp32" and narrow:
            return [
                f"the cell is fp32, and the script's matrix products are in {listed(sorted(narrow))}{where}",
                "the reference needs fp32: put the option behind a placeholder, such as {bf16:--bf16}",
            ]
        if precision != "fp32" and wanted not in account.dtypes:
            seen = listed(sorted(account.dtypes)) if account.dtypes else "no layer that the probe could see"
            advice = (
                "the script ignores its option, or the forward pass is outside autocast, or that is for another device"
                if placeholder
                else f"the script gets the arguments of fp32: add its option, as in {{{precision}:--{precision}}}"
            )
            return [f"{precision} did not take effect{where}: the matrix products are in {seen}", advice]
    return []


def against_devices(own: Training, accelerator: str) -> list[str]:
    if apart := [account for account in own.accounts if account.ranks != own.devices]:
        group = f"a process group of {apart[0].ranks}" if apart[0].backend else "no process group"
        return [
            f"{own.devices} ranks were started, and the script has {group}, so each rank trains on its own",
            "call init_process_group when WORLD_SIZE is set, or give the framework its number of devices",
        ]
    places = [{parameter.device for parameter in account.parameters.values()} for account in own.accounts]
    used = [{place for place in devices if place.startswith(accelerator)} for devices in places]
    if not all(used):
        return [f"the cell runs on {accelerator}, and the weights are on {listed(sorted(set().union(*places)))}"]
    cards = {(account.host, place) for account, places in zip(own.accounts, used, strict=True) for place in places}
    if accelerator == "cuda" and len(cards) < own.devices:
        return [f"{own.devices} ranks share {listed(sorted(set().union(*used)))}: choose the device by LOCAL_RANK"]
    return []


def _replicas(by_rank: Sequence[Mapping[str, Piece]]) -> Iterator[tuple[str, dict[int, Piece]]]:
    copies: dict[tuple[str, tuple[int, ...]], dict[int, Piece]] = {}
    for rank, pieces in enumerate(by_rank):
        for name, piece in pieces.items():
            if piece.place != (0, 0):
                copies.setdefault((name, piece.place), {})[rank] = piece
    return ((name, held) for (name, _), held in copies.items() if len(held) > 1)


def unequal(by_rank: Sequence[Mapping[str, Piece]]) -> dict[str, list[int]]:
    """The tensors whose replicas differ, each with the ranks that differ from the first that holds it."""
    found = {}
    for name, held in _replicas(by_rank):
        first = next(iter(held.values()))
        near = 1e-11 * math.sqrt(first.squares)
        if others := [rank for rank, one in held.items() if length(np.subtract(one.sketch, first.sketch)) > near]:
            found[name] = others
    return found


def count_replicated(own: Training) -> int:
    first = own.by_rank[0]
    return len({name for name, _ in _replicas([step.weights | step.copies for step in first])})


def between_ranks(own: Training) -> list[str]:
    def line(differing: dict[str, list[int]], what: str) -> str:
        others = ranks(rank for some in differing.values() for rank in some)
        return f"{what} on {others}: {listed(differing)} ({len(differing)} of {len(own.parameters)} tensors)"

    weights = [unequal([one.weights for one in step]) | unequal([one.copies for one in step]) for step in own.by_rank]
    weights.append(unequal([account.final for account in own.accounts]))
    if weights[0]:
        advice = "seed all ranks alike before the model is built, or broadcast it, as DistributedDataParallel does"
        return [line(weights[0], "the ranks start from different weights; they differ"), advice]
    for step, by_rank in enumerate(own.by_rank):
        if not weights[step + 1]:
            continue
        lines = [line(weights[step + 1], f"after step {step + 1} the weights differ")]
        if raw := unequal([one.gradients | one.unclipped for one in by_rank]):
            some = "these gradients are" if len(raw) < len(own.gradients[step]) / 2 else "the gradients are"
            return [
                *lines,
                f"{some} not reduced over the ranks: the forward pass bypasses DistributedDataParallel, the last "
                "backward pass is under no_sync, or the parameter is outside the wrapped model, or was "
                "unfrozen after wrapping",
            ]
        if unequal([one.gradients for one in by_rank]):
            return [*lines, "their gradients are equal before clipping, and not after it"]
        if any(one.settings != by_rank[0].settings for one in by_rank):
            return [
                *lines,
                "their gradients are equal, and the ranks' learning rates are not: step the schedule on all",
            ]
        return [*lines, "their gradients are equal, so the optimizer or the script changes them on some ranks only"]
    return []


def parameters_train(own: Training) -> list[str]:
    trainable = [name for name, parameter in own.parameters.items() if parameter.trainable and own.size(name)]
    with_gradient = {name for step in own.gradients for name in step}
    nonzero = {name for step in own.gradients for name, whole in step.items() if whole.norm}
    optimized = [name for name in trainable if own.parameters[name].in_optimizer]
    start, end = own.weights[0], own.weights[-1]
    moved = {name for name in start.keys() & end.keys() if length(end[name].sketch - start[name].sketch)}
    lines = []
    if outside := [name for name in trainable if name not in optimized and name in nonzero]:
        lines.append(f"{_are(outside, 'is', 'are')} in no optimizer, and would need one or requires_grad=False")
    reached = nonzero if own.steps >= _STEPS_TO_REACH_ALL else with_gradient
    if optimized and not nonzero.intersection(optimized):
        lines.append(
            "no tensor of the optimizer has a gradient when it steps: zero_grad comes between backward and step, "
            "or the optimizer was made for another model, or before the model was moved, cast or wrapped"
        )
    elif starved := [name for name in optimized if name not in reached]:
        lines.append(
            f"{_are(starved, 'gets', 'get')} no gradient in {own.steps} steps: the loss does not use the result, "
            "or detach, no_grad or reentrant checkpointing cuts the graph"
        )
    lines += _unmoved(own, [name for name in optimized if name in nonzero and name not in moved])
    frozen = [name for name in own.parameters if name not in trainable and name not in with_gradient]
    # A model that is only an average of another, as in EMA, is frozen as a whole and does change.
    if changed := [name for name in frozen if name in moved and not _follows_another(own, name, trainable)]:
        lines.append(f"{_are(changed, 'is', 'are')} frozen, and changed")
    return lines


def _follows_another(own: Training, name: str, trainable: Sequence[str]) -> bool:
    """Whether it has moved towards a trainable tensor. If the two began equal, it lags behind a bent path."""
    start, end = own.weights[0], own.weights[-1]
    change = end[name].sketch - start[name].sketch
    for other in (one for one in trainable if one in start and own.parameters[one].shape == own.parameters[name].shape):
        towards = end[other].sketch - start[name].sketch
        began_equal = length(start[other].sketch - start[name].sketch) <= 1e-2 * start[name].norm
        # Weight decay moves a tensor towards zero, and so towards any that is much smaller.
        least = 0.3 if began_equal else max(0.95, _cosine(change, -start[name].sketch))
        if _cosine(change, towards) > least:
            return True
    return False


def _cosine(one: Array, other: Array) -> float:
    return float(np.vdot(one, other)) / (length(one) * length(other) or math.inf)


def _unmoved(own: Training, names: Sequence[str]) -> list[str]:
    if not names:
        return []
    if never := [name for name in names if not any(name in step for step in own.settings)]:
        return [f"the optimizer of {listed(never)} never steps"]
    if idle := [name for name in names if not any(step.get(name, {}).get("lr", 1) for step in own.settings)]:
        return [f"the learning rate of {listed(idle)} is 0 in all {own.steps} steps; after a warm-up, raise --steps"]
    # Early in a warm-up, an update may be below what fp32 can add to a weight.
    stuck = [name for name in names if _reach(own, name) > 2**-20 * own.weights[0].get(name, ZERO).norm]
    if narrow := [name for name in stuck if own.parameters[name].dtype in ("bfloat16", "float16")]:
        return [
            f"{_are(narrow, 'has', 'have')} a gradient and never moved: the weights are kept in "
            f"{own.parameters[narrow[0]].dtype}, which rounds the updates away; keep them in fp32, under autocast"
        ]
    return [f"{_are(stuck, 'has', 'have')} a gradient and never moved"] if stuck else []


def _reach(own: Training, name: str) -> float:
    """About how far the largest step should have moved a tensor."""
    reaches = [0.0]
    for settings, gradients in zip(own.settings, own.gradients, strict=True):
        group, norm, root = settings.get(name, {}), gradients.get(name, ZERO).norm, math.sqrt(own.size(name))
        adapted = norm / (norm / root + group["eps"]) if group.get("eps") else norm
        reaches.append(group.get("lr", 0.0) * adapted)
    return max(reaches)


def order_of_loop(own: Training) -> list[str]:
    first = own.accounts[0]
    later, lines = first.steps[1:], []
    if names := [name for name in own.parameters if later and all(name in step.uncleared for step in later)]:
        whose = f" for the optimizer of {listed(names, 2)}" if first.optimizers > 1 else ""
        lines.append(f"each step adds its gradients to those of the step before: zero_grad is not called{whose}")
    if later and all(step.new_optimizer for step in later):
        lines.append("each step has a new optimizer, so its state, such as momentum, is lost")
    if first.clips_nothing:
        lines.append("nothing is clipped: the clipping function gets a generator, such as parameters(), that is spent")
    # With several optimizers, one's backward pass may well come between another's clipping and its step.
    if first.optimizers > 1:
        return lines
    passes = [[event for event in step.events if event not in (CLIP, UNSCALE)] for step in first.steps]
    # While FSDP accumulates, its gradients are not in `.grad`.
    discards = (
        BACKWARD in events[1:] and micro_batches_differ(step) for events, step in zip(passes, first.steps, strict=True)
    )
    if first.plain_gradients and all(discards):
        lines.append("only the last micro-batch of a step counts: zero_grad is called for each micro-batch")
    return lines + _order_of_clipping([step.events for step in first.steps if CLIP in step.events])


def _order_of_clipping(steps: Sequence[list[str]]) -> list[str]:
    if any(UNSCALE in events and events.index(UNSCALE) > events.index(CLIP) and events[0] != CLIP for events in steps):
        return ["the gradients are clipped while they carry the loss scale: call the scaler's unscale_ first"]
    if steps and all([event for event in events if event != UNSCALE][-1] != CLIP for events in steps):
        return ["clipping has no effect on the step: it comes before the backward pass, or after the step"]
    if steps and all(events[1:].count(CLIP) > 1 for events in steps):
        return ["the gradients are clipped after each micro-batch, and not once before the step"]
    return []
