"""What a Trainer logged, and what its model and optimizer really hold."""

import contextlib
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import Trainer, TrainerCallback

from trainmatrix_kit import Evidence, Holding
from trainmatrix_kit.pytorch import arrays, evidence, holding, optimizer_state
from trainmatrix_kit.pytorch.model import Witness
from trainmatrix_kit.workloads import Weights


class StepLog(TrainerCallback):
    """An entry in each list for each step that this Trainer took."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.losses: list[float] = []
        self.gradient_norms: list[float] = []
        self.learning_rates: list[float] = []
        self.loss_scales: list[float] = []
        #: What `training_step` returned on this rank in the current step.
        self.micro_batch_losses: list[Tensor] = []
        self._unlogged: list[float] = []
        self._gradients: Holding | None = None
        self._engine: Any = None
        self._total_loss = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self.trainer.is_deepspeed_enabled:
            from trainmatrix_kit.frameworks.deepspeed_engine import Observer

            self._engine = Observer(self.trainer.model_wrapped)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.learning_rates.append(float(self.trainer.optimizer.param_groups[0]["lr"]))

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._gradients = holding(parameter.grad for parameter in self.trainer.model.parameters())

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self.micro_batch_losses and state.global_step % args.logging_steps:
            own = sum(self.micro_batch_losses[1:], self.micro_batch_losses[0])
            self._unlogged.append(float(self.trainer.accelerator.gather(own.reshape(1)).mean()))
        self.micro_batch_losses.clear()
        if self._engine and args.fp16:
            from trainmatrix_kit.frameworks.deepspeed_engine import loss_scale

            self.loss_scales.append(loss_scale(self.trainer.model_wrapped))
        elif scaler := self.trainer.accelerator.scaler:
            self.loss_scales.append(scaler.get_scale())

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" not in logs:
            return
        # Before 5.0 the log has four decimals, too few for fp32. The Trainer's running total has the rest.
        exact, self._total_loss = self.trainer._total_loss_scalar - self._total_loss, self.trainer._total_loss_scalar
        # A log is the mean of the steps since the last one, so with the others it gives the loss of its own step.
        steps = len(self._unlogged) + 1
        total = exact if round(exact / steps, 4) == logs["loss"] else logs["loss"] * steps
        self.losses += [*self._unlogged, total - sum(self._unlogged)]
        self._unlogged.clear()
        if logs.get("grad_norm") is not None:
            self.gradient_norms.append(float(logs["grad_norm"]))

    def evidence(self, witness: Witness) -> Evidence:
        """All ranks must call this."""
        if self._engine:
            return self._engine.evidence(witness)
        return evidence(
            witness,
            parameters=holding(self.trainer.model.parameters()),
            optimizer=holding(optimizer_state(self.trainer.optimizer)),
            gradients=self._gradients,
        )


def whole_weights(trainer: Trainer) -> Weights:
    """The master weights, by their names in the model before it was wrapped. All ranks must call this."""
    if trainer.is_deepspeed_enabled:
        from trainmatrix_kit.frameworks.deepspeed_engine import master_weights

        return master_weights(trainer.model_wrapped, _named(trainer.model))
    model = trainer.model
    flattened = isinstance(model, FullyShardedDataParallel)
    with model.summon_full_params(model, writeback=False) if flattened else contextlib.nullcontext():
        # NCCL cannot gather shards that are offloaded.
        return arrays({name: own.to(trainer.args.device) for name, own in _named(model)})


def working_copies(trainer: Trainer) -> Weights | None:
    """DeepSpeed computes with other tensors than its master weights."""
    if not trainer.is_deepspeed_enabled:
        return None
    from trainmatrix_kit.frameworks import deepspeed_engine

    return deepspeed_engine.working_copies(trainer.model_wrapped, _named(trainer.model))


def _named(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [(plain_name(name), parameter) for name, parameter in model.named_parameters()]


def plain_name(name: str) -> str:
    """Without what FSDP, checkpointing, torch.compile and PEFT add."""
    parts = (part for part in name.split(".") if not part.endswith(("_wrapped_module", "_orig_mod")))
    return ".".join(parts).removeprefix("base_model.model.")
