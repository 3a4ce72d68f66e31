"""The traits of `test_loaders`, and what an adapter's `load` returns."""

from dataclasses import dataclass, field

from trainmatrix_kit.job import Job
from trainmatrix_kit.traits import Trait, setting

#: Under `OWN_SAMPLER` and `OWN_BATCH_SAMPLER` the dataset has this many times `Job.samples`.
MOST_EPOCHS = 4


@dataclass(frozen=True)
class LoadedBatch:
    #: Counted from 0, from the start of training.
    epoch: int
    samples: list[int]
    #: Under `WORKERS`, the numbers that each random generator drew for the samples, by the generator's name.
    draws: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Loaded:
    """The batches that one rank got, up to the `Job.steps`th of training. Empty on a rank that reads no data."""

    batches: list[LoadedBatch]


def _ragged(job: Job) -> Job:
    # On eight devices or more, a sampler's padding would fill 59 up to whole batches, and leave none to drop.
    return job.scaled(samples=59 if job.devices < 8 else 53)


SHUFFLING = Trait("shuffling", setting(shuffle=True))
#: In epoch `e`, as `set_epoch` tells it, the sampler gives the `Job.samples` numbers from `e * Job.samples` on.
OWN_SAMPLER = Trait("a sampler of one's own", excludes=[SHUFFLING])
OWN_BATCH_SAMPLER = Trait("a batch sampler of one's own", excludes=[SHUFFLING, OWN_SAMPLER])
ITERABLE = Trait("an iterable dataset", excludes=[SHUFFLING, OWN_SAMPLER, OWN_BATCH_SAMPLER])
#: Two workers for each rank. The dataset draws random numbers in them, as augmentation does.
WORKERS = Trait("loader workers", ration=2)
PERSISTENT_WORKERS = Trait("persistent workers", needs=[WORKERS])
#: The loader's own `state_dict` carries the position across a resume.
STATEFUL = Trait("a stateful loader")
RAGGED = Trait("a length that does not divide", _ragged)
DROP_LAST = Trait("drop_last", needs=[RAGGED])
#: The check asks for further jobs: with another `seed`, and with `save_to` and `resume_from`.
SECOND_SEED = Trait("a second seed")
RESUME = Trait("resuming", saves=True)
RESUME_AT_EPOCH_END = Trait("resuming at an epoch's end", needs=[RESUME])

#: A later release puts new traits elsewhere, so that an offer of these stays true.
COMMON = (
    SHUFFLING,
    OWN_SAMPLER,
    OWN_BATCH_SAMPLER,
    ITERABLE,
    WORKERS,
    PERSISTENT_WORKERS,
    STATEFUL,
    RAGGED,
    DROP_LAST,
    SECOND_SEED,
    RESUME,
    RESUME_AT_EPOCH_END,
)
