"""Carries out a job's events in a training loop, by means that the adapter supplies."""

from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from trainmatrix_kit import traits
from trainmatrix_kit.job import Job
from trainmatrix_kit.pytorch.model import Transformer, loss_sum
from trainmatrix_kit.workloads import IGNORE


@dataclass(kw_only=True)
class Events:
    """Create it after the model is wrapped, since that freezes the tensors which the job unfreezes later."""

    job: Job
    model: Transformer
    #: Writes a checkpoint that a job can resume from. Its second argument is the number of steps taken.
    save: Callable[[Path, int], object]
    #: Takes the state dicts, such as the model's and the optimizer's, through the framework.
    read: Callable[[], Iterable[Sized | None]]
    #: From tokens on the CPU to logits, in the job's precision, or to None on a rank that has none.
    forward: Callable[[Tensor], Tensor | None]
    #: The outermost module, which is switched to evaluation mode and back.
    wrapped: nn.Module
    #: For `Trained.evaluations`.
    evaluations: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._train(self.job.unfrozen_after(), trainable=False)

    def before(self, step: int, micro_batch: int = 0) -> None:
        """Call it before each micro-batch, outside autocast and `no_sync`."""
        for event in self.job.events_before(step, micro_batch):
            if event.folder:
                self.save(event.folder, step)
            elif event.kind == "evaluate":
                self._evaluate()
            elif event.kind == "unfreeze":
                self._train(event.tensors, trainable=True)
            elif any(list(self.read())):
                self.model.witness.observed.add(traits.STATE_READ.name)

    def _train(self, names: Iterable[str], *, trainable: bool) -> None:
        for name in names:
            layer, _, attribute = name.rpartition(".")
            try:
                owner = self.model.get_submodule(layer)
            except AttributeError:
                continue  # Another pipeline stage has it.
            getattr(owner, attribute).requires_grad_(trainable)

    def _evaluate(self) -> None:
        batch = self.job.evaluation_batch()
        self.wrapped.eval()
        with torch.no_grad():
            logits = self.forward(torch.from_numpy(batch.tokens))
        self.wrapped.train()
        if logits is not None:
            labels = torch.from_numpy(batch.labels).to(logits.device)
            self.evaluations.append(float(loss_sum(logits, labels) / (labels != IGNORE).sum()))
