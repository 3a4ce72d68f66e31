"""Follows the samples that two runs share through the modules, to the first whose input agrees and output does not."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from trainmatrix_kit.comparison import HEADROOM, number
from trainmatrix_kit.judges.probed import samples
from trainmatrix_kit.judges.probed.gradients import TENSOR_BOUNDS, Comparison
from trainmatrix_kit.judges.probed.samples import Place
from trainmatrix_kit.judges.probed.training import length, projection, times
from trainmatrix_kit.probe.account import Batch, Call
from trainmatrix_kit.workloads import Array

#: A module, and which of its calls for one batch.
_Key = tuple[str, int]
#: The least distance between the first inputs of two different samples.
SAMPLE_TOLERANCE = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 5e-3, "bf16": 3e-2}
_LEAST_SAMPLES = 4


@dataclass
class _Rows:
    """One tensor of one call, for the samples that all three runs have."""

    places: list[Place] = field(default_factory=list)
    own: list[Sequence[float]] = field(default_factory=list)
    reference: list[Sequence[float]] = field(default_factory=list)
    plain: list[Sequence[float]] = field(default_factory=list)


class Trace:
    def __init__(self, compared: Comparison, step: int) -> None:
        self._floor = TENSOR_BOUNDS[compared.precision][0]
        self._loss_scale = compared.own.by_rank[step][0].loss_scale
        own, reference, plain = (
            samples.batches(run, step) for run in (compared.own, compared.reference, compared.plain)
        )
        calls = [[dict(_keyed(batch)) for batch in run] for run in (own, reference, plain)]
        self._rows: dict[tuple[_Key, str], _Rows] = {}
        paired = (
            samples.pairs(own, reference, SAMPLE_TOLERANCE[compared.precision]) if len(plain) == len(reference) else {}
        )
        for here, there in paired.items():
            for key, expected in calls[1][there.batch].items():
                three = (calls[0][here.batch].get(key), expected, calls[2][there.batch].get(key))
                for role in ("input", "output", "output_gradient", "input_gradient"):
                    a, b, c = (getattr(call, role, None) for call in three)
                    if (
                        a
                        and b
                        and c
                        and a.shape == b.shape
                        and here.row < len(a.sketches)
                        and there.row < len(b.sketches)
                    ):
                        rows = self._rows.setdefault((key, role), _Rows())
                        rows.places.append(here)
                        rows.own.append(a.sketches[here.row])
                        rows.reference.append(b.sketches[there.row])
                        rows.plain.append(c.sketches[there.row])
        #: In the order in which the calls ended.
        self._calls = list(dict.fromkeys(key for batch in calls[1] for key in batch if (key, "output") in self._rows))
        self._last = next((key for key in reversed(self._calls) if (key, "output_gradient") in self._rows), None)
        #: For each of this run's batches: the gradient that enters the model, as a multiple of the reference's.
        self.weights = self._weights()

    @property
    def is_empty(self) -> bool:
        return not self._calls

    def _weights(self) -> dict[int, float]:
        if not self._last:
            return {}
        rows = self._rows[self._last, "output_gradient"]
        own, reference, batches = np.array(rows.own), np.array(rows.reference), np.array(rows.places)[:, 0]
        found = {int(one): projection(own[batches == one], reference[batches == one]) for one in set(batches)}
        return {batch: weight / self._loss_scale for batch, weight in found.items() if np.isfinite(weight) and weight}

    def _arrays(self, key: _Key, role: str) -> tuple[Array, Array, Array] | None:
        if not (rows := self._rows.get((key, role))):
            return None
        own = np.array(rows.own)
        if role.endswith("gradient"):
            own /= np.array([[self.weights.get(place.batch, 1.0) * self._loss_scale] for place in rows.places])
        return own, np.array(rows.reference), np.array(rows.plain)

    def _differs(self, key: _Key, role: str) -> str | None:
        """How a tensor differs; the empty text if it agrees, and None if it was not seen."""
        if not (arrays := self._arrays(key, role)) or not (size := length(arrays[1])):
            return None
        own, reference, plain = arrays
        error, limit = length(own - reference) / size, max(2 * HEADROOM * length(plain - reference) / size, self._floor)
        if error <= limit:
            return ""
        ratio = projection(own, reference)
        if ratio and length(own / ratio - reference) / size <= limit:
            return f"is {times(ratio)} times that of one device"
        return f"is off by {number(error)}" if np.isfinite(error) else "is not finite"

    def has_kink(self) -> bool:
        """Whether the forward pass agrees, and somewhere nearly all of a gradient's error is in very few samples.

        That is what a ReLU does whose input is so near zero that rounding decides its slope.
        """
        for key in self._calls:
            if (arrays := self._arrays(key, "output_gradient")) and len(arrays[0]) >= _LEAST_SAMPLES:
                own, reference, plain = arrays
                squares = np.sort(np.square(own - reference).sum(axis=1))
                is_large = length(own - reference) > max(2 * length(plain - reference), self._floor * length(reference))
                if is_large and squares[-(len(squares) // 8 or 1) :].sum() > 0.9 * squares.sum():
                    return self.forward() is None
        return False

    def forward(self) -> str | None:
        agreed = None
        for key in self._calls:
            if self._differs(key, "input"):
                after = f"the output of {_name(agreed)} agrees, and " if agreed else ""
                return f"it begins in the forward pass: {after}the input of {_name(key)} does not"
            if how := self._differs(key, "output"):
                return f"it begins in {_name(key)}: its input agrees, and its output {how}"
            agreed = key
        return None

    def backward(self) -> str | None:
        agreed = None
        for key in reversed(self._calls):
            how = self._differs(key, "output_gradient")
            if how and agreed is None:
                return f"it begins in the loss: the output of {_name(key)} agrees, and the gradient there {how}"
            if how and agreed and (inner := self._differs(agreed, "input_gradient")):
                return f"it begins in {_name(agreed)}: its output's gradient agrees, and its input's {inner}"
            if how and agreed:
                return (
                    f"it begins in the backward pass: the gradient at the output of {_name(agreed)} agrees, "
                    f"and that at {_name(key)} {how}"
                )
            agreed = agreed if how is None else key
        return None


def _keyed(batch: Batch) -> Iterator[tuple[_Key, Call]]:
    uses: Counter[str] = Counter()
    for call in batch.calls:
        yield (call.module, uses[call.module]), call
        uses[call.module] += 1


def _name(key: _Key) -> str:
    return key[0] or "the model"
