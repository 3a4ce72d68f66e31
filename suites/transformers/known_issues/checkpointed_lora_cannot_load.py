"""With FSDP 2's activation checkpointing, a sharded checkpoint of LoRA adapters cannot be loaded (accelerate 1.16).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 checkpointed_lora_cannot_load.py FOLDER

These are the calls with which the Trainer saves and resumes. Without `activation_checkpointing` they succeed.
PEFT shards a loaded tensor again only if it finds its parameter, whose name the wrapper has changed.
"""

import sys

import peft
import torch
from accelerate import Accelerator
from accelerate.utils import FullyShardedDataParallelPlugin, load_fsdp_model, save_fsdp_model

if cpu := not torch.cuda.is_available():
    # Accelerate keeps FSDP from CPU ranks.
    from trainmatrix_kit.frameworks import accelerate_cpu

    accelerate_cpu.allow_fsdp()


class Layer(torch.nn.Sequential):
    pass


plugin = FullyShardedDataParallelPlugin(
    fsdp_version=2,
    activation_checkpointing=True,
    state_dict_type="SHARDED_STATE_DICT",
    auto_wrap_policy="transformer_based_wrap",
    transformer_cls_names_to_wrap=["Layer"],
)
accelerator = Accelerator(cpu=cpu, fsdp_plugin=plugin)
adapted = peft.get_peft_model(
    torch.nn.Sequential(Layer(torch.nn.Linear(4, 4))), peft.LoraConfig(target_modules=["0.0"])
)
model, _ = accelerator.prepare(adapted, torch.optim.SGD(adapted.parameters()))
save_fsdp_model(plugin, accelerator, model, sys.argv[1], adapter_only=True)
load_fsdp_model(plugin, accelerator, model, sys.argv[1], adapter_only=True)
accelerator.end_training()
