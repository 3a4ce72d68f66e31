"""Where in a step does a wrong result begin?"""

import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trainmatrix_kit.adapter import Passage
from trainmatrix_kit.comparison import HEADROOM, UPDATE_BOUNDS, number, relative_error
from trainmatrix_kit.job import Job
from trainmatrix_kit.trials import Trials
from trainmatrix_kit.workloads import Array
from trainmatrix_kit.workloads.reference import reference


def locate(trials: Trials, job: Job, tensors: Sequence[str], numbers: Sequence[str]) -> str:
    """`job` ends with its first wrong step. `tensors` are wrong after it, and `numbers`, such as "loss", in it."""
    followed = _follow(trials, job)
    if found := followed and _in_layers(job, followed):
        return found
    if "loss" in numbers:
        return (
            "it begins in the loss, as every layer agrees" if followed else "it begins in the forward pass or the loss"
        )
    agree = ", as every layer agrees, forward and backward" if followed else ""
    order = [name for name in job.workload.trainable if name in tensors]
    if 0 < len(order) < len(job.workload.trainable):
        module = order[-1].rpartition(".")[0]
        return f"it begins at {module}, the last layer with a wrong tensor"
    if job.clip and "gradient norm" not in numbers:
        return "it begins in the clipping or the optimizer, as the gradient's norm is right"
    possible = {
        "the backward pass": not followed,
        "the accumulation": job.accumulation > 1,
        "the reduction": job.devices > 1,
    }
    places = [place for place, can_be in possible.items() if can_be] or ["what is done to the gradients"]
    return f"it begins in {', '.join(places)} or the {'norm for clipping' if job.clip else 'optimizer'}{agree}"


def _follow(trials: Trials, job: Job) -> list[Passage]:
    """The passages of the last step that went through the whole model on one rank, if that model is torch's."""
    cell = trials.cell
    if "trainmatrix_kit.pytorch.model" not in sys.modules or cell.processes != job.devices or job.events:
        return []
    from trainmatrix_kit.pytorch.following import following

    with following() as passages:
        trials.adapter.train(job)
    workload, wanted = job.workload, set(job.window(job.steps - 1).tolist())
    shapes = [(workload.length, workload.width)] * (2 * len(workload.block_order) + 1)
    shapes.append((workload.length, workload.vocabulary))
    whole = [one for one in passages if [output.shape[1:] for output in one.outputs] == shapes]
    last = [one for one in whole if wanted.issuperset(one.samples)][-job.accumulation :]
    return [passage for of_rank in cell.gather(last) for passage in of_rank]


def _in_layers(job: Job, passages: Sequence[Passage]) -> str | None:
    workload, window, data = job.workload, job.window(job.steps - 1), job.dataset()
    weights = reference(replace(job, steps=job.steps - 1)).weights if job.steps > 1 else job.initial_weights()
    rows = [window.tolist().index(sample) for passage in passages for sample in passage.samples]
    exact, plain = (
        workload.passage(weights | job.initial_buffers(), data.tokens[window], data.labels[window], precision)
        for precision in ("fp64", job.precision)
    )
    halves = [f"blocks.{index}.{half}" for index in workload.block_order for half in ("attention", "mlp")]
    names, floor = ["embed", *halves, "head"], UPDATE_BOUNDS[job.precision][0]

    def wrong(seen: Array, expected: Array, rounded: Array) -> str | None:
        error = relative_error(seen, expected[rows])
        limit = max(2 * HEADROOM * relative_error(rounded[rows], expected[rows]), floor)
        return None if error <= limit else f"is off by {number(error)}" if np.isfinite(error) else "is not finite"

    for place, name in enumerate(names):
        seen = np.concatenate([passage.outputs[place] for passage in passages])
        if how := wrong(seen, exact[0][place], plain[0][place]):
            return f"it begins in {name}: its input agrees, and its output {how}"
    if any(len(passage.gradients) < len(names) for passage in passages):
        return None
    # Frameworks scale the loss as they please, and make up for it later.
    logits = np.concatenate([passage.gradients[len(names) - 1] for passage in passages]).astype(np.float64)
    scale = float(np.vdot(logits, exact[1][-1][rows]) / np.vdot(exact[1][-1][rows], exact[1][-1][rows])) or 1.0
    for place in reversed(range(len(names))):
        seen = np.concatenate([passage.gradients[place] for passage in passages]) / scale
        if how := wrong(seen, exact[1][place], plain[1][place]):
            if place == len(names) - 1:
                return f"it begins in the loss: the logits agree, and their gradient {how}"
            return f"it begins in {names[place + 1]}: its output's gradient agrees, and its input's {how}"
    return None
