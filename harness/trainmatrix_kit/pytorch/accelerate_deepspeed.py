"""ZeRO-2 through Accelerate's DeepSpeed plugin, as a strategy for `accelerate_loop`."""

import shutil
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate.utils import MODEL_NAME, DeepSpeedPlugin
from deepspeed.checkpoint import ds_to_universal

from trainmatrix_kit import pytorch
from trainmatrix_kit.adapter import Evidence, Layout
from trainmatrix_kit.pytorch import accelerate_cpu, deepspeed_engine
from trainmatrix_kit.pytorch.accelerate_loop import DataParallel
from trainmatrix_kit.workload import Weights


class Zero2(DataParallel):
    @staticmethod
    def layout(devices: int) -> Layout:
        return Layout(gradient_shards=devices, optimizer_shards=devices)

    @staticmethod
    def prepare_cpu(precision: str, announce: Callable[[str], None]) -> None:
        announce(accelerate_cpu.allow_deepspeed())
        deepspeed_engine.prepare_cpu(precision, announce)

    def settings(self) -> dict[str, Any]:
        config = {
            "train_batch_size": "auto",
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            # The engine clips, and `Accelerator.clip_grad_norm_` only reports the norm that it found.
            "gradient_clipping": self.job.clip or 0.0,
            # The default buckets take gigabytes, whatever the size of the model.
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 8192, "allgather_bucket_size": 8192},
            "checkpoint": {"load_universal": self._resized()},
            **deepspeed_engine.precision_config(self.job),
        }
        return {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config)}

    def watch(self, accelerator: Any, model: Any, optimizer: Any) -> None:
        self.accelerator, self.model = accelerator, model
        self.observer = deepspeed_engine.Observer(model)

    def _resized(self) -> bool:
        """ZeRO writes a file of optimizer state for each rank, which only as many ranks can read."""
        folder = self.job.resume_from
        return folder is not None and len(list(folder.glob(f"{MODEL_NAME}/*_optim_states.pt"))) != self.job.devices

    def load(self, folder: Path) -> None:
        if self._resized():
            saved, folder = folder, folder.with_name(f"{folder.name}-universal")
            with self.accelerator.main_process_first():
                if self.accelerator.is_main_process:
                    _make_universal(saved, folder)
        super().load(folder)

    def loss_scale(self) -> float:
        return deepspeed_engine.loss_scale(self.model)

    def weights(self) -> Weights:
        return deepspeed_engine.master_weights(self.model)

    def working_copies(self) -> Weights | None:
        return deepspeed_engine.working_copies(self.model)

    def evidence(self, model: pytorch.Transformer) -> Evidence:
        return self.observer.evidence(model.witness)


def _make_universal(saved: Path, converted: Path) -> None:
    """Accelerate's own files as they are, and the engine's through what `ds_to_universal.py` does."""
    shutil.copytree(saved, converted, ignore=shutil.ignore_patterns(MODEL_NAME))
    arguments = Namespace(
        input_folder=str(saved / MODEL_NAME),
        output_folder=str(converted / MODEL_NAME),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    ds_to_universal.main(arguments)
