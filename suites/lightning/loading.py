"""Loaders as people build them, prepared by Fabric or by the Trainer."""

from contextlib import suppress
from itertools import count, islice
from typing import Any

import lightning
import options
import torch
from lightning import Fabric, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from state import placement
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from trainer_events import checkpoint_in

from trainmatrix_kit import Job, loaders, pytorch
from trainmatrix_kit.loaders import Loaded, LoadedBatch
from trainmatrix_kit.pytorch.loading import Curriculum

StatefulDataLoader: Any = None
with suppress(ImportError):
    from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[no-redef]


class OwnBatches(BatchSampler):
    """Lightning asks that a batch sampler be a subclass, and calls `set_epoch` on the sampler inside it."""


def _takes_own_share(job: Job) -> bool:
    own_batches = job.has(loaders.OWN_BATCH_SAMPLER) and not job.has(options.INJECTED_SAMPLER)
    return own_batches or job.has(options.OWN_DISTRIBUTION)


def _loader(job: Job, rank: int) -> DataLoader:
    size, own_share = job.batch_size // job.devices, _takes_own_share(job)
    share = (rank, job.devices) if own_share or job.has(loaders.ITERABLE) else (0, 1)
    arguments = pytorch.loader_arguments(job, size, *share)
    if job.has(loaders.OWN_BATCH_SAMPLER):
        arguments["batch_sampler"] = OwnBatches(Curriculum(job.samples, *share), size, job.has(loaders.DROP_LAST))
    if own_share and "shuffle" in arguments:
        shuffle = arguments.pop("shuffle")
        arguments["sampler"] = DistributedSampler(arguments["dataset"], shuffle=shuffle, seed=job.seed % 2**32)
    if job.strategy == "ddp-spawn" and job.has(loaders.WORKERS):
        # A spawned rank would spawn its workers too, and each would import torch.
        arguments["multiprocessing_context"] = "fork"
    return (StatefulDataLoader if job.has(loaders.STATEFUL) else DataLoader)(**arguments)


def with_fabric(fabric: Fabric, job: Job) -> Loaded:
    """Fabric saves no position for a plain loader, so a resumed run skips what was trained on."""
    # FSDP's strategy saves nothing without a model.
    state = {"model": fabric.setup_module(torch.nn.Linear(8, 8))} if job.save_to or job.resume_from else {}
    lightning.seed_everything(job.seed % 2**32, workers=True)
    stateful = job.has(loaders.STATEFUL)
    loader = fabric.setup_dataloaders(
        _loader(job, fabric.global_rank),
        use_distributed_sampler=not _takes_own_share(job),
    )
    if stateful:
        state["loader"] = loader
    rest = fabric.load(job.resume_from / "checkpoint", state) if job.resume_from else {"step": 0, "epoch": 0}
    first_epoch, skipped = (rest["epoch"], 0) if stateful else (0, rest["step"])
    stream = (pytorch.loaded_batch(job, epoch, batch) for epoch in count(first_epoch) for batch in loader)
    batches = list(islice(stream, skipped, skipped + job.steps - rest["step"]))
    if job.save_to:
        fabric.save(job.save_to / "checkpoint", state | {"step": job.steps, "epoch": batches[-1].epoch})
    return Loaded(batches)


class Reader(LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.batches: list[LoadedBatch] = []
        self.first_step = 0

    def train_dataloader(self) -> Any:
        job = self.job
        loader = _loader(job, self.global_rank)
        return CombinedLoader({"only": loader}, "min_size") if job.has(options.COMBINED_LOADER) else loader

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        self.batches.append(pytorch.loaded_batch(self.job, self.current_epoch, batch.get("only", batch)))
        if self.global_step + 1 == self.job.steps and not self.job.has(options.MAX_STEPS):
            self.trainer.should_stop = True
        return self.weight.sum()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """On one device the loader shuffles with torch's global generator, which Lightning does not save."""
        checkpoint["random"] = torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        torch.set_rng_state(checkpoint["random"].cpu())
        self.first_step = checkpoint["global_step"]


def with_trainer(job: Job) -> Loaded:
    """The Trainer documents that a plain loader does not resume mid-epoch, so it goes back to its first epoch's end."""
    lightning.seed_everything(job.seed % 2**32, workers=True)
    stateful = job.has(loaders.STATEFUL)
    when = {"every_n_train_steps": job.steps} if stateful else {}
    reader = Reader(job)
    Trainer(
        accelerator=job.accelerator,
        **placement(job),
        strategy="ddp" if job.strategy == "trainer-ddp" else "auto",
        max_steps=job.steps if job.has(options.MAX_STEPS) else -1,
        max_epochs=-1,
        use_distributed_sampler=not _takes_own_share(job),
        callbacks=[ModelCheckpoint(job.save_to, "{step:03}", save_top_k=-1, **when)] if job.save_to else [],
        enable_checkpointing=bool(job.save_to),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **job.options.get("trainer", {}),
    ).fit(reader, ckpt_path=job.resume_from and checkpoint_in(job.resume_from))
    if job.save_to:
        (job.save_to / f"steps-{reader.global_rank}").write_text(str(job.steps))
    if job.resume_from and not stateful:
        return Loaded(reader.batches[int((job.resume_from / "steps-0").read_text()) - reader.first_step :])
    return Loaded(reader.batches)
