"""Why a script's run differs from its run on one device, in the words of those who write such scripts."""

import math
from collections.abc import Iterator
from statistics import median

from trainmatrix_kit.judges.probed import alone, samples, settings
from trainmatrix_kit.judges.probed.gradients import AFTER_CLIPPING, BEFORE_CLIPPING, UPDATE, Comparison, Finding
from trainmatrix_kit.judges.probed.locating import SAMPLE_TOLERANCE, Trace
from trainmatrix_kit.judges.probed.training import Training, length, projection, times
from trainmatrix_kit.phrases import listed

# A framework may cast the first weights.
_START_TOLERANCE = {"fp32": 1e-6, "tf32": 1e-6, "fp16": 2e-3, "bf16": 1e-2}
# Below this noise, a factor between two gradients is exact enough to tell its cause.
_CLEAR = 0.02


def other_model(own: Training, reference: Training) -> list[str]:
    ours, theirs = own.parameters, reference.parameters
    lines = []
    if extra := [name for name in ours if name not in theirs]:
        untied = ": a tied weight has come apart" if theirs.keys() <= ours.keys() else ""
        lines.append(f"the model has {listed(extra)}, and on one device it has not{untied}")
    if absent := [name for name in theirs if name not in ours]:
        lines.append(f"the model lacks {listed(absent)}, which it has on one device")
    if other := [name for name in ours if name in theirs and own.size(name) != reference.size(name)]:
        lines.append(f"{other[0]} has the shape {ours[other[0]].shape}, and {theirs[other[0]].shape} on one device")
    return lines


def other_weights(compared: Comparison) -> list[str]:
    own, reference, tolerance = compared.own, compared.reference, _START_TOLERANCE[compared.precision]
    start = reference.weights[0]
    apart = [
        name
        for name, whole in own.weights[0].items()
        if name in start and length(whole.sketch - start[name].sketch) > tolerance * start[name].norm
    ]
    if apart:
        return [
            f"the runs did not start from the same weights: {listed(apart)} ({len(apart)} of {len(start)} tensors)",
            "seed every rank alike before the model is built, or load its weights; a model that is initialised "
            "after sharding gets other weights on each number of devices",
        ]
    return []


def other_samples(compared: Comparison) -> list[str]:
    """Samples may be packed in ways that the probe cannot match, so they count only if the gradients differ."""
    own, reference = compared.own, compared.reference
    for step in range(compared.wrong[0].step + 1 if compared.wrong else 0):
        if lines := samples.against_reference(own, reference, step, SAMPLE_TOLERANCE[compared.precision]):
            return lines
    return []


def first_kink(compared: Comparison) -> int | None:
    """The step in which rounding flipped a kink for a few samples, if the runs part there. A fault would recur.

    fp32's plain run is coarse enough to meet such kinks itself.
    """
    if compared.precision == "fp32" or not compared.wrong:
        return None
    steps = [step for step in range(compared.judged) if Trace(compared, step).has_kink()]
    return steps[0] if steps and steps[0] <= compared.wrong[0].step and 2 * len(steps) <= compared.judged else None


def by_design(compared: Comparison) -> list[str]:
    own, layers = compared.own, compared.own.accounts[0].batch_norms
    sizes = [[len(batch) for batch in samples.batches(run, 0)] for run in (own, compared.reference)]
    if compared.wrong and layers and sizes[0] != sizes[1]:
        return [
            f"BatchNorm differs by design: {listed(layers)} normalise{'s' * (len(layers) == 1)} each rank's batch "
            "by its own statistics",
            "to compare the rest, use SyncBatchNorm, which needs GPUs, or put these layers in eval mode for the check",
        ]
    first = compared.wrong[0] if compared.wrong else None
    draws = all(step.draws for step in own.accounts[0].steps)
    if first and draws and first.stage == BEFORE_CLIPPING and not _ratio(compared, first):
        trace = Trace(compared, first.step)
        forward = trace.forward()
        where = forward or trace.backward() or ""
        if trace.is_empty or forward or "in the loss" in where:
            return [
                "the script draws random numbers in every step, and the runs may have drawn different ones",
                *filter(None, [where.replace("it begins", "the difference begins")]),
                "for the check, turn that noise off, or draw it for the global batch and give each rank its share",
            ]
    return []


