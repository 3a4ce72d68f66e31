"""A worker's checkpoints, which go through `ray.train.report` and Ray's storage."""

import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import options
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist

from trainmatrix_kit import Job, pytorch, traits
from trainmatrix_kit.pytorch.model import Witness


@dataclass
class Checkpoints:
    job: Job
    #: The objects that have a state dict.
    parts: dict[str, Any]
    witness: Witness
    #: For each folder that is still to be filled, this worker's files, which Ray may be uploading.
    _uploading: dict[Path, Path] = field(default_factory=dict)

    def save(self, folder: Path, step: int) -> None:
        """Each worker reports its own files. What Ray has stored of them all is then copied to `folder`."""
        rank, own = ray.train.get_context().get_world_rank(), Path(tempfile.mkdtemp())
        if rank == 0:
            torch.save(
                {"step": step} | {name: part.state_dict() for name, part in self.parts.items()}, own / "state.pt"
            )
        torch.save(pytorch.random_state(ray.train.torch.get_device()), own / f"random-{rank}.pt")
        checkpoint = None if rank and self.job.has(options.FROM_RANK_0) else ray.train.Checkpoint.from_directory(own)
        metrics = {"step": step, "folder": str(folder)}
        named = {"checkpoint_dir_name": folder.name} if self.job.has(options.NAMED) else {}
        if self.job.has(traits.ASYNCHRONOUS_SAVES):
            mode = ray.train.CheckpointUploadMode.ASYNC
            ray.train.report(metrics, checkpoint=checkpoint, checkpoint_upload_mode=mode, **named)
            self._uploading[folder] = own
            return
        ray.train.report(metrics, checkpoint=checkpoint, **named)
        shutil.rmtree(own)
        dist.barrier()
        if rank == 0:
            ray.train.get_checkpoint().to_directory(folder)

    def finish(self) -> None:
        """Wait for the asynchronous saves."""
        if not self._uploading:
            return
        stored = {one.metrics["folder"]: one.checkpoint for one in ray.train.get_all_reported_checkpoints()}
        for folder, own in self._uploading.items():
            if ray.train.get_context().get_world_rank() == 0:
                stored[str(folder)].to_directory(folder)
            # Only after an asynchronous upload does Ray delete the worker's files.
            if not own.exists():
                self.witness.observed.add(traits.ASYNCHRONOUS_SAVES.name)
            shutil.rmtree(own, ignore_errors=True)

    def load(self, folder: Path) -> int:
        """Returns the number of steps that were taken. A worker that has no saved random state keeps its own."""
        with ray.train.Checkpoint.from_directory(folder).as_directory() as stored:
            state = torch.load(Path(stored, "state.pt"), map_location="cpu")
            random = Path(stored, f"random-{ray.train.get_context().get_world_rank()}.pt")
            if random.exists():
                pytorch.set_random_state(ray.train.torch.get_device(), torch.load(random))
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        return int(state["step"])
