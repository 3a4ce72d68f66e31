"""With `group_by_length`, a run that resumes in the middle of a later epoch goes on in another order.

    python grouped_order_is_not_resumed.py

The sampler draws from torch's global generator, which the Trainer restores only after the order has been drawn. Some
samples of that epoch are trained on twice, and others not at all.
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
    for checkpoint in (None, f"{folder}/checkpoint-6"):
        args = TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=2,
            max_steps=8,
            save_steps=6,
            train_sampling_strategy="group_by_length",
        )
        Trainer(Model(1, 1), args, train_dataset=samples).train(checkpoint)

unbroken, resumed = seen[12:16], seen[16:]
print(f"after step 6 an unbroken run gets {unbroken}, and a resumed one {resumed}")
raise SystemExit(unbroken != resumed)
