"""With an iterable dataset, `dataloader_drop_last` has no effect.

    python stream_ignores_drop_last.py

The Trainer gives `drop_last` only to the loaders of other datasets.
"""

import tempfile
from collections.abc import Iterator

import torch
from transformers import Trainer, TrainingArguments

seen: list[int] = []


class Model(torch.nn.Linear):
    def forward(self, sample: torch.Tensor) -> dict[str, torch.Tensor]:
        seen.extend(sample.tolist())
        return {"loss": self.weight.sum()}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self) -> Iterator[dict[str, int]]:
        return ({"sample": number} for number in range(5))


with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder, use_cpu=True, per_device_train_batch_size=2, max_steps=3, dataloader_drop_last=True
    )
    Trainer(Model(1, 1), args, train_dataset=Stream()).train()

print("three batches should be [0, 1, 2, 3, 0, 1], and are", seen)
raise SystemExit(4 in seen)
