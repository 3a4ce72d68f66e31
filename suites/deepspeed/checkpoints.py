"""Saving and loading an engine, through a universal checkpoint where the number of devices changes."""

from argparse import Namespace
from pathlib import Path

import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.checkpoint import ds_to_universal

from trainmatrix_kit.pytorch.deepspeed_engine import Engine


def save(engine: Engine, folder: Path) -> None:
    # DeepSpeed leaves random states to its user, and under most strategies keeps only one replica's client state.
    random_states = [None] * dist.get_world_size()
    dist.all_gather_object(random_states, get_accelerator().get_rng_state())
    engine.save_checkpoint(str(folder), client_state={"random_states": random_states})


def needs_conversion(folder: Path, devices: int) -> bool:
    """ZeRO writes a file of optimizer state for each rank, which only as many ranks can read."""
    return len(list(_latest(folder).glob("*_optim_states.pt"))) not in (0, devices)


def convert(folder: Path) -> None:
    """What `ds_to_universal.py` does, without the start of another interpreter."""
    if dist.get_rank() == 0:
        arguments = Namespace(
            input_folder=str(_latest(folder)),
            output_folder=str(folder / "universal"),
            num_extract_workers=1,
            num_merge_workers=1,
            keep_temp_folder=False,
            strict=True,
            inject_missing_state=True,
        )
        ds_to_universal.main(arguments)
    dist.barrier()


def load(engine: Engine, folder: Path) -> None:
    path, client_state = engine.load_checkpoint(str(folder))
    if path is None:
        raise FileNotFoundError(f"DeepSpeed found no checkpoint in {folder}")
    get_accelerator().set_rng_state(client_state["random_states"][dist.get_rank()])


def _latest(folder: Path) -> Path:
    return folder / (folder / "latest").read_text().strip()
