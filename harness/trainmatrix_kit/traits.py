"""Traits: the ways in which real training differs from the standard job, and an adapter's offer of them."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trainmatrix_kit.job import AdamW, Event, Job, Sgd
from trainmatrix_kit.workloads import Workload

#: A job that resumes does so from the checkpoint that was saved after this many steps.
RESUME_STEP = 2


def _unchanged(job: Job) -> Job:
    return job


@dataclass(frozen=True)
class Trait:
    """A trait is known by its name, which must read well after "fails only with"."""

    name: str
    #: Changes the fields of the job, and with them the reference. An option that must change nothing needs none.
    change: Callable[[Job], Job] = field(default=_unchanged, compare=False, repr=False)
    #: What the adapter finds in `Job.options`. Tables of the same name are merged.
    options: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    #: The traits that every job with this one has too.
    needs: Sequence["Trait"] = field(default=(), compare=False, repr=False)
    #: The traits that no job with this one has.
    excludes: Collection["Trait"] = field(default=(), compare=False, repr=False)
    #: If given, the only precisions in which it means anything.
    precisions: Collection[str] = field(default=(), compare=False, repr=False)
    #: If true, some rank's `Evidence.observed` must hold the name.
    observable: bool = field(default=False, compare=False, repr=False)
    #: If true it takes seconds. One job has it, and on CPU only in fp32 on up to two devices, unless `--thorough`.
    costly: bool = field(default=False, compare=False, repr=False)
    #: If given, it takes a good part of a job's time. Without `--thorough`, only so many jobs of an fp32 cell have it,
    #: and those in which an untried trait needs it. Cells of other precisions give it fewer.
    ration: int | None = field(default=None, compare=False, repr=False)
    #: If true it is a way to checkpoint activations, so some rank must observe `CHECKPOINTING`.
    #: `test_recomputation` also tries it with dropout.
    recomputes: bool = field(default=False, compare=False, repr=False)
    #: If true, its ranks write files for each other, so across nodes it is tried only with a shared folder.
    saves: bool = field(default=False, compare=False, repr=False)

    def with_needs(self) -> set["Trait"]:
        return {self}.union(*(other.with_needs() for other in self.needs))


@dataclass(frozen=True, kw_only=True)
class Offer:
    """The traits that an adapter honours in one cell."""

    #: Their changes are applied in this order.
    traits: Sequence[Trait]
    #: Traits that are not tried although they may be listed, each with the reason for the report.
    declined: Mapping[Trait, str] = field(default_factory=dict)
    #: Sets of traits that the framework does not allow together.
    conflicts: Sequence[Collection[Trait]] = ()
    #: Sets that are tried first, alone. Listing a known issue here saves the search for it.
    suspects: Sequence[Collection[Trait]] = ()

    def why_not(self, trait: Trait) -> str | None:
        return self.declined.get(trait) or (None if trait in self.traits else "the adapter does not offer it")

    def only(self, *traits: Trait) -> "Offer":
        declined = {trait: reason for trait, reason in self.declined.items() if trait in traits}
        return replace(self, traits=[trait for trait in self.traits if trait in traits], declined=declined)

    def around(self, *traits: Trait) -> "Offer":
        """Only these, and what they need as this adapter offers them."""
        return self.only(*traits, *(needed for one in self.traits if one in traits for needed in one.with_needs()))

    def without(self, *traits: Trait) -> "Offer":
        return self.only(*(trait for trait in (*self.traits, *self.declined) if trait not in traits))


def with_traits(job: Job, traits: Iterable[Trait]) -> Job:
    for trait in traits:
        job = replace(trait.change(job), traits=(*job.traits, trait.name), options=merged(job.options, trait.options))
    return job


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy of the tables of both. Where both have a value that is no table, the second's counts."""

    def table(value: Any) -> Mapping[str, Any]:
        return value if isinstance(value, Mapping) else {}

    return {
        key: merged(table(first.get(key)), table(second.get(key))) if isinstance(value, Mapping) else value
        for key, value in {**first, **second}.items()
    }


def setting(**fields: Any) -> Callable[[Job], Job]:
    """A trait's `change` that sets fields of the job, as `Job.scaled` does."""
    return lambda job: job.scaled(**fields)


def _model(**fields: Any) -> Callable[[Job], Job]:
    return lambda job: replace(job, workload=replace(job.workload, **fields))


def _events(*events: Event) -> Callable[[Job], Job]:
    return lambda job: replace(job, events=job.events + events)


def _last_mlp(job: Job) -> str:
    return f"blocks.{job.workload.blocks - 1}.mlp"


def _unfreeze(job: Job) -> Job:
    names = (f"{_last_mlp(job)}.up.weight", f"{_last_mlp(job)}.up.bias")
    return _events(Event("unfreeze", RESUME_STEP, tensors=names))(job)


def _clip(job: Job) -> Job:
    """The limit is below the norm of every workload's gradient, so that it binds."""
    # Labels are random, so the norm falls with the root of the batch's size.
    return replace(job, clip=0.2 / math.sqrt(job.scale))


def _overflow(job: Job) -> Job:
    """The sample is in the second step, and under accumulation the last of its first micro-batch."""
    # The rate is constant, as frameworks differ on whether a skipped step counts for the schedule.
    return replace(job, overflowing_sample=24 * job.scale - 1, lr_decay=0.0)


def _branch(*, in_second_step: bool) -> Callable[[Job], Job]:
    """One sample of a step takes the branch: in the first micro-batch, and in the second step in the last."""

    def change(job: Job) -> Job:
        third_step = 32 * job.scale
        return _model(branch_samples=(0, *[third_step - 1] * in_second_step, third_step + 1))(job)

    return change


