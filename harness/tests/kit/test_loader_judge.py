"""`test_loaders`' judge, given a loader that is wrong in one known way."""

import gc
import os
import random
import weakref

import pytest

from trainmatrix_kit import Cell, Job, loaders, traits
from trainmatrix_kit.judges.loaders import against_traits
from trainmatrix_kit.loaders import Loaded, LoadedBatch
from trainmatrix_kit.trials import Trials


class Loader:
    def __init__(self, fault):
        self.fault = fault

    def order(self, job, epoch):
        told = 0 if self.fault == "no set_epoch" else epoch
        order = [told * job.samples * job.has(loaders.OWN_SAMPLER) + number for number in range(job.samples)]
        if job.shuffle:
            random.Random(told + (0 if self.fault == "one order" else job.seed)).shuffle(order)
        if job.has(loaders.DROP_LAST) != (self.fault == "other drop_last"):
            return order[: job.samples // 16 * 16]
        return order + order[: -job.samples % 16]

    def batches(self, job, rank):
        for epoch in range(4):
            stream = {"ranks": (job.seed, epoch), "epochs": (job.seed, rank), "seeds": (epoch, rank)}
            generator = random.Random(repr(stream.get(self.fault, (job.seed, epoch, rank))))
            own = self.order(job, epoch)[0 if self.fault == "one share" else rank :: 2]
            for start in range(0, len(own), 8):
                draws = {"NumPy": [generator.random() for _ in range(8)]} if job.has(loaders.WORKERS) else {}
                yield LoadedBatch(epoch, own[start : start + 8], draws)

    def load(self, job):
        if job.save_to:
            (job.save_to / "step").write_text(str(job.steps + (self.fault == f"a batch ahead at {job.steps}")))
        start = int((job.resume_from / "step").read_text()) if job.resume_from else 0
        return [Loaded(list(self.batches(job, rank))[start : job.steps]) for rank in range(2)]


CASES = [
    ("no set_epoch", [loaders.OWN_SAMPLER], "set_epoch did not reach the sampler"),
    ("no set_epoch", [loaders.SHUFFLING], "the second epoch came in the same order as the first"),
    ("one share", [loaders.RAGGED], "epoch 1 left out 27 of 59 samples"),
    ("other drop_last", [loaders.RAGGED], "epoch 1 left out 11 of 59 samples"),
    ("other drop_last", [loaders.RAGGED, loaders.DROP_LAST], "epoch 1 repeated 5 of 59 samples"),
    ("one order", [loaders.SHUFFLING, loaders.SECOND_SEED], "the seeds 0 and 12345 shuffle the data alike"),
    ("ranks", [loaders.WORKERS], "NumPy drew the same numbers on different ranks"),
    ("epochs", [loaders.WORKERS], "NumPy drew the same numbers in each epoch"),
    ("seeds", [loaders.WORKERS, loaders.SECOND_SEED], "under the seeds 0 and 12345, NumPy drew the same numbers"),
    ("a batch ahead at 6", [loaders.SHUFFLING, loaders.RESUME], "resumed after step 6, step 7 got those of step 8"),
    (
        "a batch ahead at 4",
        [loaders.RESUME, loaders.RESUME_AT_EPOCH_END],
        "resumed after step 4, step 5 got those of step",
    ),
]


@pytest.mark.parametrize(("fault", "chosen", "message"), CASES)
def test_a_healthy_loader_passes_and_the_fault_is_named(tmp_path, fault, chosen, message):
    fields = {"strategy": "ddp", "precision": "fp32", "devices": 2, "accelerator": "cpu", "seed": 0}
    cell = Cell(id="", rank=0, processes=1, scratch=tmp_path, **fields)
    job = traits.with_traits(Job(steps=9, **fields), chosen)
    assert against_traits(Trials(cell, Loader(None), "", {}), job, chosen) == []
    assert against_traits(Trials(cell, Loader(fault), "", {}), job, chosen)[0].startswith(message)


class Leftover:
    def __init__(self):
        self.cycle = self


def test_a_forked_worker_collects_nothing_that_an_earlier_job_left(tmp_path):
    fields = {"strategy": "ddp", "precision": "fp32", "devices": 1, "accelerator": "cpu", "seed": 0}
    Trials(Cell(id="", rank=0, processes=1, scratch=tmp_path, **fields), Loader(None), "", {})
    leftover = Leftover()
    alive = weakref.ref(leftover)
    if not (worker := os.fork()):
        del leftover
        gc.collect()
        os._exit(alive() is None)
    assert os.waitpid(worker, 0)[1] == 0
    del leftover
    gc.collect()
    assert alive() is None
