"""In fp32 without ZeRO, a pipeline clips by the gradient norm of its first stage alone.

Run with `torchrun --nproc-per-node 2 pipeline_clips_by_first_stage.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch
from deepspeed.pipe import PipelineModule

deepspeed.init_distributed()
layers = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
torch.nn.init.constant_(layers[0].weight, 4.0)
torch.nn.init.constant_(layers[1].weight, 3.0)
module = PipelineModule(layers, num_stages=2, loss_fn=lambda output, _: output.sum(), partition_method="uniform")
config = {"train_batch_size": 1, "gradient_clipping": 1.0}
engine, *_ = deepspeed.initialize(model=module, optimizer=torch.optim.SGD(module.parameters(), lr=1.0), config=config)

# The gradients are 3 and 4, so their norm is 5, and clipped they are 0.6 and 0.8.
(weight,) = module.parameters()
before, expected = weight.item(), (0.6, 0.8)[engine.stage_id]
engine.train_batch(iter([(torch.ones(1, 1), torch.zeros(1))]))
moved = before - weight.item()
assert abs(moved - expected) < 1e-4, f"stage {engine.stage_id} moved by {moved:.3f}, and not by {expected}"
