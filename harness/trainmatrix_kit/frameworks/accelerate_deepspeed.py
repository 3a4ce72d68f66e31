"""ZeRO-2 through Accelerate's DeepSpeed plugin, as a strategy for `accelerate_loop`.

The job's option `deepspeed` is merged into the configuration, which may then have an optimizer and a scheduler.
"""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import MODEL_NAME, DeepSpeedPlugin, DummyOptim, DummyScheduler
from torch import nn

from trainmatrix_kit import pytorch, traits
from trainmatrix_kit.adapter import Evidence, Layout
from trainmatrix_kit.frameworks import accelerate_cpu, deepspeed_engine, deepspeed_universal
from trainmatrix_kit.frameworks.accelerate_loop import DataParallel
from trainmatrix_kit.job import Job
from trainmatrix_kit.traits import Offer
from trainmatrix_kit.workloads import Weights


class Zero2(DataParallel):
    @staticmethod
    def layout(devices: int) -> Layout:
        return Layout(gradient_shards=devices, optimizer_shards=devices, reduces_each_micro_batch=True)

    @staticmethod
    def offer(job: Job) -> Offer:
        common = DataParallel.offer(job)
        crashes = (
            "ZeRO-2 fills its buckets with the gradients that a rank has, so the ranks' collectives would not match"
        )
        # The converter to universal checkpoints knows only Adam's state, and leaves frozen tensors out.
        growing = replace(
            traits.MORE_DEVICES, needs=[traits.RESUME, traits.ADAMW], excludes=[traits.FROZEN, traits.LORA]
        )
        return Offer(
            traits=[growing if trait == growing else trait for trait in common.traits],
            declined={**common.declined, **({traits.UNUSED_ON_RANKS: crashes} if job.devices > 1 else {})},
            # ZeRO fixes what it trains at the start. A tensor that is frozen later gets zero gradients, and decays.
            conflicts=[*common.conflicts, [traits.UNFROZEN, traits.ADAMW]],
            suspects=[[traits.GROWING_SCALE]],
        )

    @staticmethod
    def prepare_cpu(precision: str, announce: Callable[[str], None]) -> None:
        announce(accelerate_cpu.allow_deepspeed())
        deepspeed_engine.prepare_cpu(precision, announce)

    def settings(self) -> dict[str, Any]:
        config = {
            # The engine clips, and `Accelerator.clip_grad_norm_` only reports the norm that it found.
            "gradient_clipping": self.job.clip or 0.0,
            "checkpoint": {"load_universal": self._resized()},
            **deepspeed_engine.plugin_config(self.job),
        }
        config = traits.merged(config, self.job.options.get("deepspeed", {}))
        return {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config)}

    def optimizer_and_scheduler(self, accelerator: Any, model: nn.Module) -> tuple[Any, Any]:
        job, config = self.job, self.job.options.get("deepspeed", {})
        if "optimizer" not in config:
            return super().optimizer_and_scheduler(accelerator, model)
        _, settings = pytorch.optimizer_settings(job)
        optimizer = DummyOptim(pytorch.parameter_groups(job, model.named_parameters()), **settings)
        if "scheduler" in config:
            return optimizer, DummyScheduler(optimizer, **job.options.get("DummyScheduler", {}))
        return optimizer, DummyScheduler(optimizer, lr_scheduler_callable=partial(pytorch.schedule_for, job))

    def watch(self, accelerator: Any, model: Any, optimizer: Any) -> None:
        self.accelerator, self.model, self.optimizer = accelerator, model, optimizer
        self.observer = deepspeed_engine.Observer(model)

    def _resized(self) -> bool:
        folder = self.job.resume_from
        return folder is not None and deepspeed_universal.is_needed(folder / MODEL_NAME, self.job.devices)

    def load(self, folder: Path) -> None:
        if self._resized():
            saved, folder = folder, folder.with_name(f"{folder.name}-universal")
            with self.accelerator.main_process_first():
                if self.accelerator.is_main_process:
                    shutil.copytree(saved, folder, ignore=shutil.ignore_patterns(MODEL_NAME))
                    deepspeed_universal.convert(saved / MODEL_NAME, folder / MODEL_NAME)
        super().load(folder)

    def loss_scale(self) -> float:
        return deepspeed_engine.loss_scale(self.model)

    def weights(self) -> Weights:
        return deepspeed_engine.master_weights(self.model)

    def working_copies(self) -> Weights | None:
        return deepspeed_engine.working_copies(self.model)

    def evidence(self, model: pytorch.Transformer) -> Evidence:
        return self.observer.evidence(model.witness)
