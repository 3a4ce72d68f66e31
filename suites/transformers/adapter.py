"""Trains the workload with the transformers Trainer."""

from pathlib import Path
from typing import Any

import loading
import offers
import options
from events import Events, checkpoints_folder, evaluation
from job_trainer import JobTrainer
from models import LanguageModel, model_for
from observation import whole_weights, working_copies
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_utils import get_last_checkpoint

from trainmatrix_kit import Cell, Job, Layout, Offer, Reading, Trained
from trainmatrix_kit.loaders import Loaded
from trainmatrix_kit.pytorch import Samples


class TrainerAdapter:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._output = cell.scratch / "trainer-output"

    def offer(self, job: Job) -> Offer:
        return offers.offer(job, thorough=self._cell.thorough)

    def loader_offer(self, job: Job) -> Offer:
        return loading.offer(job)

    def load(self, job: Job) -> Loaded:
        return loading.load(job, self._output)

    def train(self, job: Job) -> Trained:
        model = model_for(job)
        given, changes = evaluation(job)
        if job.options.get("compute_loss_func"):
            given["compute_loss_func"] = model.loss
        checkpoint = job.resume_from and get_last_checkpoint(str(job.resume_from))
        if checkpoint and job.strategy == "deepspeed-zero2":
            changes |= self._resize(Path(checkpoint), job)
        output = checkpoints_folder(job) or self._output
        trainer = JobTrainer(job, model.outermost, Samples(job), output, given, **changes)
        events = Events(job, model, trainer)
        trainer.add_callback(events)
        if trainer.is_fsdp_enabled:
            # FSDP loads the optimizer's state for the tensors that are trainable then. DDP must wrap them first.
            trainer.after_optimizer = events.freeze
        try:
            trainer.train(resume_from_checkpoint=checkpoint)
        finally:
            # While the library knows of a config for ZeRO-3, it makes and saves every model differently.
            unset_hf_deepspeed_config()
        model.witness.observed |= _seen_at_work(job, trainer)
        history = trainer.history
        return Trained(
            evidence=history.evidence(model.witness),
            weights=whole_weights(trainer),
            replicated=working_copies(trainer),
            losses=history.losses,
            gradient_norms=history.gradient_norms if job.clip else [],
            loss_scales=history.loss_scales,
            learning_rates=history.learning_rates,
            samples=model.witness.samples,
            evaluations=events.evaluations,
        )

    def _resize(self, checkpoint: Path, job: Job) -> dict[str, Any]:
        from trainmatrix_kit.frameworks import deepspeed_universal

        shards = deepspeed_universal.latest(checkpoint)
        if not deepspeed_universal.is_needed(shards, job.devices):
            return {}
        self._cell.once(lambda: deepspeed_universal.convert(shards, checkpoint / "universal"))
        return {"deepspeed": {"checkpoint": {"load_universal": True}}}

    def layout(self, job: Job) -> Layout:
        if job.strategy.startswith("fsdp"):
            # Without resharding after the forward pass, parameters are still sharded between steps.
            offloaded = job.strategy == "fsdp-offload"
            return Layout(
                parameter_shards=job.devices,
                gradient_shards=job.devices,
                optimizer_shards=job.devices,
                parameters_offloaded=offloaded,
                optimizer_offloaded=offloaded,
            )
        if job.strategy == "deepspeed-zero2":
            return Layout(gradient_shards=job.devices, optimizer_shards=job.devices, reduces_each_micro_batch=True)
        return Layout()

    def read(self, job: Job) -> Reading:
        """Reshuffling is the work of the Trainer's loop, so two epochs are really trained."""
        model = LanguageModel(job)
        trainer = JobTrainer(job, model, Samples(job), self._output, max_steps=-1, num_train_epochs=2)
        trainer.train()
        seen = model.witness.samples
        predicted = trainer.predict(Samples(job, job.evaluation_samples)).predictions
        return Reading(
            epochs=[seen[: len(seen) // 2], seen[len(seen) // 2 :]], evaluated=job.workload.identify(predicted)
        )


def _seen_at_work(job: Job, trainer: JobTrainer) -> set[str]:
    tokens = sum(len(job.window(step)) for step in range(job.steps)) * job.workload.length
    stage = trainer.is_deepspeed_enabled and trainer.model_wrapped.zero_optimization_stage()
    seen = {
        options.TOKENS_SEEN: trainer.state.num_input_tokens_seen == tokens,
        options.SAVE_LIMIT: len(list(Path(trainer.args.output_dir).glob("checkpoint-*"))) == 1,
        **{trait: stage == number for number, trait in options.STAGES.items()},
    }
    return {trait.name for trait, at_work in seen.items() if at_work and job.has(trait)}
