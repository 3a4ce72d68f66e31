"""Did a job with traits compute what the reference computes, did each trait take effect, and does it resume?"""

from collections.abc import Sequence
from dataclasses import replace

from trainmatrix_kit import traits
from trainmatrix_kit.adapter import Trained
from trainmatrix_kit.comparison import LOSS_BOUNDS, compare_series, record_worst
from trainmatrix_kit.job import Job
from trainmatrix_kit.judges import arithmetic, effect, identity, scaling
from trainmatrix_kit.traits import RESUME_STEP, Trait
from trainmatrix_kit.trials import Trials
from trainmatrix_kit.workloads.reference import plain, reference


def against_traits(trials: Trials, job: Job, chosen: Sequence[Trait]) -> list[str]:
    events = [replace(one, folder=trials.cell.directory("save")) if one.kind == "save" else one for one in job.events]
    job = replace(job, events=tuple(events))
    trained = trials.attempt(job)
    return (
        _computed(trials, job, trained)
        or _took_effect(job, chosen, trained)
        or (_resumes(trials, job, trained) if job.has(traits.RESUME) else [])
        or (_grows(trials, job) if job.has(traits.MORE_DEVICES) else [])
    )


def _computed(trials: Trials, job: Job, trained: Sequence[Trained]) -> list[str]:
    if job.has(traits.UNUSED_IN_STEP):
        # Optimizers leave a tensor without a gradient alone, and flat buffers give it zeros. Either will do.
        distances = {zero: _distance(replace(job, zero_if_unused=zero), trained) for zero in (False, True)}
        job = replace(job, zero_if_unused=distances[True] < distances[False])
    if wrong := arithmetic.against_reference(trials, job, trained):
        return wrong + arithmetic.wrong_samples(job, trained)
    return identity.between_ranks(identity.replicas(trained)) or _evaluated(trials, job, trained)


def _distance(job: Job, trained: Sequence[Trained]) -> float:
    name = "embed.branch.weight"
    expected = reference(job).weights[name]
    seen = [one.weights[name] for one in trained if name in one.weights]
    return sum(float(abs(value - expected).sum()) for value in seen if value.shape == expected.shape)


def _evaluated(trials: Trials, job: Job, trained: Sequence[Trained]) -> list[str]:
    if not (expected := reference(job).evaluations):
        return []
    seen = [account.evaluations for account in trained if account.evaluations] or [[]]
    if counts := {len(own) for own in seen} - {len(expected)}:
        return [f"the adapter returned {min(counts)} evaluations, and the job has {len(expected)}"]
    bounds, rounded = LOSS_BOUNDS[job.precision], plain(job).evaluations
    deviations = [
        replace(deviation, what=f"loss of evaluation {number}")
        for own in seen
        for number, deviation in enumerate(compare_series("", own, reference=expected, plain=rounded, bounds=bounds), 1)
    ]
    worst = record_worst(trials.cell, deviations)
    return [worst.describe(job.precision), worst.pattern] if worst.wrong else []


def _took_effect(job: Job, chosen: Sequence[Trait], trained: Sequence[Trained]) -> list[str]:
    lines = effect.unobserved(chosen, trained)
    for event in job.events:
        if event.folder and not any(path.is_file() for path in event.folder.rglob("*")):
            lines.append(f"the save before step {event.step + 1} wrote no file")
    if job.has(traits.GROWING_SCALE) and any(max(own.loss_scales, default=0) <= job.loss_scale for own in trained):
        lines.append(f"the loss scale never grew in {job.steps} steps, with a growth interval of {job.growth_interval}")
    if job.has(traits.OVERFLOW):
        lines += scaling.around_overflow(job, trained, step=1)
    return lines + effect.wrong_precision(job, trained)


def _remainder(job: Job) -> Job:
    """The job that continues from the checkpoint. Only the arithmetic of its events matters."""
    events = tuple(event for event in job.events if event.step >= RESUME_STEP and event.kind != "save")
    return replace(job, events=events)


def _resumes(trials: Trials, job: Job, unbroken: Sequence[Trained]) -> list[str]:
    folder = next(event.folder for event in job.events if event.folder and event.step == RESUME_STEP)
    resumed = trials.attempt(replace(_remainder(job), resume_from=folder), new_processes=job.has(traits.NEW_PROCESSES))
    lines = _computed(trials, job, [_joined(job, *pair) for pair in zip(unbroken, resumed, strict=True)])
    for what, whole, part in (
        ("learning rates", unbroken[0].learning_rates, resumed[0].learning_rates),
        ("loss scales", unbroken[0].loss_scales, resumed[0].loss_scales),
    ):
        if part != whole[RESUME_STEP:]:
            lines.append(f"the {what} are {part} after resuming, and {whole[RESUME_STEP:]} in an unbroken run")
    return [*lines, f"after resuming from the save after step {RESUME_STEP}"] if lines else []


def _grows(trials: Trials, job: Job) -> list[str]:
    folder, fewer = trials.cell.directory("checkpoint"), job.devices // 2
    # The events that are left are those before the save, and the unfreezing that tells what is frozen until then.
    events = tuple(one for one in job.events if one.tensors or (one.step < RESUME_STEP and one.kind != "save"))
    before = trials.attempt(replace(job, devices=fewer, steps=RESUME_STEP, save_to=folder, events=events))
    earlier = next((account for account in before if account.losses), before[0])
    earlier = replace(earlier, evaluations=max((account.evaluations for account in before), key=len))
    after = trials.attempt(replace(_remainder(job), resume_from=folder))
    lines = _computed(trials, job, [replace(_joined(job, earlier, account), samples=[]) for account in after])
    return [*lines, f"saved on {fewer} of the devices after step {RESUME_STEP}, and continued on all"] if lines else []


def _joined(job: Job, before: Trained, after: Trained) -> Trained:
    """One rank's account of the whole job, from those before and after the checkpoint."""

    def join(earlier: list[float], count: int, later: list[float]) -> list[float]:
        return earlier[:count] + later if after.losses or later else []

    early = [event.step < RESUME_STEP for event in job.events if event.kind == "evaluate"]
    # Of a pipeline's stages, all may know the loss while only the last evaluates.
    evaluates = after.evaluations or all(early)
    share = sum(len(job.window(step)) for step in range(RESUME_STEP))
    total = sum(len(job.window(step)) for step in range(job.steps))
    return replace(
        after,
        losses=join(before.losses, RESUME_STEP, after.losses),
        gradient_norms=join(before.gradient_norms, RESUME_STEP, after.gradient_norms),
        evaluations=join(before.evaluations, sum(early), after.evaluations) if evaluates else [],
        samples=before.samples[: len(before.samples) * share // total] + after.samples,
    )
