"""The workload's transformer, which notes as it runs what it was given and what its products came out as."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainmatrix_kit import workload
from trainmatrix_kit.job import Job
from trainmatrix_kit.workload import BLOCKS, HEADS, HIDDEN, IGNORE, LENGTH, NORM_EPSILON, VOCABULARY, WIDTH


@dataclass
class Witness:
    """What a model saw on this rank while it trained."""

    matmul_dtypes: set[str] = field(default_factory=set)
    matmul_devices: set[str] = field(default_factory=set)
    samples: list[int] = field(default_factory=list)
    logit_gradient: float | None = None

    def note_logit_gradient(self, gradient: Tensor) -> None:
        self.logit_gradient = max(self.logit_gradient or 0.0, float(gradient.abs().max()))

    def product(self, result: Tensor) -> Tensor:
        self.matmul_dtypes.add(str(result.dtype).removeprefix("torch."))
        self.matmul_devices.add(str(result.device))
        return result


def _overflow(gradient: Tensor, row: int) -> Tensor:
    gradient = gradient.clone()
    gradient[row, -1, 0] = torch.inf
    return gradient


class Embed(nn.Module):
    def __init__(self, job: Job, witness: Witness) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.witness, self.overflowing_sample = witness, job.overflowing_sample

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        if self.training and torch.is_grad_enabled():
            samples = workload.identify(tokens.cpu().numpy())
            self.witness.samples += samples
            self.witness.matmul_devices.add(str(x.device))
            if self.overflowing_sample in samples:
                # One element of one tensor, so that after sharding only one rank can see it.
                row = samples.index(self.overflowing_sample)
                x.register_hook(lambda gradient: _overflow(gradient, row))
        return x + self.positions(torch.arange(LENGTH, device=tokens.device))


class Norm(nn.LayerNorm):
    """In float32 whatever the weights are, as large models have it.

    With 16-bit weights, torch's CPU kernel adds up their gradients in 16 bits, row by row, which costs three times
    the error of everything else together and would hide a fault of a few percent.
    """

    def __init__(self) -> None:
        super().__init__(WIDTH, eps=NORM_EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        return functional.layer_norm(x.to(wide), (WIDTH,), self.weight.to(wide), self.bias.to(wide), self.eps).to(
            x.dtype
        )


class Attention(nn.Module):
    """Written out, since the fused kernels' backward passes are not bit-for-bit repeatable on GPUs."""

    def __init__(self, witness: Witness) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.witness = witness

    def forward(self, x: Tensor) -> Tensor:
        size = WIDTH // HEADS
        # The number of heads is left open, as under tensor parallelism a rank has only some.
        q, k, v = (part(x).unflatten(-1, (-1, size)).transpose(1, 2) for part in (self.query, self.key, self.value))
        scores = self.witness.product(q @ k.transpose(2, 3)) * size**-0.5
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu(1)
        return self.out((scores.masked_fill(future, -torch.inf).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, witness: Witness) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)
        self.witness = witness

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.gelu(self.witness.product(self.up(x)), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, job: Job, witness: Witness) -> None:
        super().__init__()
        self.norm1 = Norm()
        self.attention = Attention(witness)
        self.norm2 = Norm()
        self.mlp = Mlp(witness)
        self.dropout = nn.Dropout(job.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.dropout(self.mlp(self.norm2(x)))


class Head(nn.Module):
    def __init__(self, witness: Witness) -> None:
        super().__init__()
        self.norm = Norm()
        self.out = nn.Linear(WIDTH, VOCABULARY)
        self.witness = witness

    def forward(self, x: Tensor) -> Tensor:
        logits = self.witness.product(self.out(self.norm(x)))
        if logits.requires_grad:
            logits.register_hook(self.witness.note_logit_gradient)
        return logits


class Transformer(nn.Module):
    """From tokens to logits, with the job's initial weights."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.witness = Witness()
        self.embed = Embed(job, self.witness)
        self.blocks = nn.ModuleList(Block(job, self.witness) for _ in range(BLOCKS))
        self.head = Head(self.witness)
        self.load_state_dict({name: torch.from_numpy(value) for name, value in job.initial_weights().items()})

    def layers(self) -> dict[str, nn.Module]:
        """The parts in the order in which they run, by the prefix of their weights' names, to cut a pipeline from."""
        blocks = {f"blocks.{index}": block for index, block in enumerate(self.blocks)}
        return {"embed": self.embed, **blocks, "head": self.head}

    def forward(self, tokens: Tensor) -> Tensor:
        x = tokens
        for layer in self.layers().values():
            x = layer(x)
        return x


def loss_sum(logits: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy summed over the labels that count, in float32 at least."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORE, reduction="sum")
