"""A classifier under DeepSpeed."""

import argparse

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, required=True)
parser.add_argument("--precision", default="fp32")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

# Compiling the all-reduce over shared memory would take minutes.
deepspeed.comm.torch.build_shm_op = lambda: None
torch.manual_seed(args.seed)
data = torch.utils.data.TensorDataset(torch.randn(256, 20), torch.randint(5, (256,)))
model = nn.Sequential(nn.Linear(20, 63), nn.GELU(), nn.Linear(63, 63), nn.LayerNorm(63), nn.GELU(), nn.Linear(63, 5))
model[0].bias.requires_grad_(False)
groups = [[one for one in model.parameters() if one.requires_grad and one.dim() == dim] for dim in (2, 1)]
optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}], lr=1e-3)
config = {
    "train_batch_size": 32,
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 0.1,
    "zero_optimization": {"stage": args.stage, "stage3_param_persistence_threshold": 0},
    "bf16": {"enabled": args.precision == "bf16"},
    "fp16": {"enabled": args.precision == "fp16"},
}
engine, _, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
sampler = torch.utils.data.DistributedSampler(data)
dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.precision, torch.float32)
for x, y in torch.utils.data.DataLoader(data, 8, sampler=sampler):
    loss = nn.functional.cross_entropy(engine(x.to(engine.device, dtype)).float(), y.to(engine.device))
    engine.backward(loss)
    engine.step()
