"""The workload as a Paddle layer. It records the samples it sees, and the dtype and device of its matrix products."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import options
import paddle
from observe import device_name, dtype_name, local, whole
from paddle import Tensor, nn
from paddle.distributed.auto_parallel.api import dtensor_from_local
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional

from trainmatrix_kit import Job, Workload, traits
from trainmatrix_kit.workloads import IGNORE, Array, Weights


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
        largest = float(np.abs(local(gradient).astype("float32").numpy()).max())
        self.logit_gradient = max(self.logit_gradient or 0.0, largest)

    def product(self, result: Tensor) -> Tensor:
        self.matmul_dtypes.add(dtype_name(result))
        self.matmul_devices.add(device_name(result))
        return result


class Positions(nn.Layer):
    """Has a column for each position, as Paddle cannot shard 11 rows over 8 ranks: see `test_shards_few_rows`."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.weight = self.create_parameter([workload.width, workload.length])

    def forward(self) -> Tensor:
        # A copy, as DataParallel would not average a view's gradient: see `test_averages_transposed_gradient`.
        weight = self.weight.clone()
        if not weight.stop_gradient and not weight.is_dist():
            weight.register_hook(lambda gradient: gradient.contiguous())
        return weight.transpose([1, 0])


class Embed(nn.Layer):
    def __init__(self, job: Job, witness: Witness) -> None:
        super().__init__()
        self.workload = workload = job.workload
        self.tokens = nn.Embedding(workload.vocabulary, workload.width)
        self.positions = Positions(workload)
        if workload.branch_samples:
            self.branch = nn.Linear(workload.width, workload.width)
        if workload.buffers:
            self.register_buffer("gain", _buffer(job, "embed.gain"), persistable=False)
        self.witness, self.overflowing_sample = witness, job.overflowing_sample

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        samples = self.workload.identify(local(tokens).numpy())
        if self.training:
            self.witness.samples += samples
            self.witness.batch_times.append(time.perf_counter())
        if self.training and self.overflowing_sample is not None:
            # All ranks must run the same operations on a distributed tensor, so the ranks without the sample add zeros.
            overflow = np.zeros((len(samples), self.workload.length, self.workload.width), "float32")
            overflow[np.equal(samples, self.overflowing_sample), -1, 0] = np.inf
            addend = paddle.to_tensor(overflow)
            if tokens.is_dist():
                addend = dtensor_from_local(addend, tokens.process_mesh, tokens.placements)
            x.register_hook(lambda gradient: gradient + addend.astype(gradient.dtype))
        x = x + self.positions()
        if self.workload.buffers:
            x = x * self.gain
        return self._with_branch(tokens, x) if self.workload.branch_samples else x

    def _with_branch(self, tokens: Tensor, x: Tensor) -> Tensor:
        # On distributed tensors all ranks decide alike, from the whole batch.
        rows = np.isin(self.workload.identify(whole(tokens)), self.workload.branch_samples)
        if not rows.any():
            return x
        return x + self.branch(x).astype(x.dtype) * paddle.to_tensor(rows[:, None, None]).astype(x.dtype)


def _buffer(job: Job, name: str) -> Tensor:
    return paddle.to_tensor(job.initial_buffers()[name].astype(paddle.get_default_dtype()))


class Attention(nn.Layer):
    def __init__(self, workload: Workload, witness: Witness, *, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        self.query = nn.Linear(workload.width, workload.width, bias_attr=False)
        self.key = nn.Linear(workload.width, workload.width, bias_attr=False)
        self.value = nn.Linear(workload.width, workload.width, bias_attr=False)
        self.out = nn.Linear(workload.width, workload.width)
        self.workload, self.witness = workload, witness

    def forward(self, x: Tensor) -> Tensor:
        workload = self.workload
        size = workload.width // workload.heads
        parts = (self.query, self.key, self.value)
        heads = [part(x).reshape([0, 0, workload.heads, size]) for part in parts]
        if self.fused:
            mixed = self.witness.product(functional.scaled_dot_product_attention(*heads, is_causal=True))
            return self.out(mixed.reshape([0, 0, workload.width]))
        q, k, v = (part.transpose([0, 2, 1, 3]) for part in heads)
        scores = self.witness.product(paddle.matmul(q, k, transpose_y=True)) * size**-0.5
        future = paddle.triu(paddle.full([workload.length, workload.length], -np.inf), 1).astype(scores.dtype)
        mixed = paddle.matmul(functional.softmax(scores + future), v)
        return self.out(mixed.transpose([0, 2, 1, 3]).reshape([0, 0, workload.width]))


class Mlp(nn.Layer):
    def __init__(self, workload: Workload, witness: Witness) -> None:
        super().__init__()
        self.up = nn.Linear(workload.width, workload.hidden)
        self.down = nn.Linear(workload.hidden, workload.width)
        self.witness = witness

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.gelu(self.witness.product(self.up(x)), approximate=True))


