"""Trains a job in NumPy, on one device and with no framework. The float64 result is the reference."""

import fcntl
import hashlib
import os
import pickle
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from trainmatrix_kit.exchange import write_atomically
from trainmatrix_kit.job import Adam, AdamW, Job, Sgd
from trainmatrix_kit.workloads import Array, Weights
from trainmatrix_kit.workloads.autodiff import ARITHMETIC


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    weights: Weights
    losses: list[float]
    gradient_norms: list[float]
    evaluations: list[float] = field(default_factory=list)


def reference(job: Job) -> Trajectory:
    return _cached(replace(job, precision="fp64"))


def plain(job: Job) -> Trajectory:
    """Train with float32 master weights, and round every result to the job's precision.

    The distance from the reference is the error that this precision causes when nothing is wrong.
    """
    if job.precision not in ARITHMETIC:
        raise ValueError(f"the common checks know the precisions {', '.join(ARITHMETIC)}, and not {job.precision}")
    return _cached(job)


def _cached(job: Job) -> Trajectory:
    """The result is the same for every strategy and device count, so a worker's cells share it."""
    job = replace(job, strategy="", devices=1, accelerator="", save_to=None, resume_from=None)
    events = tuple(event for event in job.events if event.kind in ("evaluate", "unfreeze"))
    job = replace(job, traits=(), options={}, events=events)
    if not (folder := os.environ.get("TRAINMATRIX_REFERENCES")):
        return _train(job)
    file = Path(folder, hashlib.sha256(repr(job).encode()).hexdigest())
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        # All ranks ask at the same moment. One trains, and the others wait for it.
        with file.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not file.exists():
                write_atomically(file, _train(job))
    return pickle.loads(file.read_bytes())


def _train(job: Job) -> Trajectory:
    if job.dropout:
        raise ValueError("there is no reference for dropout, whose masks are each framework's own")
    dtype = ARITHMETIC[job.precision].dtype
    weights = {name: value.astype(dtype) for name, value in job.initial_weights().items()}
    states = {name: _State(np.zeros_like(value), np.zeros_like(value)) for name, value in weights.items()}
    buffers, data, held_out = job.initial_buffers(), job.dataset(), job.evaluation_batch()
    scale = job.loss_scale if job.precision == "fp16" else 1.0

    def run(tokens: Array, labels: Array) -> tuple[float, Weights]:
        return job.workload.loss_and_gradients(weights | buffers, tokens, labels, job.precision, scale)

    losses, norms, evaluations = [], [], []
    for step in range(job.steps):
        due = [event for event in job.events if event.kind == "evaluate" and event.step == step]
        evaluations += [run(held_out.tokens, held_out.labels)[0] for _ in due]
        rows = job.window(step)
        loss, gradients = run(data.tokens[rows], data.labels[rows])
        if job.zero_if_unused:
            gradients = {name: np.zeros_like(weights[name]) for name in job.workload.trainable} | gradients
        gradients = {name: value for name, value in gradients.items() if name not in job.unfrozen_after(step)}
        norm = float(np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values())))
        losses.append(loss)
        norms.append(norm)
        if job.overflowing_sample in rows.tolist():
            continue
        shrink = min(1.0, job.clip / (norm + 1e-6)) if job.clip else 1.0
        for name, gradient in gradients.items():
            optimizer = job.second_optimizer if job.in_second_group(name) else job.optimizer
            lr = optimizer.lr * job.lr_factor(step)
            weights[name] -= lr * _direction(optimizer, weights[name], gradient * shrink, states[name])
    return Trajectory(weights=weights, losses=losses, gradient_norms=norms, evaluations=evaluations)


@dataclass
class _State:
    """What the optimizer keeps for one tensor."""

    first: Array
    second: Array
    steps: int = 0


def _direction(optimizer: Sgd | AdamW, weight: Array, gradient: Array, state: _State) -> Array:
    if isinstance(optimizer, Sgd):
        state.first = optimizer.momentum * state.first + gradient
        return state.first
    decay = optimizer.weight_decay * weight
    if isinstance(optimizer, Adam):
        gradient, decay = gradient + decay, np.zeros_like(decay)
    first, second = optimizer.betas
    state.steps += 1
    state.first = first * state.first + (1 - first) * gradient
    state.second = second * state.second + (1 - second) * gradient * gradient
    mean, square = state.first / (1 - first**state.steps), state.second / (1 - second**state.steps)
    return mean / (np.sqrt(square) + optimizer.eps) + decay
