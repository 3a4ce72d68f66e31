"""The workload: a small causal transformer, with its initial weights, its data, and its loss and gradients.

    embed.tokens[tokens] + embed.positions
    for each block:
        x += attention.out(causal_attention(norm1(x)))
        x += dropout(mlp.down(gelu_tanh(mlp.up(norm2(x)))))
    head.out(head.norm(x))

Matrices are stored as (outputs, inputs). The fields of `Workload` describe what other workloads add to this.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from trainmatrix_kit.workloads.autodiff import ARITHMETIC, Array, Layers, Weights
from trainmatrix_kit.workloads.rounding import to_bfloat16

Shapes = dict[str, tuple[int, ...]]

#: The label of a position that does not count towards the loss.
IGNORE = -100
#: The layers of each attention that get a LoRA adapter.
LORA_TARGETS = ("query", "value")
# Unscaled, the gradients of activations would underflow.
_SCALES = {"fp16": 1024.0}
#: Samples are drawn in chunks of this many, so that a sample does not depend on the size of its dataset.
_CHUNK = 256


@dataclass(frozen=True, kw_only=True)
class Workload:
    """By default the vocabulary and the length are prime, so that no device count divides them.

    The default numbers of heads and hidden units divide by 8, as tensor parallelism needs.
    """

    vocabulary: int = 61
    length: int = 11
    width: int = 32
    heads: int = 8
    hidden: int = 72
    blocks: int = 2
    norm_epsilon: float = 1e-5
    #: Groups of names that share one tensor. The tensor is known by the name that comes first in the model.
    tied: Collection[Collection[str]] = ()
    #: The tensors that get no gradient and must not change.
    frozen: Collection[str] = ()
    #: For these samples, the embedding ends with `x += embed.branch(x)`. A batch without one does not call that layer.
    branch_samples: tuple[int, ...] = ()
    #: If true, the first block is applied twice in a row.
    repeats_block: bool = False
    #: If true, the token embedding is multiplied by the buffer `embed.gain`, which checkpoints leave out, after the
    #: positions are added; and the output of `head.norm` by `head.gain`, which checkpoints hold.
    buffers: bool = False
    #: If not 0, each query and value has a LoRA adapter of this rank, under PEFT's names, and all else is frozen.
    lora_rank: int = 0
    #: If not 0, the first block's MLP is a mixture of this many, `mlp.experts.N`. The input of `mlp.router` is the
    #: token's, followed by `one_hot(position % experts)`. That decides the choice by a margin that no rounding reaches.
    experts: int = 0

    def __post_init__(self) -> None:
        for size, least in {"vocabulary": 2, "length": 2, "width": 2, "heads": 1, "hidden": 1, "blocks": 1}.items():
            if getattr(self, size) < least:
                raise ValueError(f"a workload's {size} must be at least {least}, and is {getattr(self, size)}")
        if self.width % self.heads:
            raise ValueError(f"a width of {self.width} does not divide among {self.heads} heads")
        # Stored as ordered tuples, so that equal workloads have the same hash and repr however they were written.
        object.__setattr__(self, "tied", tuple(sorted(self._in_model_order(group) for group in self.tied)))
        shapes, uses = self._untied_shapes(), Counter(name for group in self.tied for name in group)
        frozen = [name for name in self.shapes if ".lora_" not in name] if self.lora_rank else self.frozen
        object.__setattr__(self, "frozen", self._in_model_order(frozen))
        for group in self.tied:
            if len(group) < 2 or len({shapes[name] for name in group}) > 1 or any(uses[name] > 1 for name in group):
                raise ValueError(f"cannot tie {group}: a group needs two or more names of one shape, in no other group")
        for alias, name in self.aliases.items():
            if alias in self.frozen:
                raise ValueError(f"{alias} is tied to {name}, so freeze it by that name")
        if not self.trainable:
            raise ValueError("every tensor is frozen, so there is nothing to train")

    def _in_model_order(self, names: Collection[str]) -> tuple[str, ...]:
        if isinstance(names, str):
            raise ValueError(f"expected a list of tensor names, and got the single name {names!r}")
        known = self._untied_shapes()
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"the workload has no tensor {unknown[0]!r}")
        return tuple(name for name in known if name in names)

    def _untied_shapes(self) -> Shapes:
        width = self.width
        shapes: Shapes = {
            "embed.tokens.weight": (self.vocabulary, width),
            "embed.positions.weight": (self.length, width),
        }

        def layer(name: str, *shape: int, bias: bool = True) -> None:
            shapes[f"{name}.weight"] = shape
            if bias:
                shapes[f"{name}.bias"] = shape[:1]

        def feed_forward(name: str) -> None:
            layer(f"{name}.up", self.hidden, width)
            layer(f"{name}.down", width, self.hidden)

        if self.branch_samples:
            layer("embed.branch", width, width)
        for block in (f"blocks.{index}" for index in range(self.blocks)):
            layer(f"{block}.norm1", width)
            # A key's bias has no gradient, so its update would be pure rounding noise.
            for part in ("query", "key", "value"):
                if self.lora_rank and part in LORA_TARGETS:
                    layer(f"{block}.attention.{part}.base_layer", width, width, bias=False)
                    layer(f"{block}.attention.{part}.lora_A.default", self.lora_rank, width, bias=False)
                    layer(f"{block}.attention.{part}.lora_B.default", width, self.lora_rank, bias=False)
                else:
                    layer(f"{block}.attention.{part}", width, width, bias=False)
            layer(f"{block}.attention.out", width, width)
            layer(f"{block}.norm2", width)
            if self.experts and block == "blocks.0":
                layer(f"{block}.mlp.router", self.experts, width + self.experts, bias=False)
                for expert in range(self.experts):
                    feed_forward(f"{block}.mlp.experts.{expert}")
            else:
                feed_forward(f"{block}.mlp")
        layer("head.norm", width)
        layer("head.out", self.vocabulary, width)
        return shapes

    @property
    def aliases(self) -> dict[str, str]:
        """Each further name of a tied tensor, with the name that the tensor has in `shapes`."""
        return {alias: name for name, *others in self.tied for alias in others}

    @property
    def shapes(self) -> Shapes:
        """Every tensor, in the order of the model. A tied tensor is listed once."""
        aliases = self.aliases
        return {name: shape for name, shape in self._untied_shapes().items() if name not in aliases}

    @property
    def trainable(self) -> Shapes:
        """The tensors of `shapes` that are not frozen."""
        return {name: shape for name, shape in self.shapes.items() if name not in self.frozen}

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def trainable_count(self) -> int:
        return sum(map(math.prod, self.trainable.values()))

    def initial_weights(self, seed: int, draw: int = 0) -> Weights:
        """Float32 values that bf16 and fp16 hold exactly, so that a framework that casts them changes nothing."""
        weights = _draw_weights(self, seed, draw)
        if self.lora_rank:
            # A LoRA checkpoint may hold the adapters alone, so every draw has the same base model.
            weights = _draw_weights(self, seed, 0) | {name: weights[name] for name in self.trainable}
        return {name: value.copy() for name, value in weights.items()}

    def initial_buffers(self, seed: int, draw: int = 0) -> Weights:
        """Like the weights, the buffer that checkpoints hold differs from one draw to the next."""
        draws = {"embed.gain": 0, "head.gain": 0 if self.lora_rank else draw} if self.buffers else {}
        return {
            name: to_bfloat16(_random(seed, 1000 + index, own).uniform(0.5, 1.5, self.width))
            for index, (name, own) in enumerate(draws.items())
        }

    @property
    def block_order(self) -> list[int]:
        return [0] * self.repeats_block + list(range(self.blocks))

    def samples(self, seed: int, count: int) -> tuple[Array, Array]:
        """Tokens and labels, each of shape (count, length). A label belongs to its own position and is not shifted.

        Labels are random, so every sample has a different gradient, and a lost or repeated one shows in the update.
        """
        if not 0 < count <= self.vocabulary**2:
            raise ValueError(
                f"a dataset has 1 to {self.vocabulary**2} samples, and not {count}:"
                f" two tokens of a vocabulary of {self.vocabulary} must spell each sample's number"
            )
        tokens, labels = zip(
            *(_draw_chunk(self, seed, chunk) for chunk in range(math.ceil(count / _CHUNK))), strict=True
        )
        return np.concatenate(tokens)[:count], np.concatenate(labels)[:count]

    def identify(self, tokens: Array) -> list[int]:
        """The numbers of the samples in a batch, which their first two tokens spell."""
        return [int(row[0] + row[1] * self.vocabulary) for row in tokens]

    def loss_and_gradients(
        self, weights: Weights, tokens: Array, labels: Array, precision: str = "fp64", loss_scale: float = 1.0
    ) -> tuple[float, Weights]:
        """The mean cross-entropy over the labels that count, and the gradient of each trainable tensor that is used.

        `weights` includes the buffers.
        """
        return self._backpropagate(weights, tokens, labels, precision, loss_scale)[:2]

    def passage(
        self, weights: Weights, tokens: Array, labels: Array, precision: str
    ) -> tuple[list[Array], list[Array]]:
        """The outputs of the embedding, of each half of each block and of the head, and the gradients there."""
        outputs, gradients = self._backpropagate(weights, tokens, labels, precision, _SCALES.get(precision, 1.0))[2:]
        # The head has a norm, perhaps a gain, and a linear layer.
        end = len(outputs) - 2 - self.buffers
        places = [*range(end - 2 * len(self.block_order) - 1, end), -1]
        return [outputs[at] for at in places], [gradients[at] / _SCALES.get(precision, 1.0) for at in places]

    def _backpropagate(
        self, weights: Weights, tokens: Array, labels: Array, precision: str, loss_scale: float
    ) -> tuple[float, Weights, list[Array], list[Array]]:
        arithmetic, aliases = ARITHMETIC[precision], self.aliases
        untied = weights | {alias: weights[name] for alias, name in aliases.items()}
        layers = Layers(untied, arithmetic, heads=self.heads, norm_epsilon=self.norm_epsilon)
        forward = [layers.embed]
        if self.buffers:
            forward.append(partial(layers.scale, "embed.gain"))
        if (rows := np.isin(self.identify(tokens), self.branch_samples)).any():
            forward.append(partial(layers.branch, "embed.branch", rows))
        for block in (f"blocks.{index}" for index in self.block_order):
            forward += [partial(layers.residual, branch, block) for branch in (layers.attention, layers.mlp)]
        forward.append(partial(layers.norm, "head.norm"))
        if self.buffers:
            forward.append(partial(layers.scale, "head.gain"))
        forward.append(partial(layers.linear, "head.out"))

        x, backward, outputs, flowing = tokens, [], [], []
        for layer in forward:
            x, step = layer(x)
            backward.append(step)
            outputs.append(x)
        loss, gradient = layers.cross_entropy(x, labels, labels != IGNORE, loss_scale)
        for step in reversed(backward):
            flowing.append(gradient)
            gradient = step(gradient)

        gradients = layers.gradients
        for alias, name in aliases.items():
            gradients[name] = gradients[name] + gradients.pop(alias)
        trainable = {
            name: arithmetic.store(value) / loss_scale for name, value in gradients.items() if name not in self.frozen
        }
        return loss, trainable, outputs, flowing[::-1]


@cache
def _draw_weights(workload: Workload, seed: int, draw: int) -> Weights:
    random = _random(seed, 1 + draw)
    weights = {}
    for name, shape in workload.shapes.items():
        if name == "embed.tokens.weight" and workload.aliases.get("head.out.weight") == name:
            # It is the output layer too, and at an embedding's usual size the softmax would saturate.
            value = random.normal(0, 1.4 / np.sqrt(shape[1]), shape)
        elif name in ("embed.tokens.weight", "embed.positions.weight"):
            value = random.normal(0, 0.7, shape)
        elif name.endswith("router.weight"):
            small = random.normal(0, 0.1 / np.sqrt(workload.width), (workload.experts, workload.width))
            value = np.hstack([small, 2 * np.eye(workload.experts)])
        elif len(shape) == 2:
            value = random.normal(0, 0.7 / np.sqrt(shape[1]), shape)
        else:
            value = random.normal(1 if name.endswith("weight") else 0, 0.05, shape)
        weights[name] = to_bfloat16(np.round(value * 4096) / 4096)
    return weights


@cache
def _draw_chunk(workload: Workload, seed: int, chunk: int) -> tuple[Array, Array]:
    random = _random(seed, 0, chunk) if chunk else _random(seed, 0)
    tokens = random.randint(0, workload.vocabulary, (_CHUNK, workload.length)).astype(np.int64)
    tokens[:, 1], tokens[:, 0] = np.divmod(chunk * _CHUNK + np.arange(_CHUNK), workload.vocabulary)
    labels = random.randint(0, workload.vocabulary, tokens.shape).astype(np.int64)
    # The first position never counts, so libraries that drop it before counting labels get the same count.
    prompts = random.randint(1, workload.length, (_CHUNK, 1))
    labels[np.arange(workload.length) < prompts] = IGNORE
    return tokens, labels


def _random(seed: int, *stream: int) -> np.random.RandomState:
    # NumPy promises only for its legacy generator that the streams stay the same from one release to the next.
    return np.random.RandomState([seed % 2**32, *stream])
