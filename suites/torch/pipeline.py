"""Pipeline parallelism with the 1F1B schedule. Each device is a stage, and more than four devices form replicas."""

import torch
import torch.distributed as dist
from strategies import Split, split_into
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from trainmatrix_kit import Layout, Step, pytorch

MOST_STAGES = 4
CHUNKS = 4


class Pipeline(Split):
    # This scaler tells every rank of an overflow. With the plain one, only the stage that overflowed would know.
    scaler_class = ShardedGradScaler
    # The state is flattened, so that each stage's optimizer settings are saved under their own names.
    state_options = StateDictOptions(flatten_optimizer_state_dict=True)

    @staticmethod
    def layout(devices: int) -> Layout:
        stages = min(devices, MOST_STAGES)
        return split_into(stages, replicas=devices // stages)

    def wrap(self) -> nn.Module:
        stages = self.job.devices // self.replicas
        self.mesh = pytorch.mesh(self.device.type, replica=self.replicas, stage=stages)
        index = self.mesh["stage"].get_local_rank()
        layers = list(self.model.layers())
        for position, name in enumerate(layers):
            if position * stages // len(layers) != index:
                self.model.set_submodule(name, nn.Identity())
        self.first, self.last = index == 0, index == stages - 1

        # Without the shapes, the stage finds them by a trial pass, which would draw from dropout's generator.
        workload = self.job.workload
        shape = (self.job.batch_size // self.replicas // CHUNKS, workload.length)
        hidden = torch.empty(*shape, workload.width, device=self.device, requires_grad=True)
        tokens = torch.empty(*shape, dtype=torch.long, device=self.device)
        logits = torch.empty(*shape, workload.vocabulary, dtype=self.dtype, device=self.device, requires_grad=True)
        stage = PipelineStage(
            self.model,
            index,
            stages,
            self.device,
            input_args=tokens if self.first else hidden,
            output_args=logits if self.last else hidden,
            group=self.mesh["stage"].get_group(),
        )
        self.schedule = Schedule1F1B(stage, CHUNKS, loss_fn=self._scaled_loss, scale_grads=False)
        return self.model

    def _scaled_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.scaler.scale(pytorch.loss_sum(logits, labels) / self.labels)

    def backward(self, step: Step, events: pytorch.Events) -> list[float]:
        self.labels = step.labels
        # A scaler is set up by its first use, and only the last stage has a loss to use it on.
        scale = self.scaler.scale(torch.ones((), device=self.device))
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
            for tensor in (total, *(parameter.grad for parameter in self.model.parameters())):
                dist.all_reduce(tensor, group=self.mesh["replica"].get_group())
        return [total.item()] if self.last else []

    def clip(self, limit: float) -> Tensor:
        parameters = list(self.model.parameters())
        square = nn.utils.get_total_norm([parameter.grad for parameter in parameters]).square()
        dist.all_reduce(square, group=self.mesh["stage"].get_group())
        nn.utils.clip_grads_with_norm_(parameters, limit, square.sqrt())
        return square.sqrt()
