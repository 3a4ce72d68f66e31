"""Three ways in which a resumed Trainer gets other samples than an unbroken one. Run: python FILE"""

import tempfile
from collections.abc import Callable, Iterator

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

SAMPLES = range(4)


class Reader(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen: list[int] = []

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        self.seen.append(int(batch))
        return self.weight * 1


class Stream(IterableDataset):
    def __iter__(self) -> Iterator[int]:
        return iter(SAMPLES)


def compare(what: str, loader: Callable[[], DataLoader], step: int, every_n_train_steps: int | None) -> bool:
    def seen(checkpoint: str | None) -> list[int]:
        saving = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=every_n_train_steps)
        trainer = Trainer(accelerator="cpu", max_epochs=2, callbacks=saving, logger=False, enable_progress_bar=False)
        trainer.fit(reader := Reader(), loader(), ckpt_path=checkpoint)
        return reader.seen

    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = seen(None)[step:], seen(f"{folder}/step={step}.ckpt")
    print(f"{what}: {resumed} after resuming, and {unbroken} otherwise")
    return resumed == unbroken


def with_worker() -> DataLoader:
    return DataLoader(SAMPLES, sampler=DistributedSampler(SAMPLES, 1, 0), num_workers=1, multiprocessing_context="fork")


same = [
    compare("the loader starts before set_epoch", with_worker, 4, None),
    compare("a prefetched batch counts as served", lambda: StatefulDataLoader(Stream()), 2, 2),
    compare("the position at an epoch's end is applied to the next", lambda: StatefulDataLoader(SAMPLES), 4, 4),
]
assert all(same)
