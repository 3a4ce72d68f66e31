"""Pipeline parallelism, by default with 1F1B. Each device is a stage, and more than four devices form replicas."""

import inspect
from typing import ClassVar

import options
import torch
import torch.distributed as dist
from strategies import Split, split_into
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from trainmatrix_kit import Layout, Step, pytorch

MOST_STAGES = 4
CHUNKS = 4


class Pipeline(Split):
    # This scaler tells every rank of an overflow. With the plain one, only the stage that overflowed would know.
    scaler_class = ShardedGradScaler
    # The state is flattened, so that each stage's optimizer settings are saved under their own names.
    state_options: ClassVar[dict[str, bool]] = {"flatten_optimizer_state_dict": True}
    #: The number of labels in the current step.
    labels = 1

    @staticmethod
    def layout(devices: int) -> Layout:
        stages = min(devices, MOST_STAGES)
        return split_into(stages, replicas=devices // stages)

    def wrap(self) -> nn.Module:
        ranks = self.job.devices // self.replicas
        self.mesh = pytorch.mesh(self.device.type, replica=self.replicas, stage=ranks)
        own = self.mesh["stage"].get_local_rank()
        self.first, self.last = own == 0, own == ranks - 1
        kind = getattr(pipelining, self.job.options.get("pipeline", "Schedule1F1B"))
        interleaves = issubclass(kind, pipelining.schedules.PipelineScheduleMulti)
        count = 2 * ranks if interleaves else ranks

        layers, parts = self.model.layers(), {index: nn.Sequential() for index in range(own, count, ranks)}
        for position, (name, layer) in enumerate(layers.items()):
            if (index := position * count // len(layers)) in parts:
                parts[index].extend([layer] * (2 if self.job.workload.repeats_block and name == "blocks.0" else 1))
            else:
                owner, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(owner), attribute, nn.Identity())
        stages = [self._stage(part, index, count) for index, part in parts.items()]
        scales = {"scale_grads": self.job.has(options.SCALE_GRADS)} if can_scale() else {}
        self.schedule = kind(stages if interleaves else stages[0], CHUNKS, loss_fn=self._scaled_loss, **scales)
        self.divisor = CHUNKS if self.job.has(options.SCALE_GRADS) else 1
        return self.model

    def _stage(self, part: nn.Module, index: int, count: int) -> pipelining.PipelineStage:
        # Without the shapes, the stage finds them by a trial pass, which would draw from dropout's generator.
        workload = self.job.workload
        shape = (self.job.batch_size // self.replicas // CHUNKS, workload.length)
        hidden = torch.empty(*shape, workload.width, device=self.device, requires_grad=True)
        tokens = torch.empty(*shape, dtype=torch.long, device=self.device)
        logits = torch.empty(*shape, workload.vocabulary, dtype=self.dtype, device=self.device, requires_grad=True)
        return pipelining.PipelineStage(
            part,
            index,
            count,
            self.device,
            input_args=tokens if index == 0 else hidden,
            output_args=logits if index == count - 1 else hidden,
            group=self.mesh["stage"].get_group(),
        )

    def _scaled_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.scaler.scale(pytorch.loss_sum(logits, labels) / self.labels * self.divisor)

    def logits(self, tokens: Tensor) -> Tensor | None:
        # The stages take batches of one size only. The schedule wants a target, and the loss is dropped.
        with self.autocast():
            outputs = [
                self.schedule.eval(*([part] if self.first else []), target=part if self.last else None)
                for part in tokens.to(self.device).split(self.job.batch_size // self.replicas)
            ]
        return torch.cat(outputs) if self.last else None

    def backward(self, step: Step, events: pytorch.Events) -> list[float]:
        self.labels = step.labels
        # A scaler is set up by its first use, and only the last stage has a loss to use it on.
        scale = self.scaler.scale(torch.ones((), device=self.device)) * self.divisor
        total = torch.zeros((), device=self.device)
        for position, batch in enumerate(step.batches):
            events.before(step.index, position)
            tokens, labels = (torch.from_numpy(array).to(self.device) for array in (batch.tokens, batch.labels))
            losses: list[Tensor] = []
            with self.autocast():
                self.schedule.step(
                    *([tokens] if self.first else []), target=labels if self.last else None, losses=losses
                )
            total += sum(loss.detach() for loss in losses) / scale
        if self.replicas > 1:
            self._sum_over_replicas(total)
        return [total.item()] if self.last else []

    def _sum_over_replicas(self, loss: Tensor) -> None:
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        for parameter in trained:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        for tensor in (loss, *(parameter.grad for parameter in trained)):
            dist.all_reduce(tensor, group=self.mesh["replica"].get_group())

    def clip(self, limit: float) -> Tensor:
        parameters = [parameter for parameter in self.model.parameters() if parameter.grad is not None]
        square = nn.utils.get_total_norm([parameter.grad for parameter in parameters]).square()
        dist.all_reduce(square, group=self.mesh["stage"].get_group())
        nn.utils.clip_grads_with_norm_(parameters, limit, square.sqrt())
        return square.sqrt()


def can_scale() -> bool:
    return "scale_grads" in inspect.signature(pipelining.Schedule1F1B).parameters
