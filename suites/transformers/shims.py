"""Opens the gates that keep the Trainer's sharding and fp16 code from CPU ranks. None is used on CUDA."""

import torch

from trainmatrix_kit import Cell
from trainmatrix_kit.frameworks import accelerate_cpu


def install(cell: Cell) -> None:
    if cell.accelerator != "cpu":
        return
    if cell.strategy.startswith("deepspeed"):
        from trainmatrix_kit.frameworks import deepspeed_engine

        cell.shim(accelerate_cpu.allow_deepspeed())
        deepspeed_engine.prepare_cpu(cell.precision, cell.shim)
        return
    if cell.precision == "fp16":
        cell.shim(accelerate_cpu.allow_fp16())
    if cell.strategy.startswith("fsdp"):
        cell.shim(accelerate_cpu.allow_fsdp())
    if cell.strategy == "tp":
        cell.shim(accelerate_cpu.allow_tensor_parallelism())
        cell.shim("transformers splits the model over CPU ranks, and not over the accelerator that torch was built for")
        torch._C._get_accelerator = lambda *_: torch.device("cpu")
    if cell.strategy == "fsdp-offload":
        allow_offload(cell)


def allow_offload(cell: Cell) -> None:
    if cell.accelerator == "cpu":
        cell.shim("FSDP offloads to memory that is not pinned, and waits for no stream, as both need a GPU")
        torch.cpu.Stream.synchronize = lambda self: None
        torch.Tensor.pin_memory = lambda self, *_, **__: self
