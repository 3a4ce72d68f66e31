"""Ways to observe a DeepSpeed engine, and the shims that it needs on CPU ranks.

Name `trainmatrix_kit.frameworks.deepspeed_warm_up` in the suite's `preload`, and set `DS_ACCELERATOR = "cpu"` under
`[env.cpu]`. Call `prepare_cpu` on each rank before DeepSpeed starts its backend.
"""

import importlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import GatheredParameters
from deepspeed.utils import safe_get_full_fp32_param
from torch import Tensor

from trainmatrix_kit.adapter import Evidence, Holding
from trainmatrix_kit.job import Job
from trainmatrix_kit.pytorch.model import Witness
from trainmatrix_kit.pytorch.observe import arrays, evidence, holding, optimizer_state
from trainmatrix_kit.workloads import Weights

Engine = Any
Named = Iterable[tuple[str, Tensor]]


def prepare_cpu(precision: str, announce: Callable[[str], None]) -> None:
    """Let DeepSpeed run on CPU ranks, telling `announce` (`cell.shim`) of each shim. It does nothing on a GPU."""
    accelerator = get_accelerator()
    if accelerator.device_name() != "cpu":
        return
    # The operator is compiled on first use, and leaves its segments in /dev/shm.
    announce("DeepSpeed's shared-memory all-reduce is not compiled, so that all collectives go through gloo")
    # Imported by name, because the attribute `deepspeed.comm.torch` is the torch package and not this module.
    backend: Any = importlib.import_module("deepspeed.comm.torch")
    backend.build_shm_op = lambda: None
    # DeepSpeed's launcher sets this. Without it, numactl is run whenever the devices are counted.
    os.environ["LOCAL_SIZE"] = os.environ.get("LOCAL_WORLD_SIZE", "1")
    if precision == "fp16" and not type(accelerator).is_fp16_supported(accelerator):
        announce("DeepSpeed is told that this CPU supports fp16, which torch computes without special instructions")
        accelerator.is_fp16_supported = lambda: True


def why_unbuildable(operator: str, *, cuda: bool) -> str | None:
    """Which tools this machine lacks for an operator, such as "fused_adam", that DeepSpeed compiles on first use."""
    from deepspeed.git_version_info import installed_ops
    from deepspeed.ops.op_builder.builder import installed_cuda_version
    from torch.utils.cpp_extension import CUDA_HOME

    if installed_ops.get(operator):
        return None
    lacking = [tool for tool in (os.environ.get("CXX", "c++").split()[0], "ninja") if not shutil.which(tool)]
    if cuda and not (CUDA_HOME and shutil.which(Path(CUDA_HOME, "bin", "nvcc"))):
        lacking.append("nvcc (from the CUDA toolkit, found through PATH or CUDA_HOME)")
    elif cuda and (major := str(torch.version.cuda).partition(".")[0]) != str(installed_cuda_version()[0]):
        lacking.append(f"an nvcc of CUDA {major}, which torch was built with")
    return f"DeepSpeed compiles {operator} on first use, and that needs {' and '.join(lacking)}" if lacking else None


def precision_config(job: Job) -> dict[str, Any]:
    """The part of a DeepSpeed configuration that sets the job's precision and loss scaling."""
    if job.precision != "fp16":
        return {"bf16": {"enabled": job.precision == "bf16"}}
    scaling = {
        "initial_scale_power": int(job.loss_scale).bit_length() - 1,
        "loss_scale_window": job.growth_interval,
        # By default DeepSpeed lowers the scale only at the second overflow.
        "hysteresis": 1,
    }
    return {"fp16": {"enabled": True, **scaling}}


def plugin_config(job: Job) -> dict[str, Any]:
    """ZeRO-2 for Accelerate's plugin or the Trainer, which fill in the values that are "auto"."""
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    # The default buckets take gigabytes, whatever the size of the model.
    zero = {"stage": 2, "reduce_bucket_size": 8192, "allgather_bucket_size": 8192}
    return {**dict.fromkeys(sizes, "auto"), **precision_config(job), "zero_optimization": zero}


def basic_optimizer(engine: Engine) -> torch.optim.Optimizer:
    """The torch optimizer inside DeepSpeed's wrapper. Its parameters are this rank's master weights."""
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def master_weights(engine: Engine, parameters: Named | None = None) -> Weights:
    """Whole float32 tensors, of `parameters` or else the whole module. All ranks must call this.

    A frozen parameter has no master, so it gives its own value. A tied one has the first of its names.
    """
    named = dict(engine.module.named_parameters() if parameters is None else parameters)
    _require_linked_masters(engine)
    known = _unfused_masters(engine.optimizer) | _reordered_masters(engine.optimizer)
    # ZeRO-3 has masters for those that were trainable at its start.
    trained = {own for group in getattr(engine.optimizer, "fp16_groups", []) for own in group}
    masters = {}
    for name, parameter in named.items():
        if parameter in known:
            masters[name] = known[parameter]
        elif hasattr(parameter, "ds_tensor") and not (parameter.requires_grad and parameter in trained):
            with GatheredParameters([parameter]):
                masters[name] = parameter.detach().clone()
        else:
            gathered = safe_get_full_fp32_param(parameter)
            masters[name] = parameter if gathered is None else gathered
    return arrays(masters)


