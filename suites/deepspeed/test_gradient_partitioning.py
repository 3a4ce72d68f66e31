"""What sets ZeRO-2 apart from ZeRO-1 shows only between micro-batches: by the step, both hold just a shard."""

import pytest
from batches import windows
from engines import engine_for, join_ranks, weighted_loss

from trainmatrix_kit.pytorch import Transformer, holding
from trainmatrix_kit.workload import PARAMETERS


@pytest.mark.cells("*/zero[123]*/*/[248]")
def test_gradients_between_micro_batches(cell, trials):
    """ZeRO-1 accumulates whole gradients on every rank. The higher stages reduce and free them after each backward."""
    join_ranks(cell.accelerator)
    job = trials.job(accumulation=2)
    engine = engine_for(job, Transformer(job))
    tokens, target = next(windows(engine, job))[0]
    engine.backward(weighted_loss(engine(tokens), target))

    kept = (getattr(parameter, name, None) for parameter in engine.parameters() for name in ("grad", "grad_accum"))
    shares = cell.gather(holding(kept).elements / PARAMETERS)
    cell.record(**{"whole gradients by rank": [f"{share:.0%}" for share in shares]})
    expected = 1 if cell.strategy == "zero1" else 0
    assert set(shares) == {expected}, f"the ranks keep {shares} of the gradients whole, and each should keep {expected}"
