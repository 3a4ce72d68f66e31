"""The training script of the probe's benchmark. Each rank keeps its step times and its peak memory in a file."""

import json
import os
import resource
import sys
import threading
import time
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

strategy, folder, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
WORDS, WIDTH, LAYERS, BATCH, LENGTH = 10_000, 768, 12, 4, 128
seconds: list[float] = []


def report() -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    partial = folder / f"{os.environ['RANK']}.partial"
    partial.write_text(json.dumps({"seconds": seconds, "peak": peak, "parameters": parameters}))
    partial.replace(partial.with_suffix(".json"))


def keep_reporting() -> None:
    """The probe ends the process from outside, after its last and largest piece of work."""
    while True:
        report()
        time.sleep(0.05)


distributed.init_process_group("gloo")
torch.manual_seed(0)
blocks = [nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0.0, "gelu", batch_first=True) for _ in range(LAYERS)]
model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))
parameters = sum(parameter.numel() for parameter in model.parameters())
if strategy == "fsdp2":
    for part in (*model, model):
        fully_shard(part, mesh=distributed.init_device_mesh("cpu", (distributed.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
torch.manual_seed(distributed.get_rank())
threading.Thread(target=keep_reporting, daemon=True).start()
for _ in range(steps):
    began = time.perf_counter()
    tokens = torch.randint(WORDS, (BATCH, LENGTH))
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    seconds.append(time.perf_counter() - began)
time.sleep(0.2)
distributed.destroy_process_group()
