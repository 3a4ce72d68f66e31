"""With FSDP 1, the strategy in `TrainingArguments` is lost: asked for SHARD_GRAD_OP, the Trainer runs FULL_SHARD.

    python fsdp1_strategy_is_ignored.py

The Trainer hands the strategy to Accelerate as `reshard_after_forward`. The plugin fills in its other field,
`sharding_strategy`, with FULL_SHARD, and `Accelerator.prepare_model` prefers that one. It takes no GPU to see.
Setting the variable FSDP_SHARDING_STRATEGY=SHARD_GRAD_OP avoids it.
"""

import tempfile

from accelerate.utils import FullyShardedDataParallelPlugin
from transformers import TrainingArguments

config = {"version": 1, "reshard_after_forward": "shard_grad_op", "sync_module_states": False}
with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(folder, use_cpu=True, fsdp=True, fsdp_config=config)

plugin = FullyShardedDataParallelPlugin(**args.fsdp_plugin_args)
strategy = plugin.sharding_strategy or plugin.reshard_after_forward
print(f"asked for SHARD_GRAD_OP; FSDP is given {strategy.name}")
raise SystemExit(strategy.name != "SHARD_GRAD_OP")
