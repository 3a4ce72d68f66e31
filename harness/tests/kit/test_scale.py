"""The jobs of cells with more than eight devices divide among them, and mean what they mean on eight."""

from dataclasses import replace

import numpy as np
import pytest

from trainmatrix_kit import Cell, Job, Reading, checks, loaders, traits
from trainmatrix_kit.adapter import EVALUATION_SAMPLES
from trainmatrix_kit.judges.loading import against_dataset
from trainmatrix_kit.trials import Trials
from trainmatrix_kit.workloads.reference import reference

many = pytest.mark.parametrize("devices", [12, 16, 32, 64])
few = pytest.mark.parametrize("devices", range(1, 9))


def trials_on(devices):
    point = {"strategy": "ddp", "precision": "fp16", "devices": devices, "accelerator": "cpu", "seed": 0}
    return Trials(Cell(id="", rank=0, processes=1, scratch=None, **point), None, "", {})


def job_on(devices, *chosen, **changes):
    needed = set().union(*(trait.with_needs() for trait in chosen))
    listed = dict.fromkeys(trait for trait in (*traits.COMMON, *loaders.COMMON) if trait in needed)
    return traits.with_traits(trials_on(devices).job(**changes), listed)


def shares(job):
    """The size of each rank's share of each micro-batch of each step."""
    return {
        tuple(tuple(len(batch.tokens) for batch in step.batches) for step in job.schedule(rank, job.devices))
        for rank in range(job.devices)
    }


def places(job, samples):
    """The step, the micro-batch and the rank of each time that one of the samples is trained on."""
    return [
        (step, position // job.batch_size, position % job.devices)
        for step in range(job.steps)
        for position in np.flatnonzero(np.isin(job.window(step), samples))
    ]


@few
def test_up_to_eight_devices_nothing_is_scaled(devices):
    job = job_on(devices)
    assert job == Job(strategy="ddp", precision="fp16", devices=devices, accelerator="cpu")
    assert (job.samples, job.batch_size, len(job.evaluation_batch().tokens), job.evaluation_samples) == (64, 16, 16, 37)
    short = job_on(devices, traits.SHORT_WINDOW)
    assert (short.samples, short.batch_size) == (40, 8)
    assert job_on(devices, traits.CLIPPING).clip == 0.2
    assert job_on(devices, traits.OVERFLOW).overflowing_sample == 23
    assert job_on(devices, traits.UNUSED_ON_RANKS).workload.branch_samples == (0, 31, 33)
    assert job_on(devices, traits.UNUSED_IN_STEP).workload.branch_samples == (0, 33)
    assert job_on(devices, traits.WIDE).loss_scale == 1024
    assert job_on(devices, loaders.RAGGED).samples == (59 if devices < 8 else 53)


@pytest.mark.parametrize("devices", [16, 32, 64])
@pytest.mark.parametrize("trait", traits.COMMON, ids=lambda trait: trait.name)
def test_each_rank_has_the_share_that_it_has_on_eight_devices(devices, trait):
    job, usual = (job_on(count, trait, samples=48) for count in (devices, 8))
    assert shares(job) == shares(usual)
    assert job.steps_per_epoch == usual.steps_per_epoch
    assert len(job.evaluation_batch().tokens) == 2 * devices


@many
@pytest.mark.parametrize("check", ["test_accumulation", "test_overflow", "test_reshard", "test_resume"])
def test_a_checks_job_divides_among_all_devices_and_half(devices, check, monkeypatch):
    def stop(_, job):
        raise LookupError(job)

    monkeypatch.setattr(Trials, "train", stop)
    monkeypatch.setattr(Cell, "directory", lambda *_: None)
    jobs = []
    for count in (devices, 8):
        with pytest.raises(LookupError) as stopped:
            getattr(checks, check)(trials_on(count))
        jobs += stopped.value.args
    job, usual = jobs
    for count in (devices, devices // 2):
        (share,), (expected,) = shares(replace(job, devices=count)), shares(usual)
        assert list(map(len, share)) == list(map(len, expected))


@many
@pytest.mark.parametrize("trait", loaders.COMMON, ids=lambda trait: trait.name)
def test_a_loader_has_four_batches_an_epoch_and_every_sample_is_known(devices, trait):
    job = job_on(devices, trait)
    assert (job.batch_size % devices, job.steps_per_epoch) == (0, 4)
    assert bool(job.samples % devices) == job.has(loaders.RAGGED)
    size = job.samples * loaders.MOST_EPOCHS
    assert job.workload.identify(job.dataset(size).tokens) == list(range(size))


@many
def test_padding_among_the_ranks_leaves_a_last_batch_to_drop(devices):
    job = job_on(devices, loaders.DROP_LAST)
    assert (job.samples + -job.samples % devices) % job.batch_size


@many
def test_particular_samples_keep_their_places(devices):
    job = job_on(devices, traits.ACCUMULATION, traits.OVERFLOW, traits.UNUSED_ON_RANKS, samples=48, steps=3)
    assert places(job, [job.overflowing_sample]) == [(1, 0, devices - 1)]
    assert places(job, job.workload.branch_samples) == [(0, 0, 0), (1, 1, devices - 1), (2, 0, 1)]
    job = job_on(devices, traits.ACCUMULATION, traits.UNUSED_IN_STEP, samples=48, steps=3)
    assert places(job, job.workload.branch_samples) == [(0, 0, 0), (2, 0, 1)]


@pytest.mark.parametrize("devices", [16, 32, 64])
@pytest.mark.parametrize("model", [traits.ADAMW, traits.TIED, traits.FROZEN, traits.LORA], ids=lambda one: one.name)
def test_clipping_binds(devices, model):
    job = job_on(devices, traits.CLIPPING, model, samples=48)
    assert min(reference(job).gradient_norms) > job.clip


@many
@pytest.mark.parametrize("model", [traits.ADAMW, traits.WIDE], ids=lambda one: one.name)
def test_the_loss_scale_exceeds_a_steps_labels(devices, model):
    job = job_on(devices, model, batch_size=8 if model == traits.WIDE else 16)
    assert max(step.labels for step in job.schedule()) < job.loss_scale


@many
def test_an_evaluation_is_uneven_and_padding_is_found(devices):
    job = job_on(devices)
    size, order = job.evaluation_samples, list(range(job.samples))
    assert size > devices
    assert size % devices

    def wrong(evaluated):
        return against_dataset(job, [Reading(epochs=[order[::-1], order[1:] + order[:1]], evaluated=evaluated)])

    assert wrong(list(range(size))) == wrong(list(range(EVALUATION_SAMPLES))) == []
    assert f"has {size + 1} results for {size} samples" in wrong([*range(size), 0])[0]


def test_sizes_can_be_given_as_they_are():
    job = trials_on(16).job(scale=1, batch_size=48, samples=96)
    assert (job.batch_size, job.samples) == (48, 96)
