"""Shims that let Accelerate's FSDP, DeepSpeed, fp16 and tensor parallelism run on CPU ranks.

Accelerate refuses the last on CPU. For the others it silently runs plain data parallelism in fp32. Each `allow_*` opens
one gate for the rest of the process and returns its description, so the usual call is `cell.shim(allow_fsdp())`. The
`Accelerator` must still be told to use the CPU, by `cpu=True` or `ACCELERATE_USE_CPU`, or it sees one process.
"""

import functools
import inspect
from typing import Any

import torch
from accelerate import Accelerator, utils
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType


@functools.cache
def allow_fsdp() -> str:
    """Works for both versions of FSDP."""
    _admit_cpu_ranks("fsdp_plugin", posing_as=DistributedType.MULTI_GPU)
    return "Accelerate's check that FSDP's ranks are accelerators is bypassed, and its device cpu:0 becomes cpu"


@functools.cache
def allow_deepspeed() -> str:
    """DeepSpeed itself needs `DS_ACCELERATOR=cpu` when it is imported."""
    _admit_cpu_ranks("deepspeed_plugin", posing_as=DistributedType.DEEPSPEED)
    return "Accelerate's DeepSpeed plugin, which it ignores on CPU, is let through, and its device cpu:0 becomes cpu"


@functools.cache
def allow_tensor_parallelism() -> str:
    """Only for a process in which every `Accelerator` has it: without it, these ranks would be wrapped as GPUs are."""
    Accelerator.multi_device = property(lambda self: self.use_distributed)
    return "Accelerate's check that tensor parallelism has accelerators is bypassed"


@functools.cache
def allow_fp16() -> str:
    """Not for DeepSpeed, which scales the loss itself and has a gate of its own."""
    original = Accelerator.__init__

    @functools.wraps(original)
    def create(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        ignored = self.device.type == "cpu" and self.mixed_precision == "fp16" and self.scaler is None
        if ignored and self.distributed_type != DistributedType.DEEPSPEED:
            self.native_amp = True
            self.scaler = _scaler(self)

    Accelerator.__init__ = create
    return "Accelerate's fp16 autocast and loss scaler, which it leaves off on CPU, are turned on"


def _scaler(accelerator: Any) -> Any:
    """The kind of scaler that Accelerate would choose on a GPU."""
    settings = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
    if getattr(accelerator, "is_fsdp2", False):
        return utils.get_fsdp2_grad_scaler(device="cpu", **settings)
    if accelerator.distributed_type == DistributedType.FSDP:
        return utils.get_grad_scaler(DistributedType.FSDP, device="cpu", **settings)
    return torch.amp.GradScaler("cpu", **settings)


def _admit_cpu_ranks(plugin: str, *, posing_as: Any) -> None:
    """While `AcceleratorState` is created with this plugin, make CPU ranks report the distributed type `posing_as`."""
    original = AcceleratorState.__init__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def create(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        if call.arguments.get(plugin) is None:
            return original(*args, **kwargs)
        cpu = call.arguments.get("cpu", False) or utils.parse_flag_from_env("ACCELERATE_USE_CPU")
        ranks = PartialState(cpu, **call.arguments.get("kwargs", {}))
        if ranks.distributed_type == DistributedType.MULTI_CPU:
            ranks.distributed_type = posing_as
            # Accelerate names the device "cpu:0", which FSDP treats as different from its tensors' "cpu".
            ranks.device = torch.device("cpu")
            call.arguments["cpu"] = False
        with utils.patch_environment(accelerate_use_cpu="false"):
            original(*call.args, **call.kwargs)

    AcceleratorState.__init__ = create
