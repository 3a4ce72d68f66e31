"""The workload as a torch module. It records the samples it sees, and the dtype and device of its matrix products."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trainmatrix_kit import traits
from trainmatrix_kit.job import Job
from trainmatrix_kit.workloads import IGNORE, Workload
from trainmatrix_kit.workloads.autodiff import LORA_SCALE
from trainmatrix_kit.workloads.transformer import LORA_TARGETS


@dataclass
class Witness:
    """What a model saw on this rank while it trained."""

    matmul_dtypes: set[str] = field(default_factory=set)
    matmul_devices: set[str] = field(default_factory=set)
    samples: list[int] = field(default_factory=list)
    batch_times: list[float] = field(default_factory=list)
    logit_gradient: float | None = None
    #: The names of the traits that were seen at work.
    observed: set[str] = field(default_factory=set)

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
        self.workload = workload = job.workload
        self.tokens = nn.Embedding(workload.vocabulary, workload.width)
        self.positions = nn.Embedding(workload.length, workload.width)
        if workload.branch_samples:
            self.branch = nn.Linear(workload.width, workload.width)
        if workload.buffers:
            self.register_buffer("gain", torch.from_numpy(job.initial_buffers()["embed.gain"]), persistent=False)
        self.witness, self.overflowing_sample = witness, job.overflowing_sample

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        if self.training and torch.is_grad_enabled():
            samples = self.workload.identify(tokens.cpu().numpy())
            self.witness.samples += samples
            self.witness.batch_times.append(time.perf_counter())
            self.witness.matmul_devices.add(str(x.device))
            if self.overflowing_sample in samples:
                # Only one element of one tensor overflows, so that after sharding only one rank sees it.
                row = samples.index(self.overflowing_sample)
                x.register_hook(lambda gradient: _overflow(gradient, row))
        x = x + self.positions(torch.arange(self.workload.length, device=tokens.device))
        if self.workload.buffers:
            x = x * self.gain.to(x.dtype)
        return self._with_branch(tokens, x) if self.workload.branch_samples else x

    def _with_branch(self, tokens: Tensor, x: Tensor) -> Tensor:
        rows = [sample in self.workload.branch_samples for sample in self.workload.identify(tokens.cpu().numpy())]
        return x + self.branch(x) * x.new_tensor(rows)[:, None, None] if any(rows) else x


class Norm(nn.LayerNorm):
    """Computes in float32 whatever the dtype of the weights, as large models do.

    With 16-bit weights, torch's CPU kernel sums their gradients in 16 bits, row by row. That causes three times the
    error of everything else together, and would hide a fault of a few percent.
    """

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload.width, eps=workload.norm_epsilon)

    def forward(self, x: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        weight, bias = self.weight.to(wide), self.bias.to(wide)
        return functional.layer_norm(x.to(wide), self.normalized_shape, weight, bias, self.eps).to(x.dtype)


class Attention(nn.Module):
    """By default it uses no fused kernel, because their backward passes are not bit-for-bit repeatable on GPUs."""

    def __init__(self, workload: Workload, witness: Witness, fused: bool = False) -> None:
        super().__init__()
        self.fused = fused
        self.query = nn.Linear(workload.width, workload.width, bias=False)
        self.key = nn.Linear(workload.width, workload.width, bias=False)
        self.value = nn.Linear(workload.width, workload.width, bias=False)
        self.out = nn.Linear(workload.width, workload.width)
        self.head_size = workload.width // workload.heads
        self.witness = witness

    def forward(self, x: Tensor) -> Tensor:
        # A forward pass inside the backward pass is a recomputation, whoever asked for it.
        if torch._C._current_graph_task_id() != -1:
            self.witness.observed.add(traits.CHECKPOINTING.name)
        size, length = self.head_size, x.shape[1]
        # The number of heads is left open, as under tensor parallelism a rank has only some.
        q, k, v = (part(x).unflatten(-1, (-1, size)).transpose(1, 2) for part in (self.query, self.key, self.value))
        if self.fused:
            mixed = self.witness.product(functional.scaled_dot_product_attention(q, k, v, is_causal=True))
            return self.out(mixed.transpose(1, 2).flatten(2))
        scores = self.witness.product(q @ k.transpose(2, 3)) * size**-0.5
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        return self.out((scores.masked_fill(future, -torch.inf).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, workload: Workload, witness: Witness) -> None:
        super().__init__()
        self.up = nn.Linear(workload.width, workload.hidden)
        self.down = nn.Linear(workload.hidden, workload.width)
        self.witness = witness

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.gelu(self.witness.product(self.up(x)), approximate="tanh"))


class Mixture(nn.Module):
    """All experts on one rank. A strategy that spreads them puts a module of its own in this one's place."""

    def __init__(self, workload: Workload, witness: Witness) -> None:
        super().__init__()
        self.router = nn.Linear(workload.width + workload.experts, workload.experts, bias=False)
        self.experts = nn.ModuleList(Mlp(workload, witness) for _ in range(workload.experts))

    def router_input(self, x: Tensor) -> Tensor:
        count = self.router.out_features
        hint = functional.one_hot(torch.arange(x.shape[1], device=x.device) % count, count)
        return torch.cat([x, hint.to(x.dtype).expand(len(x), -1, -1)], -1)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's weight and expert."""
        logits = self.router(self.router_input(x))
        return logits.to(torch.promote_types(logits.dtype, torch.float32)).softmax(-1).max(-1)

    def forward(self, x: Tensor) -> Tensor:
        gate, choice = self.route(x)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            y[choice == index] = expert(x[choice == index]).to(x.dtype)
        return (gate[..., None] * y).to(x.dtype)


