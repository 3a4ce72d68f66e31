"""Did the framework's loader distribute the samples, and gather the results, correctly?"""

from collections import Counter
from collections.abc import Iterable, Sequence

from trainmatrix_kit.adapter import EVALUATION_SAMPLES, Reading
from trainmatrix_kit.job import Job
from trainmatrix_kit.phrases import listed


def against_dataset(job: Job, readings: Sequence[Reading]) -> list[str]:
    shares = [reading.epochs for reading in readings if reading.epochs]
    if not shares or any(len(epochs) != 2 for epochs in shares):
        return ["the adapter did not return two epochs"]
    lines = []
    for epoch in (0, 1):
        seen = [epochs[epoch] for epochs in shares]
        lines += _each_once(f"epoch {epoch + 1}", (sample for share in seen for sample in share), job.samples)
        if len({len(share) for share in seen}) > 1:
            lines.append(
                f"in epoch {epoch + 1} the ranks got {listed(map(len, seen), 8)} samples, and not equally many"
            )
        if all(share == sorted(share) for share in seen):
            lines.append(f"epoch {epoch + 1} was not shuffled")
    if any(first == second for first, second in shares):
        lines.append("the second epoch came in the same order as the first")
    for rank, reading in enumerate(readings):
        if reading.evaluated is not None:
            where = f"the evaluation gathered on rank {rank}"
            # An adapter may evaluate `EVALUATION_SAMPLES` on any number of devices.
            size = EVALUATION_SAMPLES if len(reading.evaluated) == EVALUATION_SAMPLES else job.evaluation_samples
            if wrong := _each_once(where, reading.evaluated, size):
                return [*lines, f"{where} has {len(reading.evaluated)} results for {size} samples", *wrong]
    return lines


def _each_once(where: str, seen: Iterable[int], size: int) -> list[str]:
    counts, expected = Counter(seen), Counter(range(size))
    return [
        f"{where} {verb} {len(samples)} of {size} samples: {listed(sorted(samples))}"
        for verb, samples in (("left out", expected - counts), ("repeated", counts - expected))
        if samples
    ]
