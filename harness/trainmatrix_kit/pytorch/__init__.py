"""The workload as a torch module, and ways to observe it, for every adapter whose framework is built on torch."""

from trainmatrix_kit.pytorch.events import Events
from trainmatrix_kit.pytorch.loading import loaded_batch, loader_arguments
from trainmatrix_kit.pytorch.model import Block, Transformer, loss_sum
from trainmatrix_kit.pytorch.observe import arrays, evidence, holding, optimizer_state, whole
from trainmatrix_kit.pytorch.setup import (
    DTYPES,
    Samples,
    await_rendezvous,
    ddp_settings,
    device_of,
    join_ranks,
    memory_for,
    mesh,
    optimizer_for,
    optimizer_settings,
    parameter_groups,
    random_state,
    schedule_for,
    seed,
    set_random_state,
    start_scaler,
)

__all__ = [
    "DTYPES",
    "Block",
    "Events",
    "Samples",
    "Transformer",
    "arrays",
    "await_rendezvous",
    "ddp_settings",
    "device_of",
    "evidence",
    "holding",
    "join_ranks",
    "loaded_batch",
    "loader_arguments",
    "loss_sum",
    "memory_for",
    "mesh",
    "optimizer_for",
    "optimizer_settings",
    "optimizer_state",
    "parameter_groups",
    "random_state",
    "schedule_for",
    "seed",
    "set_random_state",
    "start_scaler",
    "whole",
]
