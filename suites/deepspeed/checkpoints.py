"""Saving and loading an engine, through a universal checkpoint where the number of devices changes."""

from pathlib import Path

import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from trainmatrix_kit.frameworks import deepspeed_universal
from trainmatrix_kit.frameworks.deepspeed_engine import Engine


def save(engine: Engine, folder: Path) -> None:
    # DeepSpeed saves no random state, and under most strategies keeps only one replica's client state.
    random_states = [None] * dist.get_world_size()
    dist.all_gather_object(random_states, get_accelerator().get_rng_state())
    engine.save_checkpoint(str(folder), client_state={"random_states": random_states})


def needs_conversion(folder: Path, devices: int) -> bool:
    return deepspeed_universal.is_needed(deepspeed_universal.latest(folder), devices)


def convert(folder: Path) -> None:
    """If rank 0 cannot convert it, every rank raises, so that all can go on to another job."""
    errors: list[Exception | None] = [None]
    if dist.get_rank() == 0:
        try:
            deepspeed_universal.convert(deepspeed_universal.latest(folder), folder / "universal")
        except Exception as error:
            errors = [error]
    sent = list(errors)
    dist.broadcast_object_list(sent)
    if failure := errors[0] or sent[0]:
        raise failure


def load(engine: Engine, folder: Path) -> None:
    path, client_state = engine.load_checkpoint(str(folder))
    if path is None:
        raise FileNotFoundError(f"DeepSpeed found no checkpoint in {folder}")
    if dist.get_rank() < len(states := client_state["random_states"]):
        get_accelerator().set_rng_state(states[dist.get_rank()])