def explain(compared: Comparison) -> list[str]:
    if compared.own.steps != compared.reference.steps and not compared.wrong:
        return [f"the script ends after step {compared.own.steps}, and on one device after {compared.reference.steps}"]
    if not compared.wrong:
        return []
    first = compared.wrong[0]
    shown = _clearest(compared)
    wrong = [one for one in compared.wrong if (one.step, one.stage) == (shown.step, shown.stage)]
    tensors = [one for one in wrong if one.tensor]
    worst = max(tensors or wrong, key=lambda one: one.deviation.share).deviation.describe(compared.precision)
    if first.stage == UPDATE:
        return [*_of_update(compared, first), worst]
    names = [str(one.tensor) for one in tensors]
    count = f"first wrong at step {first.step + 1}; {len(names)} of {len(compared.names)} tensors"
    count += f": {listed(names)}" if 0 < len(names) < len(compared.names) else ""
    causes = list(_of_clipping(compared, first) if first.stage == AFTER_CLIPPING else _of_gradient(compared, wrong))
    return [*causes, worst, count]


def _clearest(compared: Comparison) -> Finding:
    """The first wrong finding, unless noise blurs its factor and a later step shows one more clearly."""
    first = compared.wrong[0]
    if first.stage != BEFORE_CLIPPING or compared.blur(first.step) < _CLEAR:
        return first
    steps = {one.step: one for one in reversed(compared.wrong) if one.stage == BEFORE_CLIPPING}
    scaled = [one for one in steps.values() if _ratio(compared, one)]
    return min(scaled, key=lambda one: compared.blur(one.step)) if first.step in [one.step for one in scaled] else first


def _ratio(compared: Comparison, finding: Finding, names: list[str] | None = None) -> float | None:
    """The one factor between these gradients and the reference's, if that explains most of the difference."""
    runs = (compared.own, compared.reference)
    stages = [run.gradients if finding.stage == AFTER_CLIPPING else run.unclipped for run in runs]
    seen, expected = (compared.stacked(stage[finding.step]) for stage in stages)
    rows = [place for place, name in enumerate(compared.names) if names is None or name in names]
    ratio = projection(seen[rows], expected[rows])
    if not ratio or not math.isfinite(ratio):
        return None
    rest = length(seen[rows] / ratio - expected[rows]) / length(expected[rows])
    return ratio if rest < 0.5 * min(abs(ratio - 1), 0.6) else None


def _near(value: float, target: float) -> bool:
    return math.isclose(value, target, rel_tol=0.06)


def _of_gradient(compared: Comparison, wrong: list[Finding]) -> Iterator[str]:
    own, step = compared.own, wrong[0].step
    trace, ratio = Trace(compared, step), _ratio(compared, wrong[0])
    names = [one.tensor for one in wrong if one.tensor]
    weights = list(trace.weights.values())
    located = trace.forward() or trace.backward()
    if step and (schedule := settings.against_reference(own, compared.reference, until=step)):
        yield f"the gradients differ because {schedule[0]}"
    elif alone.unequal([rank.gradients | rank.unclipped for rank in own.by_rank[step]]):
        yield "it begins in the reduction: the ranks' gradients differ, so they are not averaged over the ranks"
    elif ratio:
        factor = ratio / median(weights) if weights else None
        cause = _of_scale(compared, step, ratio, factor)
        yield f"the gradient is {times(ratio)} times that of one device" + (f": {cause}" if cause else "")
        if located:
            yield located
        elif factor:
            where = "the loss" if _near(factor, 1 / own.devices) else "the reduction"
            yield f"it begins in {where}: every module agrees, forward and backward, but for that factor"
    elif located:
        yield located
        if "in the loss" in located and own.devices > 1:
            yield "the loss of a sample may depend on the other samples of its rank's batch"
    elif weights and max(weights) - min(weights) > wrong[0].deviation.limit * abs(median(weights)) / 2:
        yield from _mean_of_means(sorted(weights))
    elif names and len(names) <= len(compared.names) / 2:
        some = _ratio(compared, wrong[0], names)
        how = f"{times(some)} times that of one device" if some else "wrong"
        agrees = "" if trace.is_empty else ", although its input and its output's gradient agree"
        module = names[-1].rpartition(".")[0] or "the model"
        yield f"it begins in {module}: the gradient of {names[-1]} is {how}{agrees}"
    elif not trace.is_empty:
        dynamic = len(weights) < len(samples.batches(own, step))
        where = "the loss or the reduction" if dynamic else "the reduction" if own.devices > 1 else "the accumulation"
        yield f"it begins in {where}: every module agrees, forward and backward"
        if dynamic and not _near_enough(weights, own):
            yield from _mean_of_means(weights)


