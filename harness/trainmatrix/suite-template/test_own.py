"""Tests of your own are plain pytest. Each runs on every rank of the cell, and must pass on all."""

import pytest
import torch
import torch.distributed as dist

from trainmatrix_kit import pytorch


def test_all_reduce_adds_up_every_rank(cell):
    device = pytorch.join_ranks(cell.accelerator)
    total = torch.tensor(cell.rank + 1, dtype=pytorch.DTYPES[cell.precision], device=device)
    dist.all_reduce(total)
    cell.record(total=total.item())  # shown in report.html
    assert total.item() == sum(range(1, cell.devices + 1))


@pytest.mark.cells("*/*/fp32")
def test_learning_rate_follows_the_schedule(trials):
    job = trials.job(steps=3, lr_decay=0.5)
    expected = [job.optimizer.lr * job.lr_factor(step) for step in range(job.steps)]
    for trained in trials.train(job):
        assert trained.learning_rates == pytest.approx(expected)
