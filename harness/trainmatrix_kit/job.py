"""A job: the training that a check asks of an adapter."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from trainmatrix_kit.workloads import IGNORE, Array, Weights, Workload

if TYPE_CHECKING:
    from trainmatrix_kit.traits import Trait

#: The size of the dataset whose evaluation an adapter's `read` gathers, on up to eight devices.
EVALUATION_SAMPLES = 37
#: The sizes of jobs are written for up to this many devices, each of which then has a sample of every micro-batch.
_UNSCALED_DEVICES = 8


def scale_for(devices: int) -> int:
    """The `Job.scale` of a cell: past eight devices, the least at which a batch of eight divides among them."""
    return 1 if devices <= _UNSCALED_DEVICES else devices // math.gcd(devices, _UNSCALED_DEVICES)


@dataclass(frozen=True, kw_only=True)
class Sgd:
    """`buffer = momentum * buffer + gradient; weight -= lr * buffer`."""

    lr: float = 0.1
    momentum: float = 0.9


@dataclass(frozen=True, kw_only=True)
class AdamW:
    """Its epsilon is as large as the gradients. With the usual epsilon, the update would not depend on their size."""

    lr: float = 0.01
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 0.03
    weight_decay: float = 0.1


@dataclass(frozen=True, kw_only=True)
class Adam(AdamW):
    """Its weight decay is added to the gradient, and so passes through the moments."""


@dataclass(frozen=True)
class Event:
    """Something that happens just before a micro-batch. Only unfreezing may change what training computes."""

    #: "save" writes a checkpoint into `folder`. "evaluate" finds the mean loss of `Job.evaluation_batch()` in
    #: evaluation mode, without gradients. "read" takes the model's and the optimizer's state dicts, and drops them.
    #: "unfreeze" makes `tensors`, which are frozen until then, trainable.
    kind: Literal["save", "evaluate", "read", "unfreeze"]
    #: Both are counted from 0.
    step: int
    micro_batch: int = 0
    folder: Path | None = None
    tensors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Batch:
    """One replica's share of one micro-batch."""

    tokens: Array
    labels: Array


@dataclass(frozen=True, kw_only=True)
class Step:
    """One optimizer step, whose loss is the sum over all its labels, on all replicas, divided by `labels`."""

    index: int
    batches: list[Batch]
    labels: int


