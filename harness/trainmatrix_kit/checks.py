"""The checks that every cell gets. A suite takes them with `from trainmatrix_kit.checks import *`."""

from dataclasses import replace
from functools import partial

import pytest

from trainmatrix_kit import traits
from trainmatrix_kit.exploring import explore
from trainmatrix_kit.job import AdamW, Job
from trainmatrix_kit.judges import (
    arithmetic,
    combined,
    effect,
    identity,
    loaders,
    loading,
    placement,
    recomputation,
    scaling,
)
from trainmatrix_kit.trials import Trials
from trainmatrix_kit.workloads.reference import reference

# The checks run in this order.
__all__ = [  # noqa: RUF022
    "test_matches_reference",
    "test_took_effect",
    "test_ranks_agree",
    "test_accumulation",
    "test_clipping",
    "test_resume",
    "test_reshard",
    "test_data",
    "test_overflow",
    "test_combinations",
    "test_recomputation",
    "test_loaders",
    "test_wide",
]


def require(wrong: list[str], *circumstances: str) -> None:
    """If anything is wrong, fail the check with those lines and then the circumstances."""
    if wrong:
        pytest.fail("\n".join([*wrong, *circumstances]), pytrace=False)


def test_matches_reference(trials: Trials) -> None:
    """Every tensor changed, and its update and each step's loss match the float64 reference."""
    trials.cell.require(arithmetic.against_reference(trials, trials.job()))
    trials.cell.require(arithmetic.against_reference(trials, trials.job(optimizer=AdamW(), steps=2)), "with AdamW")


