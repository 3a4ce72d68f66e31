"""Layers and their gradients in NumPy, in float64 or with the roundings of a narrower precision."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmatrix_kit.workloads.rounding import to_bfloat16, to_float16, to_tensorfloat32

Array = NDArray[Any]
Weights = dict[str, Array]

#: Takes the gradient of a layer's output and returns that of its input. It also stores the layer's own gradients.
Backward = Callable[[Array], Array]

#: What a low-rank adapter's output is multiplied by: PEFT's `lora_alpha / r`.
LORA_SCALE = 2


def _unchanged(values: Array) -> Array:
    return values


@dataclass(frozen=True)
class Arithmetic:
    dtype: type[np.floating[Any]]
    #: Applied to every weight that is read, and to every activation and gradient that is produced.
    store: Callable[[Array], Array] = _unchanged
    #: Applied to the operands of a matrix product.
    operand: Callable[[Array], Array] = _unchanged


ARITHMETIC = {
    "fp64": Arithmetic(np.float64),
    "fp32": Arithmetic(np.float32),
    "tf32": Arithmetic(np.float32, operand=to_tensorfloat32),
    "bf16": Arithmetic(np.float32, store=to_bfloat16),
    "fp16": Arithmetic(np.float32, store=to_float16),
}


def _softmax(x: Array) -> Array:
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


class Layers:
    """Each layer returns its output and its backward pass. The backward passes fill `gradients`."""

    def __init__(self, weights: Weights, arithmetic: Arithmetic, *, heads: int, norm_epsilon: float) -> None:
        self.heads, self.norm_epsilon = heads, norm_epsilon
        self.store, self.operand = arithmetic.store, arithmetic.operand
        self.weights = {name: self.store(value.astype(arithmetic.dtype)) for name, value in weights.items()}
        self.gradients: Weights = {}

    def add_gradient(self, name: str, gradient: Array) -> None:
        self.gradients[name] = self.gradients[name] + gradient if name in self.gradients else gradient

    def product(self, left: Array, right: Array) -> Array:
        return self.operand(left) @ self.operand(right)

    def embed(self, tokens: Array) -> tuple[Array, Backward]:
        table = self.weights["embed.tokens.weight"]

        def backward(dy: Array) -> Array:
            self.gradients["embed.tokens.weight"] = np.eye(len(table), dtype=dy.dtype)[tokens.ravel()].T @ _rows(dy)
            self.gradients["embed.positions.weight"] = dy.sum(0)
            return dy

        return self.store(table[tokens] + self.weights["embed.positions.weight"]), backward

    def linear(self, name: str, x: Array) -> tuple[Array, Backward]:
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")

        def backward(dy: Array) -> Array:
            self.add_gradient(f"{name}.weight", self.product(_rows(dy).T, _rows(x)))
            if bias is not None:
                self.add_gradient(f"{name}.bias", _rows(dy).sum(0))
            return self.store(self.product(dy, weight))

        y = self.product(x, weight.T)
        return self.store(y if bias is None else y + bias), backward

    def projection(self, name: str, x: Array) -> tuple[Array, Backward]:
        """A linear layer, with its low-rank adapter if it has one."""
        if f"{name}.base_layer.weight" not in self.weights:
            return self.linear(name, x)
        y, base = self.linear(f"{name}.base_layer", x)
        low, down = self.linear(f"{name}.lora_A.default", x)
        extra, up = self.linear(f"{name}.lora_B.default", low)
        return self.store(y + LORA_SCALE * extra), lambda dy: self.store(base(dy) + down(up(LORA_SCALE * dy)))

    def branch(self, name: str, rows: Array, x: Array) -> tuple[Array, Backward]:
        """Adds a linear layer's output to these samples only."""
        y, backward = self.linear(name, x)
        mask = rows[:, None, None].astype(x.dtype)
        return self.store(x + mask * y), lambda dy: self.store(dy + backward(mask * dy))

    def scale(self, buffer: str, x: Array) -> tuple[Array, Backward]:
        gain = self.weights[buffer]
        return self.store(x * gain), lambda dy: self.store(dy * gain)

    def norm(self, name: str, x: Array) -> tuple[Array, Backward]:
        weight = self.weights[f"{name}.weight"]
        spread = np.sqrt(x.var(-1, keepdims=True) + self.norm_epsilon)
        unit = (x - x.mean(-1, keepdims=True)) / spread

        def backward(dy: Array) -> Array:
            self.add_gradient(f"{name}.weight", _rows(dy * unit).sum(0))
            self.add_gradient(f"{name}.bias", _rows(dy).sum(0))
            du = dy * weight
            return self.store((du - du.mean(-1, keepdims=True) - unit * (du * unit).mean(-1, keepdims=True)) / spread)

        return self.store(unit * weight + self.weights[f"{name}.bias"]), backward

    def residual(
        self, branch: Callable[[str, Array], tuple[Array, Backward]], block: str, x: Array
    ) -> tuple[Array, Backward]:
        y, backward = branch(block, x)
        return self.store(x + y), lambda dy: self.store(dy + backward(dy))

    def mlp(self, block: str, x: Array) -> tuple[Array, Backward]:
        x, norm = self.norm(f"{block}.norm2", x)
        layer = self.mixture if f"{block}.mlp.router.weight" in self.weights else self.feed_forward
        y, backward = layer(f"{block}.mlp", x)
        return y, lambda dy: norm(backward(dy))

    def feed_forward(self, name: str, x: Array) -> tuple[Array, Backward]:
        h, up = self.linear(f"{name}.up", x)
        c, cubic = (2 / np.pi) ** 0.5, 0.044715
        tanh = np.tanh(c * h * (1 + cubic * h * h))
        y, down = self.linear(f"{name}.down", self.store(0.5 * h * (1 + tanh)))
        slope = 0.5 * (1 + tanh) + 0.5 * h * (1 - tanh * tanh) * c * (1 + 3 * cubic * h * h)
        return y, lambda dy: up(self.store(down(dy) * slope))

    def mixture(self, name: str, x: Array) -> tuple[Array, Backward]:
        """Each token goes to its likeliest expert, whose output is weighted by that likelihood."""
        count = len(self.weights[f"{name}.router.weight"])
        one_hot = np.eye(count, dtype=x.dtype)
        hint = np.broadcast_to(one_hot[np.arange(x.shape[1]) % count], (*x.shape[:2], count))
        logits, router = self.linear(f"{name}.router", np.concatenate([x, hint], -1))
        p = _softmax(logits)
        choice = p.argmax(-1)
        gate = (p * one_hot[choice]).sum(-1, keepdims=True)
        y, experts = np.zeros_like(x), []
        for index in range(count):
            y[choice == index], expert = self.feed_forward(f"{name}.experts.{index}", x[choice == index])
            experts.append(expert)

        def backward(dy: Array) -> Array:
            dx = router(self.store((dy * y).sum(-1, keepdims=True) * gate * (one_hot[choice] - p)))[..., : x.shape[-1]]
            for index, expert in enumerate(experts):
                dx[choice == index] += expert(self.store(dy * gate)[choice == index])
            return self.store(dx)

        return self.store(gate * y), backward

    def attention(self, block: str, x: Array) -> tuple[Array, Backward]:
        batch, length, width = x.shape
        scale = (width // self.heads) ** -0.5

        def split(joined: Array) -> Array:
            return joined.reshape(batch, length, self.heads, -1).swapaxes(1, 2)

        def join(heads: Array) -> Array:
            return heads.swapaxes(1, 2).reshape(batch, length, width)

        def product(left: Array, right: Array) -> Array:
            return self.store(self.product(left, right))

        x, norm = self.norm(f"{block}.norm1", x)
        projections = [self.projection(f"{block}.attention.{part}", x) for part in ("query", "key", "value")]
        q, k, v = (split(y) for y, _ in projections)
        scores = product(q, k.swapaxes(2, 3)) * scale
        p = self.store(_softmax(np.where(np.tri(length, dtype=bool), scores, scores.dtype.type(-np.inf))))
        y, out = self.linear(f"{block}.attention.out", join(product(p, v)))

        def backward(dy: Array) -> Array:
            do = split(out(dy))
            dp = product(do, v.swapaxes(2, 3))
            ds = self.store(p * (dp - (dp * p).sum(-1, keepdims=True))) * scale
            parts = product(ds, k), product(ds.swapaxes(2, 3), q), product(p.swapaxes(2, 3), do)
            dq, dk, dv = (back(join(part)) for (_, back), part in zip(projections, parts, strict=True))
            return norm(self.store(dq + dk + dv))

        return y, backward

    def cross_entropy(self, logits: Array, labels: Array, counted: Array, loss_scale: float) -> tuple[float, Array]:
        """The mean loss over the `counted` positions, and the scaled loss's gradient for the logits."""
        target = np.eye(logits.shape[-1], dtype=logits.dtype)[np.where(counted, labels, 0)]
        probabilities = _softmax(logits)
        loss = -np.log((probabilities * target).sum(-1))[counted].mean()
        gradient = (probabilities - target) * counted[..., None] * (loss_scale / int(counted.sum()))
        return float(loss), self.store(gradient)
