"""Under ZeRO-3, loading a universal checkpoint gives every parameter group the settings of the first.

Run with `torchrun --nproc-per-node 1 universal_load_merges_groups.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import sys
import tempfile

import deepspeed
import torch
from deepspeed.checkpoint import ds_to_universal


def engine_for(universal: bool) -> deepspeed.DeepSpeedEngine:
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW([{"params": [model.weight], "lr": 0.1}, {"params": [model.bias], "lr": 0.001}])
    config = {
        "train_batch_size": 1,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 100},
        "checkpoint": {"load_universal": universal},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


saved, loaded = engine_for(universal=False), engine_for(universal=True)
saved.backward(saved(torch.ones(1, 2, device=saved.device)).sum())
saved.step()
with tempfile.TemporaryDirectory() as folder:
    saved.save_checkpoint(folder, tag="shards")
    sys.argv[1:] = ["--input_folder", f"{folder}/shards", "--output_folder", f"{folder}/universal"]
    sys.argv += ["--inject_missing_state", "--num_extract_workers", "1", "--num_merge_workers", "1"]
    ds_to_universal.main(ds_to_universal.parse_arguments())
    loaded.load_checkpoint(folder)

assert loaded.get_lr() == saved.get_lr(), f"the rates were saved as {saved.get_lr()}, and loaded as {loaded.get_lr()}"
