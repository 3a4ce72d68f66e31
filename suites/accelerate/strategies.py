"""Accelerate's strategies. The loop that they share is the kit's, since the ray suite trains with it too."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import accelerate
import options
import torch
from accelerate.utils import OPTIMIZER_NAME, FullyShardedDataParallelPlugin, ProjectConfiguration
from torch.distributed.fsdp import FullyShardedDataParallel

from trainmatrix_kit import Evidence, Job, Layout, Offer, pytorch, traits
from trainmatrix_kit.frameworks import accelerate_cpu
from trainmatrix_kit.frameworks.accelerate_loop import DataParallel
from trainmatrix_kit.workloads import Weights


class Plain(DataParallel):
    """The kit's strategy, with automatic checkpoint naming and evidence of the options."""

    def settings(self) -> dict[str, Any]:
        if not self.job.has(options.AUTOMATIC_NAMING):
            return super().settings()
        first = next((event.folder for event in self.job.events if event.folder), self.job.save_to)
        folder = first.with_name(f"{first.name}-project") if first else self.job.resume_from
        # The numbers gain a digit, so the latest checkpoint is not the last by name.
        project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=2, iteration=9)
        return {**super().settings(), "project_config": project}

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.job.has(options.AUTOMATIC_NAMING):
            self.accelerator.wait_for_everyone()
            if self.accelerator.is_main_process:
                shutil.copytree(self.accelerator.project_dir, folder, dirs_exist_ok=True)
            self.accelerator.wait_for_everyone()

    def load(self, folder: Path) -> None:
        if self.job.has(options.AUTOMATIC_NAMING):
            self.accelerator.load_state()
        else:
            super().load(folder)

    def evidence(self, model: pytorch.Transformer) -> Evidence:
        signs = options.SIGNS.items()
        model.witness.observed.update(trait.name for trait, sign in signs if self.job.has(trait) and sign(self.model))
        return super().evidence(model)


class Sharded(Plain):
    #: The plugin's arguments that select a version of FSDP.
    version: ClassVar[Mapping[str, object]]

    @staticmethod
    def layout(devices: int) -> Layout:
        return Layout(parameter_shards=devices, gradient_shards=devices, optimizer_shards=devices)

    @staticmethod
    def prepare_cpu(precision: str, announce: Callable[[str], None]) -> None:
        announce(accelerate_cpu.allow_fsdp())
        DataParallel.prepare_cpu(precision, announce)

    def settings(self) -> dict[str, Any]:
        policy = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["Block"]}
        plugin: dict[str, Any] = {**policy, **self.version, **self.job.options.get("fsdp", {})}
        return {**super().settings(), "fsdp_plugin": FullyShardedDataParallelPlugin(**plugin)}

    def weights(self) -> Weights:
        named = self.model.named_parameters()
        return pytorch.arrays((name.replace("_checkpoint_wrapped_module.", ""), value) for name, value in named)


class Fsdp(Sharded):
    """Its checkpoints are whole, as is the default for this version."""

    # Only with the original parameters can an optimizer be prepared together with its model.
    version: ClassVar = {"use_orig_params": True}

    @staticmethod
    def offer(job: Job) -> Offer:
        common = Sharded.offer(job)
        if job.precision != "fp16":
            return common
        # The sharded scaler unscales with a flag of a shape that fused Adam raises at, on the ranks with gradients.
        return replace(common, conflicts=[*common.conflicts, [traits.FUSED_OPTIMIZER, traits.CLIPPING]])

    def save(self, folder: Path) -> None:
        if not self.job.has(options.SHARDED_STATE):
            self._require_whole_weights()
        super().save(folder)

    def load(self, folder: Path) -> None:
        self._require_two_moments(folder)
        super().load(folder)

    def state_dicts(self) -> list[Any]:
        self._require_whole_weights()
        return super().state_dicts()

    def _require_two_moments(self, folder: Path) -> None:
        """Report this cause of a wrong resume in its own words, so that its known issue matches no other failure."""
        for file in folder.rglob(f"{OPTIMIZER_NAME}.bin"):
            states = [state for state in torch.load(file, map_location="cpu")["state"].values() if "exp_avg" in state]
            if any(state["exp_avg"].any() and torch.equal(state["exp_avg"], state["exp_avg_sq"]) for state in states):
                raise RuntimeError("in the saved optimizer state, exp_avg equals exp_avg_sq")

    def _require_whole_weights(self) -> None:
        """Some torch releases free the weights that saving then reads. Fail the check here, before a rank crashes."""
        if self.job.accelerator != "cpu" or self.job.devices == 1 or self.job.has(options.NO_SHARD):
            return
        with FullyShardedDataParallel.summon_full_params(self.model, writeback=False, offload_to_cpu=True):
            freed = any(not parameter.untyped_storage().size() for parameter in self.model.parameters())
        if freed:
            raise RuntimeError("FSDP freed the whole weights when it moved them to the CPU, so saving them would crash")

    def weights(self) -> Weights:
        with FullyShardedDataParallel.summon_full_params(self.model, writeback=False):
            return super().weights()


class Fsdp2(Sharded):
    """Its checkpoints are sharded, as is the default for this version."""

    version: ClassVar = {"fsdp_version": 2, "reshard_after_forward": True}

    @staticmethod
    def offer(job: Job) -> Offer:
        common = Sharded.offer(job)
        hangs = (
            "as Accelerate sets it up, FSDP 2 reduces only the gradients that a rank has, and ranks fall out of step"
        )
        # torch has no fused SGD for sharded tensors, and says so.
        fused = replace(traits.FUSED_OPTIMIZER, needs=[traits.ADAMW])
        offered = [fused if trait == fused else trait for trait in common.traits]
        return replace(common, traits=offered, declined={**common.declined, traits.UNUSED_ON_RANKS: hangs})

    def settings(self) -> dict[str, Any]:
        if not self.job.has(options.REPLICATED):
            return super().settings()
        mesh = accelerate.ParallelismConfig(dp_replicate_size=2, dp_shard_size=self.job.devices // 2)
        return {**super().settings(), "parallelism_config": mesh}


def strategy_named(name: str) -> type[DataParallel]:
    if name == "deepspeed-zero2":
        # Imported here, so that the other strategies run where DeepSpeed is not installed.
        from trainmatrix_kit.frameworks.accelerate_deepspeed import Zero2

        return Zero2
    return {"single": Plain, "ddp": Plain, "fsdp": Fsdp, "fsdp2": Fsdp2}[name]
