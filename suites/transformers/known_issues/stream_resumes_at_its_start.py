"""With an iterable dataset that has no length, a run that resumes after the first epoch starts the dataset anew.

    python stream_resumes_at_its_start.py

The Trainer skips all batches so far in one pass over the dataset, and forgets the rest when that pass ends.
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
        return ({"sample": number} for number in range(8))


with tempfile.TemporaryDirectory() as folder:
    for checkpoint in (None, f"{folder}/checkpoint-6"):
        args = TrainingArguments(folder, use_cpu=True, per_device_train_batch_size=2, max_steps=8, save_steps=6)
        Trainer(Model(1, 1), args, train_dataset=Stream()).train(checkpoint)

unbroken, resumed = seen[12:16], seen[16:]
print(f"after step 6 an unbroken run gets {unbroken}, and a resumed one {resumed}")
raise SystemExit(unbroken != resumed)
