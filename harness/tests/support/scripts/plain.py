"""A small language model in plain torch, as a user would write it. mistakes.toml edits this file."""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, required=True)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--samples", type=int, default=256)
parser.add_argument("--precision", default="fp32")
parser.add_argument("--strategy", default="ddp")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(2 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, words=61, width=32):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, words)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

source = torch.Generator().manual_seed(args.seed)
tokens = torch.randint(61, (args.samples, 12), generator=source)
labels = tokens.roll(-1, 1).masked_fill(torch.arange(12) > torch.randint(11, (args.samples, 1), generator=source), -100)
data = TensorDataset(tokens, labels)
sampler = DistributedSampler(data, world, rank)
loader = DataLoader(data, args.batch, sampler=sampler)

torch.manual_seed(args.seed)
model = Model().to(device)
dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.precision)
if args.strategy == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    for part in (*model.blocks, model):
        fully_shard(part, mesh=dist.init_device_mesh(device.type, (world,)))
elif args.strategy.startswith("fsdp"):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy = wrap.ModuleWrapPolicy([Block])
    views = args.strategy == "fsdp-views"
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, use_orig_params=views)
else:
    model = DistributedDataParallel(model)
if args.strategy == "compile":
    model = torch.compile(model, backend="aot_eager")

if args.strategy == "zero1":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 50)
scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")


def clip():
    if hasattr(model, "clip_grad_norm_"):
        model.clip_grad_norm_(0.1)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)


for epoch in range(3):
    sampler.set_epoch(epoch)
    batches = [(x.to(device), y.to(device)) for x, y in loader]
    for start in range(0, len(batches), args.accumulate):
        window = batches[start : start + args.accumulate]
        count = sum((y >= 0).sum() for _, y in window)
        dist.all_reduce(count)
        for place, (x, y) in enumerate(window, 1):
            waits = place < len(window) and isinstance(model, DistributedDataParallel)
            with model.no_sync() if waits else contextlib.nullcontext():
                with torch.autocast(device.type, dtype, enabled=dtype is not None):
                    logits = model(x)
                summed = F.cross_entropy(logits.float().flatten(0, 1), y.flatten(), reduction="sum")
                loss = summed * world / count
                scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
dist.destroy_process_group()