class Block(nn.Layer):
    def __init__(self, job: Job, witness: Witness) -> None:
        super().__init__()
        workload = job.workload
        self.norm1 = nn.LayerNorm(workload.width, workload.norm_epsilon)
        self.attention = Attention(workload, witness, fused=job.has(traits.FUSED_ATTENTION))
        self.norm2 = nn.LayerNorm(workload.width, workload.norm_epsilon)
        self.mlp = Mlp(workload, witness)
        self.dropout = nn.Dropout(job.dropout)
        self.job, self.witness = job, witness

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.job.has(traits.CHECKPOINTING)):
            return self._compute(x)
        calls: list[None] = []

        def counted(x: Tensor) -> Tensor:
            calls.append(None)
            if len(calls) > 1:
                self.witness.observed.add(traits.CHECKPOINTING.name)
            return self._compute(x)

        return recompute(counted, x, use_reentrant=self.job.has(options.REENTRANT))

    def _compute(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x)).astype(x.dtype)
        return x + self.dropout(self.mlp(self.norm2(x))).astype(x.dtype)


class Head(nn.Layer):
    def __init__(self, job: Job, witness: Witness) -> None:
        super().__init__()
        self.workload = workload = job.workload
        if workload.buffers:
            self.register_buffer("gain", _buffer(job, "head.gain"))
        self.norm = nn.LayerNorm(workload.width, workload.norm_epsilon)
        self.out = nn.Linear(workload.width, workload.vocabulary)
        self.witness = witness

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x) * self.gain if self.workload.buffers else self.norm(x)
        if self.workload.aliases.get("head.out.weight") == "embed.tokens.weight":
            logits = self.witness.product(paddle.matmul(x, self.out.weight, transpose_y=True)) + self.out.bias
        else:
            logits = self.witness.product(self.out(x))
        if not logits.stop_gradient:
            logits.register_hook(self.witness.note_logit_gradient)
        return logits


class Transformer(nn.Layer):
    """From tokens to logits, with the job's initial weights in Paddle's default dtype."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        workload = job.workload
        if workload.lora_rank or workload.experts:
            raise ValueError("this Paddle model has neither LoRA nor experts")
        self.witness = Witness()
        self.embed = Embed(job, self.witness)
        self.blocks = nn.LayerList([Block(job, self.witness) for _ in range(workload.blocks)])
        self.head = Head(job, self.witness)
        self.block_order = workload.block_order
        parameters = dict(self.named_parameters())
        for alias, name in workload.aliases.items():
            layer, _, attribute = alias.rpartition(".")
            setattr(dict(self.named_sublayers())[layer], attribute, parameters[name])
        initial = job.initial_weights()
        for name, parameter in self.named_parameters():
            parameter.set_value(_transposed(name, initial[name]).astype(paddle.get_default_dtype()))
        self.set_trainable(workload.frozen, trainable=False)

    def set_trainable(self, names: Collection[str], *, trainable: bool) -> None:
        for name, parameter in self.named_parameters():
            if name in names:
                parameter.trainable = trainable

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for index in self.block_order:
            x = self.blocks[index](x)
        return self.head(x)

    def weights(self) -> Weights:
        return {name: _transposed(name, whole(parameter)) for name, parameter in self.named_parameters()}


def _transposed(name: str, value: Array) -> Array:
    """Paddle's linear layers and `Positions` store the transpose of the workload's matrices."""
    return value if name.startswith("embed.tokens") else np.ascontiguousarray(value.T)


def loss_sum(logits: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy summed over the labels that count, in float32 at least."""
    if logits.dtype != paddle.float64:
        logits = logits.astype("float32")
    return functional.cross_entropy(logits, labels.unsqueeze(-1), ignore_index=IGNORE, reduction="sum")