def _require_linked_masters(engine: Engine) -> None:
    """Otherwise a fault of DeepSpeed's accessor would look like one of training."""
    states = {
        value.untyped_storage().data_ptr(): key
        for state in basic_optimizer(engine).state.values()
        for key, value in state.items()
        if isinstance(value, Tensor) and value.numel()
    }
    for parameter in engine.module.parameters():
        link = getattr(parameter, "_hp_mapping", None)
        if link and link.hp_fragment.untyped_storage().data_ptr() in states:
            raise AssertionError(
                "safe_get_full_fp32_param returns the optimizer's state in place of the master weights:"
                " loading a universal checkpoint linked each parameter to the wrong tensor."
                " The weights cannot be read, so this says nothing about training"
            )


def _unfused_masters(optimizer: Any) -> dict[Tensor, Tensor]:
    """Without ZeRO the master weights are whole, and DeepSpeed's own accessor does not know of them."""
    groups = getattr(optimizer, "fp16_groups", [])
    if hasattr(optimizer, "fp32_groups"):
        masters = optimizer.fp32_groups
    else:
        flat = zip(getattr(optimizer, "fp32_groups_flat", []), groups, strict=False)
        masters = [torch._utils._unflatten_dense_tensors(whole, group) for whole, group in flat]
    return {
        parameter: master
        for group, own in zip(groups, masters, strict=False)
        for parameter, master in zip(group, own, strict=True)
    }


def _reordered_masters(optimizer: Any) -> dict[Tensor, Tensor]:
    """DeepSpeed's accessor misplaces them under `round_robin_gradients`. Each lies where its working copy does."""
    masters: dict[Tensor, Tensor] = {}
    reordered = optimizer.bit16_groups_flat if getattr(optimizer, "round_robin_gradients", False) else []
    for number, flat in enumerate(reordered):
        group, whole = optimizer.real_dp_process_group[number], torch.zeros_like(flat, dtype=torch.float32)
        own = optimizer.single_partition_of_fp32_groups[number].detach()
        whole.chunk(group.size())[group.rank()][: len(own)] = own
        dist.all_reduce(whole, group=group)
        for parameter in optimizer.bit16_groups[number]:
            start = parameter.storage_offset() - flat.storage_offset()
            masters[parameter] = whole[start : start + parameter.numel()].view_as(parameter)
    return masters


def working_copies(engine: Engine, parameters: Named | None = None) -> Weights | None:
    """The weights that this rank computes with, for `Trained.replicated`. None under ZeRO-3, which keeps no copies."""
    named = dict(engine.module.named_parameters() if parameters is None else parameters)
    return None if any(hasattr(parameter, "ds_tensor") for parameter in named.values()) else arrays(named)


def loss_scale(engine: Engine) -> float:
    optimizer = engine.optimizer
    return float(optimizer.loss_scale if hasattr(optimizer, "loss_scale") else optimizer.cur_scale)


class Observer:
    """Records the gradients that exist at the start of each micro-batch and step. Create it before training."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.gradients: Holding | None = None
        self.accumulated: Holding | None = None
        #: ZeRO steps its groups one by one, and frees the gradient of each master before it makes the next.
        self._of_masters: dict[Tensor, Holding] = {}
        engine.module.register_forward_pre_hook(self._before_forward)
        basic_optimizer(engine).register_step_pre_hook(self._before_step)

    def _before_forward(self, module: torch.nn.Module, _: object) -> None:
        held = holding(getattr(own, name, None) for own in module.parameters() for name in ("grad", "grad_accum"))
        self.accumulated = max(held, self.accumulated or held, key=lambda one: one.elements)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        of_module = holding(parameter.grad for parameter in self.engine.module.parameters())
        masters = (master for group in optimizer.param_groups for master in group["params"])
        self._of_masters |= {master: holding([master.grad]) for master in masters if master.grad is not None}
        parts = self._of_masters.values()
        of_masters = Holding(sum(one.elements for one in parts), frozenset().union(*(one.devices for one in parts)))
        # Where both exist, one is a copy of the other, or of a part of it.
        self.gradients = max(of_module, of_masters, key=lambda held: held.elements)

    def evidence(self, witness: Witness) -> Evidence:
        """All ranks must call this."""
        return evidence(
            witness,
            parameters=holding(_stored(parameter) for parameter in self.engine.module.parameters()),
            optimizer=holding(optimizer_state(basic_optimizer(self.engine))),
            gradients=self.gradients,
            accumulated=self.accumulated,
        )


def _stored(parameter: Tensor) -> Tensor:
    """ZeRO-3 empties a parameter and keeps a shard beside it. One that it has left whole counts as whole."""
    return parameter if parameter.numel() else getattr(parameter, "ds_tensor", parameter)
