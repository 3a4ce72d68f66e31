"""Loaders as `Accelerator.prepare` makes them, for `test_loaders`."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import installed
import torch
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

from trainmatrix_kit import Job, Offer, Trait, loaders, pytorch
from trainmatrix_kit.frameworks.accelerate_loop import DataParallel, new_accelerator
from trainmatrix_kit.loaders import (
    ITERABLE,
    OWN_BATCH_SAMPLER,
    RAGGED,
    RESUME,
    SHUFFLING,
    STATEFUL,
    Loaded,
    LoadedBatch,
)

DEVICE_SPECIFIC = Trait("set_seed(device_specific=True)")
#: Workers take their seeds from the rank's, so ranks that are seeded alike augment alike.
WORKERS = replace(loaders.WORKERS, needs=[DEVICE_SPECIFIC])
SPLIT = Trait("split_batches", options={"loader": {"split_batches": True}})
DISPATCH = Trait("dispatch_batches", options={"loader": {"dispatch_batches": True}}, excludes=[ITERABLE])
#: An iterable dataset is dispatched by default.
NO_DISPATCH = Trait("dispatch_batches=False", options={"loader": {"dispatch_batches": False}}, needs=[ITERABLE])
UNEVEN = Trait("even_batches=False", options={"loader": {"even_batches": False}})
SEEDABLE = Trait("use_seedable_sampler", options={"loader": {"use_seedable_sampler": True}}, needs=[SHUFFLING])
DATA_SEED = Trait("data_seed", needs=[SEEDABLE])
#: Otherwise a job that shuffles and resumes has the seedable sampler, since no other repeats an epoch's order.
UNSEEDED = Trait("use_seedable_sampler=False", needs=[SHUFFLING, STATEFUL, RESUME], excludes=[SEEDABLE])
OWN_COUNT = Trait("epochs that the loader counts")
#: All ranks write that state into one file, so where their states differ, it is chance whose is loaded.
IN_SAVE_STATE = Trait(
    "the loader's state in save_state", needs=[STATEFUL, RESUME], excludes=[DISPATCH, ITERABLE, DEVICE_SPECIFIC]
)
OPTIONS = (
    DEVICE_SPECIFIC,
    SPLIT,
    DISPATCH,
    NO_DISPATCH,
    UNEVEN,
    SEEDABLE,
    DATA_SEED,
    UNSEEDED,
    OWN_COUNT,
    IN_SAVE_STATE,
)


def offer(job: Job) -> Offer:
    if job.strategy not in ("single", "ddp"):
        # A plugin changes only how the ranks agree on a seed, and how batches are sent.
        # Dispatched batches need no agreement, so they would hide its lack.
        few = [SHUFFLING, RAGGED, loaders.SECOND_SEED, DEVICE_SPECIFIC, DISPATCH]
        return Offer(traits=few, conflicts=[[DEVICE_SPECIFIC, DISPATCH]])
    own = {loaders.WORKERS: WORKERS, loaders.PERSISTENT_WORKERS: replace(loaders.PERSISTENT_WORKERS, needs=[WORKERS])}
    declined = installed.without_package("torchdata.stateful_dataloader", STATEFUL)
    for trait, argument in ((STATEFUL, "use_stateful_dataloader"), (DATA_SEED, "data_seed")):
        if installed.lacks("loader", argument):
            declined[trait] = f"this release has no {argument}"
    # Each worker of an iterable dataset ends with a short batch of its own, as torch documents.
    conflicts: list[Collection[Trait]] = [[ITERABLE, WORKERS, RAGGED]]
    if job.devices > 1:
        # The last batch is filled up from the first that was read, which after resuming is another.
        conflicts += [[RAGGED, RESUME, DISPATCH], [RAGGED, RESUME, ITERABLE, STATEFUL]]
    if job.devices > 2:
        # Some ranks then get fewer batches, as documented.
        conflicts.append([UNEVEN, RAGGED])
    return Offer(
        traits=[*(own.get(trait, trait) for trait in loaders.COMMON), *OPTIONS],
        declined=declined,
        conflicts=conflicts,
        suspects=_suspects(job),
    )


def _suspects(job: Job) -> list[Collection[Trait]]:
    """The known issues of suite.toml."""
    if job.devices == 1:
        return [[UNSEEDED], [OWN_BATCH_SAMPLER, DISPATCH], [SHUFFLING, WORKERS, STATEFUL, loaders.RESUME_AT_EPOCH_END]]
    return [
        [UNSEEDED],
        [OWN_BATCH_SAMPLER],
        [DISPATCH, RESUME],
        [SEEDABLE, DEVICE_SPECIFIC],
        # In older releases this raises, and with dispatched batches on one rank alone, which would end the search.
        [STATEFUL, WORKERS],
        [SHUFFLING, STATEFUL, WORKERS],
    ]


@dataclass
class Position:
    """Accelerate does not save the position in the data, so this is registered for checkpointing."""

    step: int = 0
    epoch: int = 0
    batches: int = 0

    def state_dict(self) -> dict[str, int]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, int]) -> None:
        vars(self).update(state)


def load(job: Job, kind: type[DataParallel]) -> Loaded:
    accelerator = new_accelerator(job, kind(job), **_configuration(job))
    # With a `data_seed`, the order must not depend on any other seed.
    seed = job.random_seed(0) if job.has(DATA_SEED) else job.seed
    set_seed(seed, device_specific=job.has(DEVICE_SPECIFIC))
    size = job.batch_size // (1 if job.has(SPLIT) else accelerator.num_processes)
    loader = accelerator.prepare_data_loader(DataLoader(**pytorch.loader_arguments(job, size)))
    position = Position()
    accelerator.register_for_checkpointing(position)
    own_state = job.has(STATEFUL) and not job.has(IN_SAVE_STATE)
    if job.resume_from:
        accelerator.load_state(str(job.resume_from))
        if own_state:
            loader.load_state_dict(torch.load(_own_file(accelerator, job.resume_from), weights_only=False))
    remaining = _batches(job, accelerator, loader, position)
    batches = list(islice(remaining, job.steps - position.step))
    if job.save_to:
        accelerator.save_state(str(job.save_to))
        if own_state:
            torch.save(loader.state_dict(), _own_file(accelerator, job.save_to))
    # Accelerate's global state keeps a loader that stopped mid-epoch, and with it its workers.
    accelerator.gradient_state._reset_state()
    return Loaded(batches)


def _configuration(job: Job) -> dict[str, Any]:
    settings: dict[str, Any] = {"use_stateful_dataloader": True} if job.has(STATEFUL) else {}
    repeatable = job.shuffle and job.has(RESUME) and not job.has(UNSEEDED)
    if repeatable:
        settings["use_seedable_sampler"] = True
    if (job.has(DATA_SEED) or (repeatable and not job.has(SEEDABLE))) and not installed.lacks("loader", "data_seed"):
        settings["data_seed"] = job.seed
    return settings


def _own_file(accelerator: Any, checkpoint: Path) -> Path:
    return checkpoint / f"loader-{accelerator.process_index}.pt"


def _batches(job: Job, accelerator: Any, loader: Any, position: Position) -> Iterator[LoadedBatch]:
    """Moves `position` past each batch before it is given."""
    for epoch in range(position.epoch, loaders.MOST_EPOCHS):
        # The loader's own count is in no checkpoint.
        if job.resume_from or not job.has(OWN_COUNT):
            loader.set_epoch(epoch)
        skips = position.batches and not job.has(STATEFUL)
        for batch in accelerator.skip_first_batches(loader, position.batches) if skips else loader:
            position.step += 1
            ends = accelerator.gradient_state.end_of_dataloader
            position.epoch, position.batches = (epoch + 1, 0) if ends else (epoch, position.batches + 1)
            yield pytorch.loaded_batch(job, epoch, batch)
