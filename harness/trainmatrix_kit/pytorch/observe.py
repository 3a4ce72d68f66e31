"""Extracts evidence and NumPy arrays from torch's objects."""

from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from trainmatrix_kit import machine
from trainmatrix_kit.adapter import Evidence, Holding
from trainmatrix_kit.pytorch.model import Witness
from trainmatrix_kit.workloads import Weights


def arrays(tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> Weights:
    """Copies in float32, which holds the narrower formats exactly. All ranks of a DTensor must call this."""
    with torch.no_grad():
        # The tensors are copied first. FSDP frees gathered weights, and cannot free storage that NumPy has used.
        copies = {name: whole(tensor).to("cpu", torch.float32, copy=True) for name, tensor in dict(tensors).items()}
    return {name: copy.detach().numpy() for name, copy in copies.items()}


def whole(tensor: Tensor) -> Tensor:
    """Gather a DTensor. Any other tensor is returned unchanged."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def holding(tensors: Iterable[Tensor | None]) -> Holding:
    """What this rank stores of these tensors: of a DTensor, only its shard."""
    local = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors if tensor is not None]
    return Holding(sum(tensor.numel() for tensor in local), frozenset(str(t.device) for t in local if t.numel()))


def optimizer_state(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """The per-element state that an optimizer has made, without its step counters."""
    values = (value for state in optimizer.state.values() for value in state.values())
    return [value for value in values if isinstance(value, Tensor) and value.dim() > 0]


def evidence(
    witness: Witness,
    *,
    parameters: Holding,
    optimizer: Holding,
    gradients: Holding | None = None,
    accumulated: Holding | None = None,
) -> Evidence:
    """All ranks must call this, because it runs a collective on the default process group."""
    ranks, backend = [0], None
    if dist.is_initialized():
        backend = str(dist.get_backend())
        device = next(iter(witness.matmul_devices), "cpu")
        answers = [torch.full((1,), -1, device=device) for _ in range(dist.get_world_size())]
        dist.all_gather(answers, torch.full((1,), dist.get_rank(), device=device))
        ranks = [int(answer) for answer in answers]
    return Evidence(
        matmul_dtypes=frozenset(witness.matmul_dtypes),
        matmul_devices=frozenset(witness.matmul_devices),
        logit_gradient=witness.logit_gradient,
        ranks=ranks,
        backend=backend,
        observed=frozenset(witness.observed),
        batch_times=tuple(witness.batch_times),
        peak_memory=torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else machine.peak_memory(),
        parameters=parameters,
        optimizer=optimizer,
        gradients=gradients,
        accumulated=accumulated,
    )
