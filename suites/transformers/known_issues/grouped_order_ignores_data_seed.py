"""With `group_by_length`, `data_seed` has no effect on the order of training.

    python grouped_order_ignores_data_seed.py

The Trainer gives a generator with that seed to the sampler for evaluation, and none to the one for training.
"""

import tempfile

import torch
from transformers import Trainer, TrainingArguments

seen: list[int] = []


class Model(torch.nn.Linear):
    def forward(self, sample: torch.Tensor) -> dict[str, torch.Tensor]:
        seen.extend(sample.tolist())
        return {"loss": self.weight.sum()}


samples = [{"sample": number, "input_ids": [0]} for number in range(8)]
with tempfile.TemporaryDirectory() as folder:
    for seed in (1, 2):
        args = TrainingArguments(
            folder, use_cpu=True, max_steps=1, data_seed=seed, train_sampling_strategy="group_by_length"
        )
        Trainer(Model(1, 1), args, train_dataset=samples).train()

print(f"two values of data_seed give {seen[:8]} and {seen[8:]}")
raise SystemExit(seen[:8] == seen[8:])
