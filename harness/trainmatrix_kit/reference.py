"""A job's training in NumPy, on one device and with no framework: in float64 it is the reference."""

import hashlib
import os
import pickle
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trainmatrix_kit.autodiff import ARITHMETIC, loss_and_gradients
from trainmatrix_kit.cell import write_whole
from trainmatrix_kit.job import AdamW, Job, Sgd
from trainmatrix_kit.workload import Array, Weights


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    weights: Weights
    losses: list[float]
    gradient_norms: list[float]


def reference(job: Job) -> Trajectory:
    return _remembered(replace(job, precision="fp64"))


def plain(job: Job) -> Trajectory:
    """The same with float32 master weights and every result rounded to the job's precision.

    Its distance from the reference is what that precision costs when nothing is wrong.
    """
    if job.precision not in ARITHMETIC:
        raise ValueError(f"the common checks know the precisions {', '.join(ARITHMETIC)}, and not {job.precision}")
    return _remembered(job)


def _remembered(job: Job) -> Trajectory:
    """The result is the same for every strategy and device count, so a worker's cells share it."""
    job = replace(job, strategy="", devices=1, accelerator="", save_to=None, resume_from=None)
    if not (folder := os.environ.get("TRAINMATRIX_REFERENCES")):
        return _train(job)
    file = Path(folder, hashlib.sha256(repr(job).encode()).hexdigest())
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        write_whole(file, _train(job))
    return pickle.loads(file.read_bytes())


def _train(job: Job) -> Trajectory:
    if job.dropout:
        raise ValueError("there is no reference for dropout, whose masks are each framework's own")
    arithmetic = ARITHMETIC[job.precision]
    weights = {name: value.astype(arithmetic.dtype) for name, value in job.initial_weights().items()}
    moments = {name: np.zeros((2, *value.shape), value.dtype) for name, value in weights.items()}
    data = job.dataset()
    losses, norms, taken = [], [], 0
    for step in range(job.steps):
        rows = job.window(step)
        scale = job.loss_scale if job.precision == "fp16" else 1.0
        loss, gradients = loss_and_gradients(weights, data.tokens[rows], data.labels[rows], arithmetic, scale)
        norm = float(np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values())))
        losses.append(loss)
        norms.append(norm)
        if job.overflowing_sample in rows.tolist():
            continue
        taken += 1
        shrink = min(1.0, job.clip / (norm + 1e-6)) if job.clip else 1.0
        lr = job.optimizer.lr * job.lr_factor(step)
        for name, gradient in gradients.items():
            weights[name] -= lr * _direction(job.optimizer, weights[name], gradient * shrink, moments[name], taken)
    return Trajectory(weights=weights, losses=losses, gradient_norms=norms)


def _direction(optimizer: Sgd | AdamW, weight: Array, gradient: Array, moments: Array, taken: int) -> Array:
    if isinstance(optimizer, Sgd):
        moments[0] = optimizer.momentum * moments[0] + gradient
        return moments[0]
    first, second = optimizer.betas
    moments[0] = first * moments[0] + (1 - first) * gradient
    moments[1] = second * moments[1] + (1 - second) * gradient * gradient
    mean, square = moments[0] / (1 - first**taken), moments[1] / (1 - second**taken)
    return mean / (np.sqrt(square) + optimizer.eps) + optimizer.weight_decay * weight
