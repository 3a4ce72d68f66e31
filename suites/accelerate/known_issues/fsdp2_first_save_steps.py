"""With FSDP 2, `save_state` before the first step advances Adam's step count (accelerate 1.16, torch 2.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 fsdp2_first_save_steps.py FOLDER

torch's `get_optimizer_state_dict` takes an empty step to create the state. Every later bias correction is then wrong.
"""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import FullyShardedDataParallelPlugin

if cpu := not torch.cuda.is_available():
    # Accelerate keeps FSDP from CPU ranks.
    from trainmatrix_kit.frameworks import accelerate_cpu

    accelerate_cpu.allow_fsdp()

accelerator = Accelerator(cpu=cpu, fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
layer = torch.nn.Linear(4, 4)
model, optimizer = accelerator.prepare(layer, torch.optim.Adam(layer.parameters()))
accelerator.save_state(sys.argv[1])
steps = [int(state["step"]) for state in optimizer.state.values()]
accelerator.end_training()
assert not any(steps), f"Adam has counted {steps} steps before training began"
