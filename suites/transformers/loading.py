"""What the Trainer's own loader and loop feed to a model, which here only takes note of it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from arguments import FIELDS, training_arguments
from options import DISPATCH_BATCHES, SPLIT_BATCHES, argument, available
from torch import Tensor, nn
from torch.utils.data import DataLoader, SequentialSampler
from transformers import PrinterCallback, Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from trainmatrix_kit import Job, Offer, loaders
from trainmatrix_kit.loaders import Loaded, LoadedBatch
from trainmatrix_kit.pytorch import loaded_batch, loader_arguments
from trainmatrix_kit.pytorch.loading import Augmented, Stream
from trainmatrix_kit.traits import Trait

_GROUPING = {"group_by_length": True} if "group_by_length" in FIELDS else {"train_sampling_strategy": "group_by_length"}
BY_LENGTH = Trait("group_by_length", options={"arguments": _GROUPING}, needs=[loaders.SHUFFLING])
DATA_SEED = Trait("data_seed", needs=[loaders.SHUFFLING])
UNSIZED = Trait("an iterable dataset without a length", needs=[loaders.ITERABLE])
#: By default rank 0 reads an iterable dataset for all.
SHARDED = argument("accelerator_config.dispatch_batches", False, needs=[loaders.ITERABLE], excludes=[DISPATCH_BATCHES])
#: The docs promise a repeatable order, and `data_seed`, only with the seedable sampler.
UNSEEDED = argument(
    "accelerator_config.use_seedable_sampler", False, needs=[loaders.SHUFFLING], excludes=[loaders.RESUME, DATA_SEED]
)
OPTIONS = (
    BY_LENGTH,
    DATA_SEED,
    UNSIZED,
    SHARDED,
    UNSEEDED,
    SPLIT_BATCHES,
    DISPATCH_BATCHES,
    argument("dataloader_prefetch_factor", 1, needs=[loaders.WORKERS]),
)


def offer(job: Job) -> Offer:
    if job.strategy != ("single" if job.devices == 1 else "ddp"):
        # The Trainer's loader is the same under every strategy.
        return Offer(traits=[])
    return Offer(
        traits=available([*loaders.COMMON, *(OPTIONS if job.devices <= 2 else ())]),
        declined={loaders.STATEFUL: "the Trainer has no stateful loader, and resumes by skipping batches"},
        conflicts=[
            # The workers follow `seed`, which stays the same while `data_seed` changes.
            (DATA_SEED, loaders.WORKERS, loaders.SECOND_SEED),
            # A batch sampler takes a loader of one's own, whose workers the Trainer does not seed.
            (loaders.OWN_BATCH_SAMPLER, loaders.WORKERS),
        ],
        suspects=_suspects(job),
    )


def _suspects(job: Job) -> list[Collection[Trait]]:
    """The known issues of suite.toml."""
    not_resumed: list[Collection[Trait]] = [(BY_LENGTH,), (UNSIZED,)]
    if job.devices > 1:
        not_resumed += [(loaders.OWN_SAMPLER,), (loaders.OWN_BATCH_SAMPLER,), (DISPATCH_BATCHES,)]
    else:
        not_resumed += [(loaders.OWN_SAMPLER, DISPATCH_BATCHES), (loaders.SHUFFLING, DISPATCH_BATCHES)]
    return [
        *((*chosen, loaders.RESUME) for chosen in not_resumed),
        (loaders.OWN_BATCH_SAMPLER, DISPATCH_BATCHES),
        (loaders.ITERABLE, loaders.DROP_LAST),
        (BY_LENGTH, DATA_SEED, loaders.SECOND_SEED),
    ]


class WithLengths(Augmented):
    """The Trainer measures `input_ids`, and drops them from the batch because the model does not take them."""

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        # The lengths do not follow the seed, or another seed would change the order through them alone.
        return super().__getitem__(index) | {"input_ids": torch.zeros(1 + index % 5)}


class SizedStream(Stream):
    def __len__(self) -> int:
        return len(self.numbers)


class Recorder(nn.Module, TrainerCallback):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))
        self.job, self.epoch = job, -1
        self.batches: list[LoadedBatch] = []

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.epoch += 1

    def forward(self, tokens: Tensor, labels: Tensor, draws: Tensor | None = None) -> dict[str, Tensor]:
        batch = {"tokens": tokens} if draws is None else {"tokens": tokens, "draws": draws}
        self.batches.append(loaded_batch(self.job, self.epoch, batch))
        return {"loss": self.weight.sum()}


class LoadingTrainer(Trainer):
    def __init__(self, job: Job, model: Recorder, output_dir: Path) -> None:
        self.job = job
        args = training_arguments(job, output_dir, **_changes(job))
        self.loader = loader_arguments(job, args.per_device_train_batch_size)
        dataset = self.loader["dataset"]
        if job.has(loaders.ITERABLE) and not job.has(UNSIZED):
            dataset = SizedStream(dataset.samples, 0, 1)
        elif job.has(BY_LENGTH):
            dataset = WithLengths(job)
        super().__init__(model=model, args=args, train_dataset=dataset, callbacks=[model])
        self.remove_callback(PrinterCallback)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        if self.job.has(loaders.OWN_SAMPLER):
            return self.loader["sampler"]
        if self.job.shuffle or "train_sampling_strategy" in FIELDS:
            return super()._get_train_sampler(*args, **kwargs)
        return SequentialSampler(self.train_dataset)

    def get_train_dataloader(self) -> Any:
        if self.job.has(loaders.OWN_BATCH_SAMPLER):
            return self.accelerator.prepare(DataLoader(**self.loader))
        return super().get_train_dataloader()


def _changes(job: Job) -> dict[str, Any]:
    seeds = {"seed": 42, "data_seed": job.seed % 2**31} if job.has(DATA_SEED) else {}
    return seeds | {
        "dataloader_num_workers": 2 * job.has(loaders.WORKERS),
        "dataloader_persistent_workers": job.has(loaders.PERSISTENT_WORKERS),
        "dataloader_drop_last": job.has(loaders.DROP_LAST),
        "logging_strategy": "no",
        "ddp_find_unused_parameters": False,
        # It has no state, which older releases cannot load on several CPU ranks.
        "optim": "sgd",
    }


def load(job: Job, output_dir: Path) -> Loaded:
    model = Recorder(job)
    trainer = LoadingTrainer(job, model, job.save_to or output_dir)
    trainer.train(resume_from_checkpoint=job.resume_from and get_last_checkpoint(str(job.resume_from)))
    return Loaded(model.batches)
