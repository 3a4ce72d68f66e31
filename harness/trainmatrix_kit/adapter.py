"""What a suite's `adapter` fixture offers, and what it hands back: plain numbers and arrays, never a verdict."""

from dataclasses import dataclass, field
from typing import Protocol

from trainmatrix_kit.job import Job
from trainmatrix_kit.workload import Weights

#: The size of the dataset whose evaluation an adapter's `read` gathers. No device count divides it.
EVALUATION_SAMPLES = 37


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a strategy claims. `test_took_effect` holds the evidence against it. The default is data parallelism."""

    #: Into how many parts each is cut, of which a rank holds one.
    parameter_shards: int = 1
    gradient_shards: int = 1
    optimizer_shards: int = 1
    #: True where each micro-batch's gradients are reduced and freed, as from ZeRO-2 on, and not added up whole.
    reduces_each_micro_batch: bool = False
    #: True where whole tensors or layers are dealt out, or some stay whole, so that shares differ by more than padding.
    uneven: bool = False
    #: How many different shares of the data there are. None means one for each device.
    replicas: int | None = None
    parameters_offloaded: bool = False
    optimizer_offloaded: bool = False


@dataclass(frozen=True)
class Holding:
    """What one rank stores of something, counted from the tensors themselves."""

    elements: int
    #: "cpu", "cuda:1", ...
    devices: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What one rank observed. None of it may be read back from a configuration."""

    #: What the model's matrix products produced: "float32", "bfloat16" or "float16".
    matmul_dtypes: frozenset[str]
    #: Where they ran.
    matmul_devices: frozenset[str]
    #: The ranks that answered a collective of the framework's own. Just this one if it is alone.
    ranks: list[int]
    #: Between steps.
    parameters: Holding
    #: The optimizer's per-element state, such as momentum, without master weights and step counters.
    optimizer: Holding
    #: Just before the optimizer's step, if the framework lets them be seen.
    gradients: Holding | None = None
    #: The most that stayed on the model's own parameters from one micro-batch to the next, if that was watched.
    accumulated: Holding | None = None
    #: The largest element of the logits' gradient, on a rank that has the logits. Only a scaled loss takes it past 1.
    logit_gradient: float | None = None
    #: The collectives' library, such as "nccl" or "gloo".
    backend: str | None = None


@dataclass(frozen=True, kw_only=True)
class Trained:
    """One rank's account of a job. Lists have an entry for each step that this job ran."""

    #: Whole tensors by the workload's names, from the master weights if there are any. A pipeline stage gives its own.
    weights: Weights
    #: Each step's loss over all replicas. Empty on a rank that does not learn it.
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


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What the framework's data loader gave one rank, as sample numbers."""

    #: Two shuffled epochs of `Job.dataset()`. Empty on a rank that has no share of its own, like a later stage.
    epochs: list[list[int]]
    #: What evaluating `Job.dataset(EVALUATION_SAMPLES)` gathered from all ranks. None if the framework gathers nothing.
    evaluated: list[int] | None = None


class Adapter(Protocol):
    """Trains the workload through a framework's public API. A module with these functions will do.

    With `launch = "ranks"` each method is called on every rank and returns that rank's result. With
    `launch = "single"` it starts `job.devices` workers itself and returns a list of their results, by rank.

    Two more methods are optional. Without `layout(job) -> Layout` the claim is data parallelism, and without
    `read(job) -> Reading` the check `test_data` skips.
    """

    def train(self, job: Job) -> Trained | list[Trained]: ...
