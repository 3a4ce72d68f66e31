"""Did the ranks compute what the reference computes?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainmatrix_kit import comparison
from trainmatrix_kit.adapter import Trained
from trainmatrix_kit.comparison import LOSS_BOUNDS, UPDATE_BOUNDS, Deviation, compare_series, compare_updates
from trainmatrix_kit.job import Job
from trainmatrix_kit.phrases import listed, ranks
from trainmatrix_kit.reference import plain, reference
from trainmatrix_kit.trials import Trials
from trainmatrix_kit.workload import SHAPES


@dataclass(frozen=True)
class _Finding:
    rank: int
    #: The tensor's name, or else the step, counted from 1.
    subject: str | int
    deviation: Deviation


def against_reference(trials: Trials, job: Job, accounts: Sequence[Trained] | None = None) -> list[str]:
    """Train `job`, or take `accounts` of it, and compare each update, loss and gradient norm on each rank."""
    trained = accounts or trials.train(job)
    if gaps := _gaps(job, trained):
        return gaps
    findings = _findings(job, trained)
    comparison.record_worst(trials.cell, [finding.deviation for finding in findings])
    wrong = [finding for finding in findings if finding.deviation.wrong]
    if wrong or "losses" not in trials.cell.notes:
        seen = next(account.losses for account in trained if account.losses)
        comparison.record_losses(trials.cell, seen, reference(job).losses)
    if not wrong:
        return []

    tensors = [finding for finding in wrong if isinstance(finding.subject, str)]
    series = sorted((finding for finding in wrong if finding not in tensors), key=lambda finding: finding.subject)
    worst = max(tensors, key=lambda finding: finding.deviation.share) if tensors else series[0]
    names = list(dict.fromkeys(finding.subject for finding in tensors))
    facts = []
    if accounts is None:
        facts.append(f"first wrong at step {_first_wrong_step(trials, job, series, bool(tensors))}")
    facts.append(f"{len(names)} of {len(SHAPES)} tensors" if names else "every update is right")
    if len(trained) > 1:
        affected = {finding.rank for finding in wrong}
        facts.append("on every rank" if len(affected) == len(trained) else f"on {ranks(affected)}")
    facts.append(worst.deviation.pattern)
    lines = [worst.deviation.describe(job.precision), "; ".join(filter(None, facts))]
    if 1 < len(names) < len(SHAPES):
        lines.append(f"wrong: {listed(names)}")
    if tensors and series:
        lines.append(f"{series[0].deviation.describe(job.precision)}: {series[0].deviation.pattern}")
    return lines + (_wrong_samples(job, trained) if accounts is None else [])


def _gaps(job: Job, trained: Sequence[Trained]) -> list[str]:
    """What keeps the accounts from being compared at all. Nothing passes by being left out."""
    gaps = []
    if missing := [name for name in SHAPES if not any(name in account.weights for account in trained)]:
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
            if name not in SHAPES:
                return [*gaps, f"rank {rank} returned {name}, which is no tensor of the workload"]
            if value.shape != SHAPES[name]:
                return [*gaps, f"rank {rank} returned {name} with shape {value.shape}, and not {SHAPES[name]}"]
    return gaps


def _findings(job: Job, trained: Sequence[Trained]) -> list[_Finding]:
    exact, rounded, initial = reference(job), plain(job), job.initial_weights()
    findings = []
    for rank, account in enumerate(trained):
        updates = compare_updates(
            account.weights, initial=initial, reference=exact.weights, plain=rounded.weights, precision=job.precision
        )
        findings += [_Finding(rank, name, deviation) for name, deviation in updates.items()]
        norms = account.gradient_norms if job.clip else []
        for what, seen, expected, calibration, bounds in (
            ("loss", account.losses, exact.losses, rounded.losses, LOSS_BOUNDS),
            ("gradient norm", norms, exact.gradient_norms, rounded.gradient_norms, UPDATE_BOUNDS),
        ):
            if seen:
                steps = compare_series(what, seen, reference=expected, plain=calibration, bounds=bounds[job.precision])
                findings += [_Finding(rank, step, deviation) for step, deviation in enumerate(steps, start=1)]
    return findings


def _first_wrong_step(trials: Trials, job: Job, series: Sequence[_Finding], updates_wrong: bool) -> int:
    """Weights are gathered only at the end, lest gathering hide a fault, so shorter jobs find the step."""
    latest = int(series[0].subject) if series else job.steps
    for steps in range(1, latest if updates_wrong else 1):
        shorter = replace(job, steps=steps)
        trained = trials.train(shorter)
        if _gaps(shorter, trained) or any(finding.deviation.wrong for finding in _findings(shorter, trained)):
            return steps
    return latest


def _wrong_samples(job: Job, trained: Sequence[Trained]) -> list[str]:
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
    updates = [finding.deviation for finding in _findings(job, trained) if isinstance(finding.subject, str)]
    error, usual = max(update.error for update in updates), min(update.plain for update in updates)
    if error < usual / 10:
        return [
            f"the result is too exact for {job.precision}: no update is off by more than {comparison.number(error)},"
            f" and in a plain {job.precision} run each is off by at least {comparison.number(usual)}"
        ]
    return []
