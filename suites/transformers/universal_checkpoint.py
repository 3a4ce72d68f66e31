"""What the Trainer's docs ask for before a DeepSpeed checkpoint is resumed on another number of devices."""

from argparse import Namespace
from pathlib import Path

from deepspeed.checkpoint import ds_to_universal


def is_needed(checkpoint: Path, devices: int) -> bool:
    """ZeRO writes a file of optimizer state for each rank, which only as many ranks can read."""
    return len(list(_shards(checkpoint).glob("*_optim_states.pt"))) != devices


def convert(checkpoint: Path) -> None:
    """What `ds_to_universal.py` does, without the start of another interpreter."""
    arguments = Namespace(
        input_folder=str(_shards(checkpoint)),
        output_folder=str(checkpoint / "universal"),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    ds_to_universal.main(arguments)


def _shards(checkpoint: Path) -> Path:
    return checkpoint / (checkpoint / "latest").read_text().strip()