# Training

ADAMW = Trait("AdamW", setting(optimizer=AdamW()))
GROUPS = Trait("two parameter groups", setting(second_group=0.5))
ACCUMULATION = Trait("accumulation", setting(batch_size=8, accumulation=2))
SHORT_WINDOW = Trait("a shorter last window", setting(samples=40), needs=[ACCUMULATION])
CLIPPING = Trait("clipping", _clip)
GROWING_SCALE = Trait("a growing loss scale", setting(loss_scale=256.0, growth_interval=1), precisions=["fp16"])
OVERFLOW = Trait("an overflow", _overflow, excludes=[CLIPPING, GROWING_SCALE], precisions=["fp16"])
TRAINING = (ADAMW, GROUPS, ACCUMULATION, SHORT_WINDOW, CLIPPING, GROWING_SCALE, OVERFLOW)

# Models

TIED = Trait("tied weights", _model(tied=[("embed.tokens.weight", "head.out.weight")]))
FROZEN = Trait(
    "frozen weights", _model(frozen=["embed.positions.weight", "blocks.0.attention.key.weight", "head.norm.bias"])
)
UNFROZEN = Trait("weights unfrozen mid-run", _unfreeze)
UNUSED_ON_RANKS = Trait("a branch unused on some ranks", _branch(in_second_step=True))
UNUSED_IN_STEP = Trait("a branch unused in a step", _branch(in_second_step=False), needs=[UNUSED_ON_RANKS])
CALLED_TWICE = Trait("a module called twice", _model(repeats_block=True))
BUFFERS = Trait("buffers", _model(buffers=True))
MODELS = (TIED, FROZEN, UNFROZEN, UNUSED_ON_RANKS, UNUSED_IN_STEP, CALLED_TWICE, BUFFERS)
#: `pytorch.Transformer` needs PEFT for it.
LORA = Trait("LoRA", _model(lora_rank=4), excludes=[GROUPS, OVERFLOW, FROZEN, UNFROZEN, UNUSED_ON_RANKS])
#: No matrix then divides among two or four ranks, so flat shards are padded in the middle of a layer.
ODD_SIZES = Trait("odd sizes", _model(width=33, heads=3, hidden=71))

# Events

SAVE_FIRST = Trait("a save before the first step", _events(Event("save", 0)), ration=1, saves=True)
SAVES = Trait("saves mid-run", _events(Event("save", 1), Event("save", RESUME_STEP)), ration=2, saves=True)
#: Training goes on while the checkpoints of `SAVES` are written. They are whole when `train` returns.
ASYNCHRONOUS_SAVES = Trait("asynchronous saves", needs=[SAVES], observable=True)
EVALUATION = Trait("evaluation", _events(Event("evaluate", 0), Event("evaluate", 3)))
EVALUATION_IN_WINDOW = Trait("evaluation inside a window", _events(Event("evaluate", 1, 1)), needs=[ACCUMULATION])
STATE_READ = Trait("reading the state dict", _events(Event("read", 1), Event("read", 3)), observable=True, ration=1)
EVENTS = (SAVE_FIRST, SAVES, ASYNCHRONOUS_SAVES, EVALUATION, EVALUATION_IN_WINDOW, STATE_READ)

# Resuming. The check asks for further jobs, with `save_to` and `resume_from`.

RESUME = Trait("resuming", needs=[SAVES])
NEW_PROCESSES = Trait("resuming in new processes", needs=[RESUME], costly=True)
MORE_DEVICES = Trait("resuming on more devices", needs=[RESUME], costly=True)
RESUMING = (RESUME, NEW_PROCESSES, MORE_DEVICES)

# Kernels

FUSED_ATTENTION = Trait("scaled_dot_product_attention")
FUSED_OPTIMIZER = Trait("a fused optimizer")
CHECKPOINTING = Trait("activation checkpointing", observable=True, recomputes=True)
#: A layer that is compiled in place saves what any other does, and each resumed model would be compiled again.
COMPILE = Trait("torch.compile", observable=True, costly=True, excludes=[SAVES])
KERNELS = (FUSED_ATTENTION, FUSED_OPTIMIZER, CHECKPOINTING, COMPILE)
#: Padding that is read before it is written then spoils the result every time. See `pytorch.memory_for`.
DIRTY_MEMORY = Trait("NaN in uninitialized memory")


def _widen(job: Job) -> Job:
    sizes = {"vocabulary": 512, "length": 128, "width": 512, "heads": 8, "hidden": 1536, "blocks": 3}
    wide = Workload(**sizes, experts=job.workload.experts)  # type: ignore[arg-type]
    # Its gradients are so small that at SGD's usual rate, rounding the weights to fp32 would spoil their updates.
    optimizer = replace(job.optimizer, lr=1.0) if isinstance(job.optimizer, Sgd) else job.optimizer
    # A loss scale shows in the logits' gradient only if it exceeds the step's labels, of which these samples have many.
    return replace(job, workload=wide, optimizer=optimizer, loss_scale=job.loss_scale * job.scale)


#: `test_wide` trains it: 8.5 million parameters, which fill three of DDP's buckets, in heads of 64.
WIDE = Trait("the wide workload", _widen)

#: The groups above. A later release puts new traits elsewhere, so that an offer of these stays true.
COMMON = (*TRAINING, *MODELS, *EVENTS, *RESUMING, *KERNELS, WIDE)
