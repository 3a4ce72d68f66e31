"""Reduces a script's run to a fingerprint, whose size is bounded whatever the model's."""

import math
import random
from typing import Any

import numpy as np

from trainmatrix_kit.comparison import HEADROOM
from trainmatrix_kit.judges.probed import samples
from trainmatrix_kit.judges.probed.gradients import Comparison, neighbours, span
from trainmatrix_kit.judges.probed.training import ZERO
from trainmatrix_kit.probe.account import ROW_WIDTH, WIDTH
from trainmatrix_kit.wire.fingerprints import MOST_ENTRIES, SKETCH, Entry, pack
from trainmatrix_kit.workloads import Array

# Both runs have noise, and a short sketch measures a distance less exactly.
_MARGIN = 1.5
_LARGEST = 1e37


def _noise(seed: int, count: int) -> Array:
    """Stored runs depend on these numbers. Python promises that `random()` keeps its sequence, and NumPy does not."""
    source = random.Random(seed)
    return np.array([1.0 if source.random() < 0.5 else -1.0 for _ in range(count)])


def fingerprint(compared: Comparison) -> dict[str, Any]:
    own, names = compared.own, compared.names
    shorten = _noise(0, WIDTH * SKETCH).reshape(WIDTH, SKETCH) / math.sqrt(SKETCH)
    groups = neighbours(names, MOST_ENTRIES)

    def entry(step: int, group: list[str]) -> Entry:
        allowances = [compared.allowances[step][name] for name in group]
        sketch = sum((own.unclipped[step].get(name, ZERO).sketch for name in group), ZERO.sketch) @ shorten
        size = math.hypot(*(one.size for one in allowances))
        spread = [(one.limit or HEADROOM * one.noise) * one.size for one in allowances]
        tolerance = _MARGIN * math.hypot(*spread) if any(one.limit for one in allowances) else math.inf
        return Entry(min(size, _LARGEST), tolerance, np.clip(sketch, -_LARGEST, _LARGEST).tolist())

    def seen(step: int) -> list[float]:
        batches = samples.batches(own, step)
        rows = [_noise(keys[1], ROW_WIDTH) + keys[1] / 2**32 for batch in batches for keys in batch.tokens]
        rows += [np.array(values) for batch in batches for values in batch.values]
        return np.nan_to_num(sum(rows, np.zeros(ROW_WIDTH))).tolist()

    start = sum((whole.sketch for whole in own.weights[0].values()), ZERO.sketch) @ shorten
    return {
        "tensors": [span(group) for group in groups],
        "gradients": [pack(entry(step, group) for group in groups) for step in range(compared.judged)],
        "samples": [seen(step) for step in range(compared.judged)],
        "start": np.nan_to_num(start).tolist(),
    }
