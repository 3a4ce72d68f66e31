"""The weights as DeepSpeed's two ways of consolidating them write them."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import options
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import Tensor

from trainmatrix_kit.exchange import SHARED_SCRATCH
from trainmatrix_kit.frameworks.deepspeed_engine import Engine
from trainmatrix_kit.job import Job
from trainmatrix_kit.pytorch import arrays
from trainmatrix_kit.workloads import Weights


def _shared_parent() -> str | None:
    """Across nodes, the cell's folder that all see. Extra ranks may be the first to use theirs."""
    if folder := os.environ.get(SHARED_SCRATCH):
        os.makedirs(folder, exist_ok=True)
    return folder or None


@contextmanager
def _shared_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=_shared_parent()) as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        yield Path(folders[0])
        dist.barrier()


def saved_16bit(engine: Engine) -> dict[str, Tensor]:
    with _shared_folder() as folder:
        engine.save_16bit_model(str(folder), "model.bin")
        dist.barrier()
        return torch.load(folder / "model.bin", map_location="cpu", weights_only=True)


def _consolidated(engine: Engine) -> dict[str, Tensor]:
    with _shared_folder() as folder:
        engine.save_checkpoint(str(folder))
        # Older releases write the file `latest` after their last barrier.
        dist.barrier()
        return get_fp32_state_dict_from_zero_checkpoint(str(folder))


def as_exported(engine: Engine, job: Job, masters: Weights) -> Weights:
    """The masters, but with the export's value wherever that is not the master in the export's precision."""
    weights, aliases = dict(masters), job.workload.aliases
    for trait, export in ((options.TO_FP32, _consolidated), (options.SAVE_16BIT, saved_16bit)):
        if job.has(trait):
            exported = export(engine)
            for key in (*masters, *aliases):
                name = aliases.get(key, key)
                if key not in exported:
                    weights.pop(name, None)
                elif not torch.equal(exported[key], torch.from_numpy(masters[name]).to(exported[key].dtype)):
                    weights |= arrays({name: exported[key]})
    return weights
