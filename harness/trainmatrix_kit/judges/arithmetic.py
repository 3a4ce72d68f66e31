"""Did the ranks compute what the reference computes?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainmatrix_kit import comparison
from trainmatrix_kit.adapter import Trained
from trainmatrix_kit.comparison import LOSS_BOUNDS, UPDATE_BOUNDS, Deviation, compare_series, compare_updates
from trainmatrix_kit.job import Job
from trainmatrix_kit.judges import origin
from trainmatrix_kit.phrases import listed, ranks
from trainmatrix_kit.trials import Trials
from trainmatrix_kit.workloads.reference import plain, reference


@dataclass(frozen=True)
class _RankDeviation:
    rank: int
    #: The tensor's name, or else the step, counted from 1.
    subject: str | int
    deviation: Deviation


def against_reference(trials: Trials, job: Job, accounts: Sequence[Trained] | None = None) -> list[str]:
    """Train `job`, or take `accounts` of it, and compare each update, loss and gradient norm on each rank."""
    trained = accounts or trials.train(job)
    if gaps := _gaps(job, trained):
        return gaps
    if changed := _frozen_but_changed(job, trained):
        return changed
    trainable = job.workload.trainable
    deviations = _deviations(job, trained)
    comparison.record_worst(trials.cell, [one.deviation for one in deviations])
    wrong = [one for one in deviations if one.deviation.wrong]
    if wrong or "losses" not in trials.cell.notes:
        seen = next(account.losses for account in trained if account.losses)
        comparison.record_losses(trials.cell, seen, reference(job).losses)
    if not wrong:
        return []

    tensors = [one for one in wrong if isinstance(one.subject, str)]
    series = sorted((one for one in wrong if one not in tensors), key=lambda one: one.subject)
    worst = max(tensors, key=lambda one: one.deviation.share) if tensors else series[0]
    names = list(dict.fromkeys(one.subject for one in tensors))
    first = _first_wrong_step(trials, job, series, bool(tensors)) if accounts is None else None
    facts = [f"first wrong at step {first}"] if first else []
    facts.append(f"{len(names)} of {len(trainable)} tensors" if names else "every update is right")
    if len(trained) > 1:
        affected = {one.rank for one in wrong}
        facts.append("on every rank" if len(affected) == len(trained) else f"on {ranks(affected)}")
    facts.append(worst.deviation.pattern)
    lines = [worst.deviation.describe(job.precision), "; ".join(filter(None, facts))]
    if 1 < len(names) < len(trainable):
        lines.append(f"wrong: {listed(names)}")
    if tensors and series:
        lines.append(f"{series[0].deviation.describe(job.precision)}: {series[0].deviation.pattern}")
    return lines + (wrong_samples(job, trained) or _origin(trials, replace(job, steps=first)) if first else [])


def _origin(trials: Trials, job: Job) -> list[str]:
    trained = trials.train(job)
    wrong = [] if _gaps(job, trained) else [one for one in _deviations(job, trained) if one.deviation.wrong]
    numbers = [one.deviation.what.partition(" of step")[0] for one in wrong if isinstance(one.subject, int)]
    tensors = [one.subject for one in wrong if isinstance(one.subject, str)]
    return [origin.locate(trials, job, tensors, numbers)] if wrong else []


def _gaps(job: Job, trained: Sequence[Trained]) -> list[str]:
    """What is missing or malformed in the accounts. An adapter must not pass by leaving a result out."""
    gaps, shapes = [], job.workload.shapes
    if missing := [name for name in shapes if not any(name in account.weights for account in trained)]:
        gaps.append(f"no rank returned {listed(missing)}")
    series = {"losses": [account.losses for account in trained]}
    if job.clip:
        series["gradient norms"] = [account.gradient_norms for account in trained]
    for what, by_rank in series.items():
        if counts := {len(values) for values in by_rank if values} - {job.steps}:
            gaps.append(f"{listed(sorted(counts))} {what} were returned for {job.steps} steps")
        elif not any(by_rank):
            gaps.append(f"no rank returned any {what}")
    for rank, account in enumerate(trained):
        for name, value in account.weights.items():
            if name not in shapes:
                return [*gaps, f"rank {rank} returned {name}, which is no tensor of the workload"]
            if value.shape != shapes[name]:
                return [*gaps, f"rank {rank} returned {name} with shape {value.shape}, and not {shapes[name]}"]
    return gaps


def _frozen_but_changed(job: Job, trained: Sequence[Trained]) -> list[str]:
    initial, lines = job.initial_weights(), []
    for name in job.workload.frozen:
        copies = {rank: account.weights[name] for rank, account in enumerate(trained) if name in account.weights}
        if changed := [rank for rank, value in copies.items() if (value != initial[name]).any()]:
            lines.append(f"{name} is frozen, and changed on {ranks(changed)}")
    return lines


def _deviations(job: Job, trained: Sequence[Trained]) -> list[_RankDeviation]:
    exact, rounded, initial = reference(job), plain(job), job.initial_weights()
    expected_weights = {name: exact.weights[name] for name in job.workload.trainable}
    deviations = []
    for rank, account in enumerate(trained):
        weights = {name: value for name, value in account.weights.items() if name in expected_weights}
        updates = compare_updates(
            weights, initial=initial, reference=expected_weights, plain=rounded.weights, precision=job.precision
        )
        deviations += [_RankDeviation(rank, name, deviation) for name, deviation in updates.items()]
        norms = account.gradient_norms if job.clip else []
        for what, seen, expected, calibration, bounds in (
            ("loss", account.losses, exact.losses, rounded.losses, LOSS_BOUNDS),
            ("gradient norm", norms, exact.gradient_norms, rounded.gradient_norms, UPDATE_BOUNDS),
        ):
            if seen:
                steps = compare_series(what, seen, reference=expected, plain=calibration, bounds=bounds[job.precision])
                deviations += [_RankDeviation(rank, step, deviation) for step, deviation in enumerate(steps, start=1)]
    return deviations


def _first_wrong_step(trials: Trials, job: Job, series: Sequence[_RankDeviation], updates_wrong: bool) -> int:
    """Find the step by training shorter jobs. Gathering the weights after every step could hide a fault."""
    latest = int(series[0].subject) if series else job.steps
    for steps in range(1, latest if updates_wrong else 1):
        shorter = replace(job, steps=steps)
        trained = trials.train(shorter)
        if _gaps(shorter, trained) or any(one.deviation.wrong for one in _deviations(shorter, trained)):
            return steps
    return latest


def wrong_samples(job: Job, trained: Sequence[Trained]) -> list[str]:
    # Ranks that split the model rather than the data see the same samples, and count once.
    seen = Counter(sample for share in {tuple(account.samples) for account in trained} for sample in share)
    expected = Counter(int(sample) for step in range(job.steps) for sample in job.window(step))
    lines = []
    if seen and (dropped := expected - seen):
        lines.append(f"samples {listed(sorted(dropped))} were never trained on")
    if repeated := seen - expected:
        lines.append(f"samples {listed(sorted(repeated))} were trained on too often")
    return lines


def precision_shows(job: Job, trained: Sequence[Trained]) -> list[str]:
    """A result far more exact than a narrow precision allows was not computed in it, whatever the dtypes say."""
    if job.precision == "fp32" or _gaps(job, trained):
        return []
    updates = [one.deviation for one in _deviations(job, trained) if isinstance(one.subject, str)]
    error, usual = max(update.error for update in updates), min(update.plain for update in updates)
    if error < usual / 10:
        return [
            f"the result is too exact for {job.precision}: no update is off by more than {comparison.number(error)},"
            f" and in a plain {job.precision} run each is off by at least {comparison.number(usual)}"
        ]
    return []
