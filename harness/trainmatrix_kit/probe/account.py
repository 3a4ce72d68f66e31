"""What the probe is asked, and what one rank answers. The two ends may be different Pythons."""

from collections.abc import Sequence
from dataclasses import dataclass, field

#: The variable that holds a `Request`, as JSON.
REQUEST = "TRAINMATRIX_PROBE"
#: The numbers in the sketch of a tensor. A prime, so that no usual shape lines up with it.
WIDTH = 127
#: The numbers in the sketch of one sample's activations.
ROW_WIDTH = 8

#: What a step's `events` can hold.
BACKWARD, BACKWARD_ON_GRADIENTS, CLIP, UNSCALE = "backward", "backward onto earlier gradients", "clip", "unscale"


@dataclass(frozen=True, kw_only=True)
class Request:
    #: Where the account is written. The rank's stack goes beside it.
    file: str
    steps: int
    seed: int
    #: For a plain run: the bits of mantissa that weights, activations and their gradients are rounded to.
    mantissa: int | None = None
    #: In place of the script's first loss scale.
    loss_scale: float | None = None
    #: A file of orders that its shuffling samplers take in place of their own.
    orders: str | None = None


@dataclass(frozen=True)
class Piece:
    """The part of a tensor that one rank holds. The sketches of a tensor's shards add up to that of the whole."""

    #: Where it lies in the whole tensor. Pieces with the same place are replicas.
    place: tuple[int, ...]
    sketch: Sequence[float]
    #: The sum of its squared elements.
    squares: float


@dataclass(frozen=True, kw_only=True)
class Parameter:
    shape: tuple[int, ...]
    dtype: str
    device: str
    trainable: bool
    in_optimizer: bool
    #: Whether ranks split it along another dimension than the first, as tensor parallelism does.
    split_across: bool = False


@dataclass(frozen=True)
class Rows:
    """An activation or its gradient, with a sketch for each sample."""

    shape: tuple[int, ...]
    sketches: list[list[float]]


@dataclass(kw_only=True)
class Call:
    """One call of a module. Its rows are those of its batch."""

    module: str
    input: Rows | None = None
    output: Rows | None = None
    output_gradient: Rows | None = None
    input_gradient: Rows | None = None


@dataclass(kw_only=True)
class Batch:
    """What went into the model's first layer once, and the calls that followed, in the order in which they ended."""

    #: For integers: the checksums of each row whole, without its padding on the right, and without that on the left.
    tokens: list[tuple[int, int, int]] = field(default_factory=list)
    #: For floats: a sketch of each row.
    values: list[list[float]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens or self.values)


@dataclass(frozen=True)
class Shuffle:
    """One pass through a shuffling sampler of torch's."""

    kind: str
    #: Of the dataset.
    length: int
    epoch: int | None
    #: As far as it was read.
    order: list[int] = field(default_factory=list)


@dataclass(kw_only=True)
class Step:
    #: Just before the update. Master weights, where there are any. Frozen weights are in the first step only.
    weights: dict[str, Piece] = field(default_factory=dict)
    #: The weights that the model computes with, where those are not the master weights.
    copies: dict[str, Piece] = field(default_factory=dict)
    #: As the optimizer gets them, and as the first call of a clipping function got them.
    gradients: dict[str, Piece] = field(default_factory=dict)
    unclipped: dict[str, Piece] = field(default_factory=dict)
    #: For each tensor, the numbers of its optimizer group, such as "lr".
    settings: dict[str, dict[str, float]] = field(default_factory=dict)
    batches: list[Batch] = field(default_factory=list)
    #: What each backward pass started from, without the loss scale.
    losses: list[float] = field(default_factory=list)
    loss_scale: float = 1.0
    events: list[str] = field(default_factory=list)
    #: The tensors of optimizers whose gradients were never cleared since their last step.
    uncleared: list[str] = field(default_factory=list)
    #: Whether the optimizer had never stepped before.
    new_optimizer: bool = False
    #: Whether torch's generator was drawn from, between the last step and this one.
    draws: bool = False


@dataclass(kw_only=True)
class Account:
    steps: list[Step] = field(default_factory=list)
    #: The weights after the last step.
    final: dict[str, Piece] = field(default_factory=dict)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    #: The size of its process group, and the group's library. With no group it is 1, and None.
    ranks: int = 1
    backend: str | None = None
    #: What the layers that multiply matrices produced: "float32", "tf32", "bfloat16" or "float16".
    dtypes: set[str] = field(default_factory=set)
    #: The elements of parameters, gradients and optimizer state that it stores.
    held: dict[str, int] = field(default_factory=dict)
    optimizers: int = 0
    #: Whether gradients accumulate in `.grad`, so that the events tell when they were cleared.
    plain_gradients: bool = True
    backward_passes: int = 0
    #: The lowest loss scale, if a step was skipped for an overflow.
    overflowed: float | None = None
    #: The BatchNorm layers that used the statistics of this rank's batch alone.
    batch_norms: list[str] = field(default_factory=list)
    shuffles: list[Shuffle] = field(default_factory=list)
    clips_nothing: bool = False
    #: Whether DeepSpeed's engine runs the loop.
    has_engine: bool = False
    seeded_itself: bool = False
    had_dropout: bool = False
    compiled: bool = False
    #: The machine that it ran on.
    host: tuple[str, str] = ("", "")
    #: When each step ended, in seconds, and the most memory that it has held on its device, in bytes.
    step_ends: list[float] = field(default_factory=list)
    peak_memory: int = 0
    #: The distributions that it has imported.
    packages: list[str] = field(default_factory=list)
