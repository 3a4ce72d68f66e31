"""An fp16 pipeline that accumulates in fp32 never sums the gradients of tied weights over its stages.

ZeRO-1 moves each gradient from `grad` to `grad_accum`, and the pipeline skips a tied weight whose `grad` is None.
Run with `torchrun --nproc-per-node 2 pipeline_unties_weights.py`; on a CPU, set DS_ACCELERATOR=cpu.
"""

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.pipe import PipelineModule, TiedLayerSpec

# This only lets the engine start on a CPU without fp16 instructions. On a GPU it is true anyway.
get_accelerator().is_fp16_supported = lambda: True
deepspeed.init_distributed()


def weight_after_a_step(accumulation_dtype: str | None) -> float:
    layers = [TiedLayerSpec("tied", torch.nn.Linear, 1, 1, bias=False) for _ in range(2)]
    module = PipelineModule(layers, num_stages=2, loss_fn=lambda output, _: output.sum(), partition_method="uniform")
    (weight,) = module.parameters()
    torch.nn.init.ones_(weight)
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": True, "loss_scale": 1},
        "data_types": {"grad_accum_dtype": accumulation_dtype},
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 100},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=module, optimizer=torch.optim.SGD([weight], lr=1.0), config=config)
    engine.train_batch(iter([(torch.ones(1, 1, dtype=torch.float16), torch.zeros(1))]))
    return weight.item()


in_fp16, in_fp32 = weight_after_a_step("fp16"), weight_after_a_step("fp32")
assert in_fp32 == in_fp16, f"the tied weight is {in_fp16} with accumulation in fp16, and {in_fp32} in fp32"