class Block(nn.Module):
    def __init__(self, job: Job, witness: Witness, mixture: bool = False) -> None:
        super().__init__()
        self.norm1 = Norm(job.workload)
        self.attention = Attention(job.workload, witness, fused=job.has(traits.FUSED_ATTENTION))
        self.norm2 = Norm(job.workload)
        self.mlp: nn.Module = (Mixture if mixture else Mlp)(job.workload, witness)
        self.dropout = nn.Dropout(job.dropout)
        #: What checkpoints the activations. A framework's own function may take the place of torch's.
        self.checkpoint: Callable[..., Tensor] | None = _checkpoint if job.has(traits.CHECKPOINTING) else None

    def forward(self, x: Tensor) -> Tensor:
        return self.checkpoint(self._compute, x) if self.checkpoint else self._compute(x)

    def _compute(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.dropout(self.mlp(self.norm2(x)))


def _checkpoint(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return checkpoint(function, x, use_reentrant=False)


class Head(nn.Module):
    def __init__(self, workload: Workload, witness: Witness) -> None:
        super().__init__()
        self.register_buffer("gain", torch.ones(workload.width) if workload.buffers else None)
        self.norm = Norm(workload)
        self.out = nn.Linear(workload.width, workload.vocabulary)
        self.witness = witness

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        logits = self.witness.product(self.out(x if self.gain is None else x * self.gain.to(x.dtype)))
        if logits.requires_grad:
            logits.register_hook(self.witness.note_logit_gradient)
        return logits


class Transformer(nn.Module):
    """From tokens to logits, with the job's initial weights."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        workload = job.workload
        self.witness = Witness()
        self.embed = Embed(job, self.witness)
        mixtures = [bool(workload.experts) and index == 0 for index in range(workload.blocks)]
        self.blocks = nn.ModuleList(Block(job, self.witness, mixture) for mixture in mixtures)
        self.head = Head(workload, self.witness)
        self.block_order, self.repeats_block = workload.block_order, workload.repeats_block
        if workload.lora_rank:
            self.add_lora(lora_config(workload))
        initial = {name: torch.from_numpy(value) for name, value in job.initial_weights().items()}
        if workload.buffers:
            initial["head.gain"] = torch.from_numpy(job.initial_buffers()["head.gain"])
        self.load_state_dict(initial | {alias: initial[name] for alias, name in workload.aliases.items()})
        for alias, name in workload.aliases.items():
            layer, _, attribute = alias.rpartition(".")
            setattr(self.get_submodule(layer), attribute, self.get_parameter(name))
        for name in workload.frozen:
            self.get_parameter(name).requires_grad_(False)
        if job.has(traits.COMPILE):
            self._compile(job)

    def add_lora(self, config: Any) -> None:
        import peft

        peft.inject_adapter_in_model(config, self)

    def _compile(self, job: Job) -> None:
        """Only the last MLP is compiled, which takes a fraction of the time. On CPU no code is generated."""
        backend = torch._dynamo.lookup_backend("inductor" if job.accelerator == "cuda" else "aot_eager")
        observed = self.witness.observed

        def watched(graph: Any, inputs: Any) -> Any:
            observed.add(traits.COMPILE.name)
            return backend(graph, inputs)

        # Otherwise the graphs of an earlier job would serve this one.
        torch._dynamo.reset()
        self.blocks[-1].mlp.compile(backend=watched)

    def layers(self) -> dict[str, nn.Module]:
        """The layers in the order in which they run, keyed by the prefix of their weights' names, for pipelines."""
        blocks = {f"blocks.{index}": block for index, block in enumerate(self.blocks)}
        return {"embed": self.embed, **blocks, "head": self.head}

    def forward(self, tokens: Tensor) -> Tensor:
        x = tokens
        for name, layer in self.layers().items():
            x = layer(layer(x) if self.repeats_block and name == "blocks.0" else x)
        return x


def lora_config(workload: Workload) -> Any:
    import peft

    rank = workload.lora_rank
    return peft.LoraConfig(r=rank, lora_alpha=LORA_SCALE * rank, target_modules=list(LORA_TARGETS))


def loss_sum(logits: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy summed over the labels that count, in float32 at least."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORE, reduction="sum")
