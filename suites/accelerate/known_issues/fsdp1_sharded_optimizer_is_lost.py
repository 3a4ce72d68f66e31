"""With FSDP 1 and `SHARDED_STATE_DICT`, a new optimizer loads none of a checkpoint's state, and nothing says so.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 fsdp1_sharded_optimizer_is_lost.py FOLDER

Accelerate loads only the keys that the optimizer's state already has, and before its first step it has none.
These are the calls that `save_state`, `load_state` and the Trainer make.
"""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import FullyShardedDataParallelPlugin, load_fsdp_optimizer, save_fsdp_optimizer

if cpu := not torch.cuda.is_available():
    # Accelerate keeps FSDP from CPU ranks.
    from trainmatrix_kit.frameworks import accelerate_cpu

    accelerate_cpu.allow_fsdp()

plugin = FullyShardedDataParallelPlugin(fsdp_version=1, state_dict_type="SHARDED_STATE_DICT", sync_module_states=False)
accelerator = Accelerator(cpu=cpu, fsdp_plugin=plugin)
model = accelerator.prepare(torch.nn.Linear(4, 4))
saved, loaded = (torch.optim.SGD(model.parameters(), momentum=0.9) for _ in range(2))
model(torch.ones(4, device=accelerator.device)).sum().backward()
saved.step()
save_fsdp_optimizer(plugin, accelerator, saved, model, sys.argv[1])
load_fsdp_optimizer(plugin, accelerator, loaded, model, sys.argv[1])
print(f"momentum was saved for {len(saved.state)} tensors, and loaded for {len(loaded.state)}")
accelerator.end_training()
raise SystemExit(len(loaded.state) != len(saved.state))
