"""Does a recomputed forward pass draw the random numbers of the first?"""

from collections.abc import Sequence

from trainmatrix_kit.comparison import compare_updates, number, record_worst
from trainmatrix_kit.job import Job
from trainmatrix_kit.traits import Trait, with_traits
from trainmatrix_kit.trials import Trials


def against_kept(trials: Trials, standard: Job, job: Job, chosen: Sequence[Trait]) -> list[str]:
    """The reference cannot draw a framework's masks, so the same job without recomputation takes its place."""
    kept = trials.train(with_traits(standard, [trait for trait in chosen if not trait.recomputes]))
    deviations = [
        deviation
        for seen, expected in zip(trials.attempt(job), kept, strict=True)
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
        return []
    return [
        f"with dropout, the {worst.what} is {number(worst.error)} off that of a job which keeps its activations"
        f" (limit {number(worst.limit)})",
        "suspect the random state of the second forward pass",
    ]
