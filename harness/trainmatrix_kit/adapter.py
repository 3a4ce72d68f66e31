"""The interface of a suite's `adapter` fixture, and its results. They are numbers and arrays, never a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from trainmatrix_kit.job import EVALUATION_SAMPLES as EVALUATION_SAMPLES
from trainmatrix_kit.job import Job
from trainmatrix_kit.workloads import Array, Weights


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a strategy claims. `test_took_effect` compares it with the evidence. The default is data parallelism."""

    #: The number of shards. Each rank holds one.
    parameter_shards: int = 1
    gradient_shards: int = 1
    optimizer_shards: int = 1
    #: True if gradients are reduced and freed after each micro-batch, as in ZeRO-2 and ZeRO-3.
    reduces_each_micro_batch: bool = False
    #: True if shards differ by more than padding, because ranks hold whole tensors or layers, or some stay unsharded.
    uneven: bool = False
    #: How many different shares of the data there are. None means one for each device.
    replicas: int | None = None
    parameters_offloaded: bool = False
    optimizer_offloaded: bool = False


@dataclass(frozen=True)
class Holding:
    """How many elements of some tensors one rank stores, and where. It is counted from the tensors themselves."""

    elements: int
    #: "cpu", "cuda:1", ...
    devices: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What one rank observed. None of it may be read back from a configuration."""

    #: What the model's matrix products produced: "float32", "bfloat16" or "float16".
    matmul_dtypes: frozenset[str]
    #: The devices on which the matrix products ran.
    matmul_devices: frozenset[str]
    #: The ranks that answered one of the framework's collectives. With no process group, only this rank.
    ranks: list[int]
    #: The parameters that this rank stores between steps.
    parameters: Holding
    #: The optimizer's per-element state, such as momentum, without master weights and step counters.
    optimizer: Holding
    #: The gradients that this rank stores just before the optimizer's step, if the framework exposes them.
    gradients: Holding | None = None
    #: The most gradient elements that stayed on the model's parameters between two micro-batches, if measured.
    accumulated: Holding | None = None
    #: The largest element of the logits' gradient, on a rank that has the logits. It exceeds 1 only with loss scaling.
    logit_gradient: float | None = None
    #: The collectives' library, such as "nccl" or "gloo".
    backend: str | None = None
    #: The names of the traits that were seen at work, such as a kernel that ran.
    observed: frozenset[str] = frozenset()
    #: `time.perf_counter()` as each training batch entered the model, from which the time of a step follows.
    batch_times: Sequence[float] = ()
    #: The most memory that this process has held on its device, in bytes. 0 if it is not known.
    peak_memory: int = 0


@dataclass(frozen=True, kw_only=True)
class Trained:
    """One rank's account of a job. Lists have an entry for each step that this job ran."""

    #: Whole tensors by the workload's names, from the master weights if there are any. A pipeline stage gives its own.
    weights: Weights
    #: Each step's loss over all replicas. Empty on a rank that never sees the loss, such as an early pipeline stage.
    losses: list[float]
    evidence: Evidence
    #: This rank's own copies of tensors that others hold too, if those are not `weights` (bf16 working copies, say).
    replicated: Weights | None = None
    #: With `Job.clip`, the gradient norm that the framework found, before clipping.
    gradient_norms: list[float] = field(default_factory=list)
    #: In fp16, the loss scale after each step.
    loss_scales: list[float] = field(default_factory=list)
    #: The learning rate that the optimizer had in each step.
    learning_rates: list[float] = field(default_factory=list)
    #: The numbers of the samples that went through this rank's embedding, in order.
    samples: list[int] = field(default_factory=list)
    #: The loss that each "evaluate" event found. Empty on a rank that never sees the loss.
    evaluations: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Passage:
    """One batch on its way through the model: the output of each layer, and by its place the gradient there."""

    samples: list[int]
    outputs: list[Array] = field(default_factory=list)
    gradients: dict[int, Array] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What the framework's data loader gave one rank, as sample numbers."""

    #: Two shuffled epochs of `Job.dataset()`. Empty on a rank that reads no data, such as a later pipeline stage.
    epochs: list[list[int]]
    #: What evaluating `Job.evaluation_samples` samples gathered from all ranks. None if the framework gathers nothing.
    evaluated: list[int] | None = None


class Adapter(Protocol):
    """Trains the workload through a framework's public API. A module with these functions will do.

    With `launch = "ranks"` each method is called on every rank and returns that rank's result. With
    `launch = "single"` it starts `job.devices` workers itself and returns a list of their results, by rank.

    More methods are optional. Without `layout(job) -> Layout` the claim is data parallelism. Without
    `read(job) -> Reading` the check `test_data` skips, and without `offer(job) -> Offer` `test_combinations`,
    `test_recomputation` and `test_wide` do. `test_loaders` needs `loader_offer(job) -> Offer` and
    `load(job) -> Loaded`.
    """

    def train(self, job: Job) -> Trained | list[Trained]: ...
