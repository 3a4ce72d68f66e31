"""The one thing that every suite trains: a small causal transformer, its initial weights and its data.

    embed.tokens[tokens] + embed.positions
    for each block:
        x += attention.out(causal_attention(norm1(x)))
        x += dropout(mlp.down(gelu_tanh(mlp.up(norm2(x)))))
    head.out(head.norm(x))

Matrices are stored as (outputs, inputs). The vocabulary and the length are prime, so that no device count divides
them, while heads and hidden units divide by 8, as tensor parallelism needs.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmatrix_kit.rounding import to_bfloat16

Array = NDArray[Any]
Weights = dict[str, Array]

VOCABULARY = 61
LENGTH = 11
WIDTH = 32
HEADS = 8
HIDDEN = 72
BLOCKS = 2
NORM_EPSILON = 1e-5
#: The label of a position that does not count towards the loss.
IGNORE = -100
MOST_SAMPLES = 256


def _shapes() -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {
        "embed.tokens.weight": (VOCABULARY, WIDTH),
        "embed.positions.weight": (LENGTH, WIDTH),
    }

    def layer(name: str, *shape: int, bias: bool = True) -> None:
        shapes[f"{name}.weight"] = shape
        if bias:
            shapes[f"{name}.bias"] = shape[:1]

    for block in (f"blocks.{index}" for index in range(BLOCKS)):
        layer(f"{block}.norm1", WIDTH)
        # A key's bias has no gradient, so its update would be pure rounding noise.
        for part in ("query", "key", "value"):
            layer(f"{block}.attention.{part}", WIDTH, WIDTH, bias=False)
        layer(f"{block}.attention.out", WIDTH, WIDTH)
        layer(f"{block}.norm2", WIDTH)
        layer(f"{block}.mlp.up", HIDDEN, WIDTH)
        layer(f"{block}.mlp.down", WIDTH, HIDDEN)
    layer("head.norm", WIDTH)
    layer("head.out", VOCABULARY, WIDTH)
    return shapes


SHAPES = _shapes()
PARAMETERS = sum(int(np.prod(shape)) for shape in SHAPES.values())


def initial_weights(seed: int, draw: int = 0) -> Weights:
    """Float32 values that bf16 and fp16 hold exactly, so that a framework that casts them starts from the same."""
    return {name: value.copy() for name, value in _drawn(seed, draw).items()}


@cache
def _drawn(seed: int, draw: int) -> Weights:
    random = _random(seed, 1 + draw)
    weights = {}
    for name, shape in SHAPES.items():
        if name.startswith("embed"):
            value = random.normal(0, 0.7, shape)
        elif len(shape) == 2:
            value = random.normal(0, 0.7 / np.sqrt(shape[1]), shape)
        else:
            value = random.normal(1 if name.endswith("weight") else 0, 0.05, shape)
        weights[name] = to_bfloat16(np.round(value * 4096) / 4096)
    return weights


@cache
def samples(seed: int) -> tuple[Array, Array]:
    """Tokens and labels, each (MOST_SAMPLES, LENGTH). A label belongs to its own position: nothing is to be shifted.

    Labels are random, so no two samples pull the same way and one that is lost or repeated shows in the update.
    """
    random = _random(seed, 0)
    tokens = random.randint(0, VOCABULARY, (MOST_SAMPLES, LENGTH)).astype(np.int64)
    tokens[:, 1], tokens[:, 0] = np.divmod(np.arange(MOST_SAMPLES), VOCABULARY)
    labels = random.randint(0, VOCABULARY, tokens.shape).astype(np.int64)
    # The first position never counts, so libraries that drop it before counting labels get the same count.
    prompts = random.randint(1, LENGTH, (MOST_SAMPLES, 1))
    labels[np.arange(LENGTH) < prompts] = IGNORE
    return tokens, labels


def identify(tokens: Array) -> list[int]:
    """The numbers of the samples in a batch, which their first two tokens spell."""
    return [int(row[0] + row[1] * VOCABULARY) for row in tokens]


def _random(seed: int, stream: int) -> np.random.RandomState:
    # The legacy generator, as only its streams are promised to stay the same from one NumPy release to the next.
    return np.random.RandomState([seed % 2**32, stream])
