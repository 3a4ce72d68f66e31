"""The workload as the Trainer takes it: a plain module or a `PreTrainedModel`, with or without PEFT around it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from trainmatrix_kit import Job
from trainmatrix_kit.pytorch import Transformer, loss_sum
from trainmatrix_kit.workloads import IGNORE

Outputs = dict[str, Tensor]


class LanguageModel(Transformer):
    """The workload, with its loss computed as the Trainer's docs ask of a model that takes loss arguments."""

    _no_split_modules: Any = ("Block",)
    main_input_name = "tokens"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    @property
    def outermost(self) -> nn.Module:
        """What the Trainer is given."""
        return self._peft[0] if self.job.workload.lora_rank else self

    def add_lora(self, config: Any) -> None:
        import peft

        # In a list, because as an attribute it would become a submodule of its own submodule.
        self._peft: list[Any] = [peft.get_peft_model(self, config)]
        # Rendering a README for each save would take a fifth of the job's time.
        self._peft[0].create_or_update_model_card = lambda _: None

    def forward(self, tokens: Tensor, labels: Tensor | None = None, **loss_kwargs: Any) -> Outputs:
        # 4.46 looks for the name `loss_kwargs`, and earlier releases pass no count.
        return self._outputs(tokens, labels, loss_kwargs.get("num_items_in_batch"))

    @torch.compiler.disable
    def _outputs(self, tokens: Tensor, labels: Tensor | None, count: Any) -> Outputs:
        """`torch_compile` wraps the model and leaves this alone, as the witness would keep breaking its graphs."""
        logits = super().forward(tokens)
        if labels is None:
            return {"logits": logits, "tokens": tokens}
        further = {"logits": logits} if self.job.options.get("compute_metrics") else {}
        return {"loss": self.loss({"logits": logits, "tokens": tokens}, labels, count), **further, "tokens": tokens}

    def loss(self, outputs: Outputs, labels: Tensor, num_items_in_batch: Any = None) -> Tensor:
        """It also serves as `compute_loss_func`."""
        count = num_items_in_batch or (labels != IGNORE).sum()
        loss = loss_sum(outputs["logits"], labels) / count
        return loss * self._weight(outputs["tokens"]) if self.training else loss

    def _weight(self, tokens: Tensor) -> float:
        """Under two options the Trainer promises a mean of means. This weight makes that the mean over all labels."""
        job = self.job
        each_batch = job.options.get("no_loss_arguments") and not job.options.get("compute_loss_func")
        if not each_batch and job.options.get("arguments", {}).get("average_tokens_across_devices", True):
            return 1.0
        step, place = divmod(job.workload.identify(tokens.cpu().numpy())[0], job.batch_size * job.accumulation)
        share = job.batch_size // job.devices
        counts = (job.dataset().labels[job.window(step)] != IGNORE).reshape(-1, job.devices, share * tokens.shape[1])
        batch, rank = divmod(place // share, job.devices)
        return float((counts[batch, rank] if each_batch else counts[:, rank]).mean() / counts.mean())


class WorkloadConfig(PretrainedConfig):
    model_type = "trainmatrix"


class _Configured(PreTrainedModel):
    """Supplies the config, which `Transformer` does not pass to its base class."""

    config_class = WorkloadConfig

    def __init__(self) -> None:
        super().__init__(WorkloadConfig())


class Pretrained(LanguageModel, _Configured):
    """The library ties its weights, checkpoints its activations and saves it."""

    supports_gradient_checkpointing = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.gradient_checkpointing = False
        self.config.hidden_size = job.workload.width
        self.config.tie_word_embeddings = bool(job.workload.aliases)
        self._tied_weights_keys = job.workload.aliases or None
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """It has the job's."""

    def get_input_embeddings(self) -> nn.Module:
        return self.embed.tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.head.out

    def _outputs(self, tokens: Tensor, labels: Tensor | None, count: Any) -> Outputs:
        checkpoint = self._gradient_checkpointing_func if self.gradient_checkpointing and self.training else None
        for module in self.blocks.modules():
            if "checkpoint" in vars(module):
                module.checkpoint = checkpoint
        return super()._outputs(tokens, labels, count)


class WithoutLossArguments(LanguageModel):
    def forward(self, tokens: Tensor, labels: Tensor | None = None) -> Outputs:  # type: ignore[override]
        return self._outputs(tokens, labels, None)


class PretrainedWithoutLossArguments(WithoutLossArguments, Pretrained):
    pass


def model_for(job: Job) -> LanguageModel:
    kinds = (
        (Pretrained, PretrainedWithoutLossArguments)
        if job.options.get("pretrained")
        else (LanguageModel, WithoutLossArguments)
    )
    model = kinds[bool(job.options.get("no_loss_arguments"))](job)
    if job.workload.lora_rank and job.options.get("reentrant"):
        # PEFT's docs ask for it: a reentrant checkpoint whose input needs no gradient gives none to its weights.
        model.enable_input_require_grads()
    return model