def _near_enough(weights: list[float], own: Training) -> bool:
    """Whether the batches that could be followed have the weight that an average over the ranks needs."""
    return all(math.isclose(weight, own.devices, rel_tol=1e-3) for weight in weights)


def _mean_of_means(weights: list[float]) -> Iterator[str]:
    yield (
        "it begins in the loss: it is a mean of means, so a batch with fewer tokens or samples weighs each of them "
        "more; divide the summed loss by the count over all ranks and micro-batches"
    )
    if len(weights) > 1:
        yield f"the samples of one batch count {times(weights[-1] / weights[0])} times as much as those of another"


def _of_scale(compared: Comparison, step: int, ratio: float, reduction: float | None) -> str:
    """`reduction` is the factor that the gradient gained after the backward pass, if the modules were followed."""
    own, ranks = compared.own, compared.own.devices
    ours, theirs = own.micro_batches(step), compared.reference.micro_batches(step)
    scale = own.by_rank[step][0].loss_scale
    causes = []
    if scale > 1 and _near(ratio, scale):
        return (
            "it still carries the loss scale; call the scaler's unscale_ before clipping, and step through the scaler"
        )
    if ours != theirs and _near(ratio, ours / theirs):
        causes.append(f"the losses of the micro-batches ({ours}, and {theirs} on one device) are added, not averaged")
    if ours != theirs and _near(ratio, theirs / ours):
        causes.append(f"the loss is divided twice by the micro-batches ({ours}, and {theirs} on one device)")
    averaged = reduction is None or _near(reduction, 1 / ranks)
    if ranks > 1 and _near(ratio, 1 / ranks):
        if averaged:
            causes.append("a summed loss is being averaged over ranks, or a mean loss is also divided by their number")
        else:
            causes.append("the gradients are divided by the number of ranks twice")
    if ranks > 1 and _near(ratio, ranks):
        if averaged:
            causes.append(
                "each rank's loss is multiplied by the number of ranks, although it is already a mean over its batch"
            )
        if reduction is None or not averaged:
            causes.append("the gradients are summed over the ranks, and not averaged")
    return "; or ".join(causes)


def _of_clipping(compared: Comparison, finding: Finding) -> Iterator[str]:
    ratio = _ratio(compared, finding)
    how = f"is {times(ratio)} times that of one device" if ratio else "does not"
    yield f"it begins in the clipping: the gradient agrees before it, and after it {how}"
    if not compared.own.clips(finding.step):
        yield "the script clips on one device, and not here"
    elif not compared.own.accounts[0].plain_gradients and compared.own.devices > 1:
        yield "each rank may be clipping by the norm of its own shard; under FSDP, call the model's clip_grad_norm_"


def _of_update(compared: Comparison, finding: Finding) -> Iterator[str]:
    seen, expected = (compared.updates(run, finding.step) for run in (compared.own, compared.reference))
    size = f"{times(length(seen) / length(expected))} times as large as" if length(expected) else "other than"
    yield f"it begins in the optimizer: the gradients agree, and the update is {size} on one device"
    yield from settings.against_reference(compared.own, compared.reference, until=finding.step + 1)[:2]
    if narrow := {one.dtype for one in compared.own.parameters.values() if one.trainable} & {"bfloat16", "float16"}:
        yield f"the weights are kept in {listed(sorted(narrow))}, which rounds small updates away"