@dataclass(frozen=True, kw_only=True)
class Job:
    strategy: str
    precision: str
    devices: int
    accelerator: str
    seed: int = 0

    #: Optimizer steps from the start of training, those before a checkpoint and skipped ones included.
    steps: int = 4
    #: The size of the dataset. Training runs on into further epochs.
    samples: int = 64
    #: Samples in a micro-batch, over all replicas together.
    batch_size: int = 16
    #: Micro-batches in a step. An epoch's last step has those that remain.
    accumulation: int = 1
    #: If false, samples come in order. If true, any order will do that follows from `seed` and the epoch.
    shuffle: bool = False
    dropout: float = 0.0

    optimizer: Sgd | AdamW = Sgd()
    #: See `lr_factor`.
    lr_decay: float = 0.15
    #: The limit for the L2 norm of all gradients together.
    clip: float | None = None

    #: In fp16, the first loss scale. It doubles after `growth_interval` good steps and halves at every overflow.
    loss_scale: float = 1024.0
    growth_interval: int = 1000
    #: The model makes one element of the embedding's gradient infinite on the rank that meets this sample.
    overflowing_sample: int | None = None

    #: A folder that all ranks see, to write a checkpoint into after the last step.
    save_to: Path | None = None
    #: The checkpoint to continue from. It may have been saved on another number of devices.
    resume_from: Path | None = None

    #: The model that is trained, with its initial weights, data and reference.
    workload: Workload = Workload()  # noqa: RUF009 (it is frozen)
    #: What the numbers of samples were multiplied by, so that batches divide among the cell's devices. It does not
    #: follow `devices`, because a job that is resharded must go on with the same batches.
    scale: int = 1

    # The fields below keep their defaults unless the adapter offers a trait that sets them.
    #: The names of the job's traits.
    traits: tuple[str, ...] = ()
    #: The `options` of those traits, merged.
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    events: tuple[Event, ...] = ()
    #: If set, biases and norms form a second parameter group, with this multiple of the rate and no weight decay.
    second_group: float | None = None
    #: If given, `lr_factor` of each step, for a schedule of the framework's own.
    lr_factors: tuple[float, ...] = ()
    #: For the reference only: a tensor that no rank used in a step is updated with a zero gradient, and not left alone.
    zero_if_unused: bool = False

    def __post_init__(self) -> None:
        if self.overflowing_sample is not None and "embed.tokens.weight" in self.workload.frozen:
            raise ValueError("an overflow is put into the gradient of embed.tokens.weight, which this workload freezes")

    def scaled(self, **changes: Any) -> "Job":
        """Like `replace`, but `samples` and `batch_size` are given as for eight devices, and multiplied by `scale`."""
        sizes = {name: changes[name] * self.scale for name in ("samples", "batch_size") if name in changes}
        return replace(self, **changes | sizes)

    def initial_weights(self) -> Weights:
        """A job that resumes starts from other weights, so that a tensor which is not loaded gives a wrong result."""
        return self.workload.initial_weights(self.seed, draw=1 if self.resume_from else 0)

    def initial_buffers(self) -> Weights:
        return self.workload.initial_buffers(self.seed, draw=1 if self.resume_from else 0)

    def has(self, trait: "Trait") -> bool:
        return trait.name in self.traits

    def events_before(self, step: int, micro_batch: int = 0) -> list[Event]:
        """Unfreezing comes last, so that a job which resumes from a checkpoint of that moment unfreezes too."""
        due = [event for event in self.events if (event.step, event.micro_batch) == (step, micro_batch)]
        return sorted(due, key=lambda event: event.kind == "unfreeze")

    def unfrozen_after(self, step: int = -1) -> list[str]:
        """The tensors that are frozen in this step and trained later. They are in the optimizer throughout."""
        return [name for event in self.events if event.step > step for name in event.tensors]

    def in_second_group(self, name: str) -> bool:
        """`name` is a tensor's, with or without the prefixes that wrappers add."""
        return self.second_group is not None and (name.endswith("bias") or "norm" in name)

    @property
    def second_optimizer(self) -> Sgd | AdamW:
        """The settings of the second parameter group."""
        second = replace(self.optimizer, lr=self.optimizer.lr * (self.second_group or 1))
        return replace(second, weight_decay=0.0) if isinstance(second, AdamW) else second

    def evaluation_batch(self) -> Batch:
        return self.dataset(16 * self.scale)

    @property
    def evaluation_samples(self) -> int:
        """The size of the dataset whose evaluation `read` gathers. It does not divide among several devices."""
        return EVALUATION_SAMPLES * self.scale

    def random_seed(self, rank: int) -> int:
        """The seed for dropout's generator. Like the initial weights, it is different in a job that resumes."""
        return (self.seed + 1000 * rank + (500 if self.resume_from else 0)) % 2**32

    def lr_factor(self, step: int) -> float:
        """What the optimizer's learning rate is multiplied by in this step, counted from 0."""
        if self.lr_factors:
            return self.lr_factors[min(step, len(self.lr_factors) - 1)]
        return 1 / (1 + self.lr_decay * step)

    def dataset(self, size: int | None = None) -> Batch:
        return Batch(*self.workload.samples(self.seed, size or self.samples))

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // (self.batch_size * self.accumulation))

    def window(self, step: int) -> Array:
        """The numbers of the samples of one step."""
        epoch, position = divmod(step, self.steps_per_epoch)
        order = np.arange(self.samples)
        if self.shuffle:
            np.random.RandomState([self.seed % 2**32, 100 + epoch]).shuffle(order)
        size = self.batch_size * self.accumulation
        return order[position * size : (position + 1) * size]

    def schedule(self, replica: int = 0, replicas: int = 1, start: int = 0) -> Iterator[Step]:
        """The steps from `start` on, with this replica's data, for a loop that does not use its framework's loader."""
        if self.batch_size % replicas:
            raise ValueError(f"a micro-batch of {self.batch_size} samples does not divide among {replicas} replicas")
        data = self.dataset()
        for index in range(start, self.steps):
            window = self.window(index)
            shares = [rows[replica::replicas] for rows in window.reshape(-1, self.batch_size)]
            yield Step(
                index=index,
                batches=[Batch(data.tokens[rows], data.labels[rows]) for rows in shares],
                labels=int((data.labels[window] != IGNORE).sum()),
            )
