"""What differs between releases of torch."""

import torch

try:
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
except ImportError:  # Before torch 2.6.
    from torch.distributed._composable.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

#: Before 2.9 gloo's reduce-scatter sums when FSDP2 asks it to average, as test_reduce_scatter_averages shows.
MUST_SUM_ON_GLOO = torch.__version__ < "2.9" and hasattr(FSDPModule, "set_force_sum_reduction_for_comms")

__all__ = ["MUST_SUM_ON_GLOO", "FSDPModule", "MixedPrecisionPolicy", "fully_shard"]
