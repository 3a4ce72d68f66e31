"""Does a recomputed forward pass draw the random numbers of the first?"""

from collections.abc import Sequence
from dataclasses import replace

from trainmatrix_kit.adapter import Trained
from trainmatrix_kit.comparison import compare_updates, number, record_worst
from trainmatrix_kit.job import Job
from trainmatrix_kit.judges import effect
from trainmatrix_kit.traits import Trait, with_traits
from trainmatrix_kit.trials import Trials
from trainmatrix_kit.workloads.reference import plain, reference


def against_kept(trials: Trials, standard: Job, job: Job, chosen: Sequence[Trait]) -> list[str]:
    """The reference cannot draw a framework's masks, so the same job without recomputation takes its place."""
    keeping = with_traits(standard, [trait for trait in chosen if not trait.recomputes])
    kept, recomputed = trials.train(keeping), trials.attempt(job)
    deviations = [
        deviation
        for seen, expected in zip(recomputed, kept, strict=True)
        if expected.weights
        for deviation in compare_updates(
            {name: seen.weights[name] for name in expected.weights},
            initial=job.initial_weights(),
            reference=expected.weights,
            plain=expected.weights,
            precision=job.precision,
        ).values()
    ]
    if not deviations:
        return ["no rank returned a tensor"]
    if not (worst := record_worst(trials.cell, deviations)).wrong:
        return effect.unobserved(chosen, recomputed) or _dropped_nothing(keeping, kept)
    return [
        f"with dropout, the {worst.what} is {number(worst.error)} off that of a job which keeps its activations"
        f" (limit {number(worst.limit)})",
        "suspect the random state of the second forward pass",
    ]


def _dropped_nothing(job: Job, trained: Sequence[Trained]) -> list[str]:
    undropped = replace(job, dropout=0.0)
    deviations = compare_updates(
        {name: value for account in trained for name, value in account.weights.items()},
        initial=job.initial_weights(),
        reference=reference(undropped).weights,
        plain=plain(undropped).weights,
        precision=job.precision,
    )
    if any(deviation.wrong for deviation in deviations.values()):
        return []
    return ["training is the same without dropout, so recomputing proves nothing of its random state"]