def test_took_effect(trials: Trials) -> None:
    """The precision, world size, devices, nodes, sharding and offload were observed."""
    job = trials.job()
    trained = trials.train(job)
    layout = trials.layout(job)
    trials.cell.record(**effect.summary(job, layout, trained))
    evidence = [account.evidence for account in trained]
    # A pipeline's step has several batches.
    steps = [seen.batch_times[:: max(len(seen.batch_times) // job.steps, 1)] for seen in evidence]
    placement.record_cost(trials.cell, steps, [seen.peak_memory for seen in evidence])
    hosts = trials.cell.hosts() if trials.cell.nodes > 1 else []
    wrong = effect.against_layout(job, layout, trained, hosts) + placement.against_nodes(trials.cell, hosts)
    trials.cell.require(wrong + arithmetic.precision_shows(job, trained))


def test_ranks_agree(trials: Trials) -> None:
    """Replicated tensors are bit-identical on all ranks."""
    if trials.cell.devices == 1:
        pytest.skip("one device has no other to agree with")
    copies = identity.replicas(trials.train(trials.job()))
    if not copies:
        pytest.skip("no tensor is on more than one rank")
    trials.cell.record(**{"tensors compared": len(copies)})
    trials.cell.require(identity.between_ranks(copies))


def test_accumulation(trials: Trials) -> None:
    """Micro-batches give the update of one large batch, also in a last, shorter window."""
    # Eight micro-batches, in windows of three, three and two.
    job = trials.job(batch_size=8, accumulation=3, steps=3)
    trials.cell.require(arithmetic.against_reference(trials, job))
    trials.cell.require(effect.between_micro_batches(job, trials.layout(job), trials.train(job)))


def test_clipping(trials: Trials) -> None:
    """The global gradient norm and the clipped update match the reference, with a limit below and above the norm."""
    # With two micro-batches a step, a framework that clips each one separately fails.
    job = trials.job(batch_size=8, accumulation=2, steps=2)
    norms = reference(job).gradient_norms
    tight, loose = round(min(norms) / 2, 2), round(max(norms) * 2, 2)
    trials.cell.record(limit=tight, **{"reference norms": norms})
    trials.cell.require(arithmetic.against_reference(trials, replace(job, clip=tight)))
    trials.cell.require(
        arithmetic.against_reference(trials, replace(job, clip=loose, steps=1)), "at a limit that does not bind"
    )


def test_resume(trials: Trials) -> None:
    """Saved mid-epoch and loaded into new objects, training ends bit-identical to an unbroken run."""
    # An epoch has three steps. The checkpoint is saved in the second epoch, when the loss scale has grown once and is
    # counting towards its next growth. Training then continues into the third epoch.
    job = trials.job(samples=48, steps=7, shuffle=True, dropout=0.1, optimizer=AdamW(), growth_interval=3)
    checkpoint = trials.cell.directory("checkpoint")
    unbroken = trials.train(job)
    trials.train(replace(job, steps=4, save_to=checkpoint))
    resumed = trials.train(replace(job, resume_from=checkpoint))
    trials.cell.require(identity.after_resuming(job, unbroken, resumed, saved_at=4) or identity.unchanged(job, resumed))
    trials.cell.require(scaling.grew(job, unbroken) + identity.randomness_had_no_effect(trials, job))


def test_reshard(trials: Trials) -> None:
    """A checkpoint from this many devices continues correctly on half as many."""
    if trials.cell.devices == 1:
        pytest.skip("one device cannot be made fewer")
    trials.cell.require_shared_devices()
    job = trials.job(optimizer=AdamW())
    checkpoint, fewer = trials.cell.directory("checkpoint"), job.devices // 2
    before = trials.train(replace(job, steps=2, save_to=checkpoint))
    after = trials.train(replace(job, devices=fewer, resume_from=checkpoint))
    earlier = next((account.losses for account in before if account.losses), [])
    whole = [replace(account, losses=earlier + account.losses if account.losses else []) for account in after]
    circumstances = f"saved on {job.devices} devices after step 2, and continued on {fewer}"
    trials.cell.require(arithmetic.against_reference(trials, job, whole), circumstances)


def test_data(trials: Trials) -> None:
    """The loader shows each sample once an epoch, reshuffles, and gathers evaluation results without padding."""
    job = trials.job(shuffle=True)
    if (readings := trials.read(job)) is None:
        pytest.skip("the adapter has no `read`")
    trials.cell.record(**{"evaluation gathered": any(reading.evaluated is not None for reading in readings)})
    trials.cell.require(loading.against_dataset(job, readings))


def test_overflow(trials: Trials) -> None:
    """In fp16, an overflow on one rank makes every rank skip that step and lower the scale."""
    if trials.cell.precision != "fp16":
        pytest.skip("only fp16 scales its loss")
    # The rate is constant, as frameworks differ on whether a skipped step counts for the schedule.
    job = trials.job(lr_decay=0.0, batch_size=8, accumulation=2, steps=3)
    # The overflow is in the first of the step's two micro-batches, so the framework must remember it until the step.
    job = replace(job, overflowing_sample=int(job.window(1)[job.batch_size - 1]))
    trained = trials.train(job)
    trials.cell.record(**{"loss scales": trained[0].loss_scales})
    trials.cell.require(scaling.around_overflow(job, trained, step=1) + arithmetic.against_reference(trials, job))


def test_combinations(trials: Trials) -> None:
    """Models, options and mid-run events as people combine them match the reference, also after resuming."""
    # An epoch has three steps, so the last step begins another.
    job = trials.job(samples=48)
    offer = _offer(trials, job).without(traits.WIDE)
    explore(trials.cell, job, offer, partial(combined.against_traits, trials), jobs=3)


def test_recomputation(trials: Trials) -> None:
    """With dropout, each way to checkpoint activations gives the updates of a job that keeps them."""
    job = trials.job(steps=1, dropout=0.1)
    offer = _offer(trials, job)
    if trials.cell.precision != "fp32" and not trials.cell.thorough:
        pytest.skip("recomputation is checked in fp32; --thorough checks it in every precision")
    ways = [trait for trait in offer.traits if trait.recomputes]
    # Each is tried alone, since one would take the place of another.
    alone = replace(offer.around(*ways), suspects=list(zip(ways)))
    explore(trials.cell, job, alone, partial(recomputation.against_kept, trials, job))


def test_loaders(trials: Trials) -> None:
    """Loaders as people build them give each rank its samples and random numbers, also after resuming."""
    if not hasattr(trials.adapter, "loader_offer"):
        pytest.skip("the adapter has no `loader_offer(job)`, which names the traits that its `load(job)` honours")
    if trials.cell.precision != "fp32" and not trials.cell.thorough:
        pytest.skip("loaders are checked in fp32; --thorough checks them in every precision")
    # An epoch has four batches, or three without the last. Training goes on into a third.
    job = trials.job(steps=9)
    explore(trials.cell, job, trials.adapter.loader_offer(job), partial(loaders.against_traits, trials), jobs=8)


def test_wide(trials: Trials) -> None:
    """A workload that is large enough for tensor cores, flash attention and several buckets matches the reference."""
    job = trials.job(steps=2, batch_size=8)
    offer = _offer(trials, job)
    if reason := offer.why_not(traits.WIDE):
        pytest.skip(f"the wide workload is not trained: {reason}")
    if not trials.cell.thorough:
        pytest.skip("the wide workload is slow on CPU ranks; --thorough trains it")
    kernels = offer.around(traits.ADAMW, *traits.KERNELS)
    explore(trials.cell, traits.WIDE.change(job), kernels, partial(combined.against_traits, trials))


def _offer(trials: Trials, job: Job) -> traits.Offer:
    if not hasattr(trials.adapter, "offer"):
        pytest.skip("the adapter has no `offer(job)`, which returns an `Offer` of the traits that its `train` honours")
    return trials.adapter.offer(job)
