"""With `torch_compile`, a Trainer that was given `tf32=False` silently multiplies in tf32.

Accelerate turns tf32 on for any compiled model in fp32, after the Trainer has turned it off.
Run with `python compile_overrides_tf32.py`, on an Ampere GPU or a later one.
"""

import tempfile

import torch
from transformers import Trainer, TrainingArguments

with tempfile.TemporaryDirectory() as folder:
    Trainer(torch.nn.Linear(2, 2), TrainingArguments(folder, torch_compile=True, tf32=False, report_to="none"))

# tf32 drops the last bits of each factor.
ones = torch.ones(64, 64, device="cuda")
assert ((ones + 2**-14) @ ones)[0, 0] > 64, "the product was computed in tf32"
