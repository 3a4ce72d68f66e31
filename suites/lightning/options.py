"""The options that people set in Fabric and the Trainer, as traits."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from release import at_least
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import BackwardPrefetch

from trainmatrix_kit import Job, Trait, loaders, pytorch, traits
from trainmatrix_kit.traits import setting

#: What the schedules below multiply the rate by.
GAMMA = 0.5


def _argument(table: str, name: str, value: Any = True, spelled: str | None = None, **fields: Any) -> Trait:
    return Trait(spelled or (name if value is True else f"{name}={value}"), options={table: {name: value}}, **fields)


def _factors(factor: Callable[[Job, int], float]) -> Callable[[Job], Job]:
    return lambda job: replace(job, lr_factors=tuple(factor(job, step) for step in range(job.steps)))


KEPT_GRADIENTS = Trait("zero_grad(set_to_none=False)")

# DDPStrategy

FIND_UNUSED = _argument("ddp", "find_unused_parameters")
_DYNAMIC = [traits.UNUSED_ON_RANKS, traits.UNFROZEN, FIND_UNUSED]
STATIC_GRAPH = _argument("ddp", "static_graph", excludes=[*_DYNAMIC, traits.ACCUMULATION])
#: Apart from `STATIC_GRAPH`, because it is a known issue.
STATIC_ACCUMULATION = replace(
    STATIC_GRAPH, name="static_graph under accumulation", needs=[traits.ACCUMULATION], excludes=_DYNAMIC
)
ZERO = Trait("ZeroRedundancyOptimizer")
DDP = [
    STATIC_GRAPH,
    STATIC_ACCUMULATION,
    FIND_UNUSED,
    _argument("ddp", "gradient_as_bucket_view"),
    # Under DDP, torch.compile refuses buckets that are smaller than the first.
    _argument("ddp", "bucket_cap_mb", 0.01, excludes=[traits.COMPILE]),
    _argument("ddp", "broadcast_buffers", False),
    ZERO,
]
COMM_HOOK = _argument("ddp", "ddp_comm_hook", allreduce_hook, "ddp_comm_hook")

# Fabric

JOINT_SETUP = Trait("fabric.setup(model, optimizer)")
SYNC_EACH_BATCH = Trait("accumulating without no_backward_sync", needs=[traits.ACCUMULATION])
INIT_MODULE = Trait("fabric.init_module")
LOSS_IN_AUTOCAST = Trait("the loss under fabric.autocast", precisions=["bf16", "fp16"])
LOAD_IN_PLACE = Trait("fabric.load into the schedule", needs=[traits.RESUME])
FABRIC = [JOINT_SETUP, SYNC_EACH_BATCH, KEPT_GRADIENTS, LOSS_IN_AUTOCAST, *[INIT_MODULE] * at_least("2.1")]

FULL_STATE = _argument("fsdp", "state_dict_type", "full", needs=[traits.SAVES])
#: A flat parameter has no names and is trainable or frozen as a whole, and torch.compile needs the original ones.
FLAT_PARAMETERS = _argument(
    "fsdp",
    "use_orig_params",
    False,
    excludes=[JOINT_SETUP, traits.GROUPS, traits.FROZEN, traits.UNFROZEN, traits.COMPILE],
)
SHARD_GRAD_OP = _argument("fsdp", "sharding_strategy", "SHARD_GRAD_OP")
NO_SHARD = _argument("fsdp", "sharding_strategy", "NO_SHARD", excludes=[SHARD_GRAD_OP])
CHECKPOINTING_POLICY = _argument(
    "fsdp",
    "activation_checkpointing_policy",
    {pytorch.Block},
    "activation_checkpointing_policy",
    excludes=[traits.CHECKPOINTING],
    recomputes=True,
)
CPU_OFFLOAD = _argument("fsdp", "cpu_offload", excludes=[SYNC_EACH_BATCH])
ONE_UNIT = _argument("fsdp", "auto_wrap_policy", None)
#: The default is a trait too. Otherwise its alternatives would be in every job.
FULL_SHARD = Trait("FULL_SHARD by blocks", excludes=[SHARD_GRAD_OP, NO_SHARD, ONE_UNIT])
FSDP = [
    FULL_SHARD,
    FULL_STATE,
    replace(LOAD_IN_PLACE, needs=[traits.RESUME, FULL_STATE]),
    FLAT_PARAMETERS,
    SHARD_GRAD_OP,
    NO_SHARD,
    CHECKPOINTING_POLICY,
    ONE_UNIT,
    _argument("fsdp", "forward_prefetch"),
    _argument("fsdp", "backward_prefetch", BackwardPrefetch.BACKWARD_POST, "backward_prefetch=BACKWARD_POST"),
    _argument("fsdp", "limit_all_gathers", False),
    CPU_OFFLOAD,
]


def hybrid_shard(devices: int) -> Trait:
    settings = {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, devices // 2)}
    return Trait(
        "sharding_strategy=HYBRID_SHARD", options={"fsdp": settings}, excludes=[FULL_SHARD, SHARD_GRAD_OP, NO_SHARD]
    )


# The Trainer

#: The save that a job resumes from then follows an epoch's last batch.
SHORT_EPOCHS = Trait("epochs of two steps", setting(samples=32), excludes=[traits.SHORT_WINDOW, traits.OVERFLOW])
MAX_EPOCHS = Trait("max_epochs", needs=[SHORT_EPOCHS])
SAVE_IN_HOOK = Trait("trainer.save_checkpoint", needs=[traits.SAVES])
#: Under `max_steps` resuming from it is a known issue, which `test_loaders` shows.
SAVE_AT_EPOCH_END = Trait("every_n_epochs", needs=[MAX_EPOCHS, traits.SAVES], excludes=[SAVE_IN_HOOK])
FINETUNING = Trait("BaseFinetuning", needs=[SHORT_EPOCHS, traits.UNFROZEN])

MANUAL = Trait("manual optimization")
#: One for each parameter group. Lightning clips, and skips an overflow, for each optimizer apart.
TWO_OPTIMIZERS = Trait(
    "two optimizers", needs=[MANUAL, traits.GROUPS], excludes=[traits.CLIPPING, traits.OVERFLOW, ZERO]
)
TOGGLING = Trait("toggle_model", needs=[TWO_OPTIMIZERS], excludes=[STATIC_GRAPH, STATIC_ACCUMULATION])
ACCUMULATION_SCHEDULER = Trait("GradientAccumulationScheduler", needs=[traits.ACCUMULATION], excludes=[MANUAL])
OWN_CLIPPING = Trait("configure_gradient_clipping", needs=[traits.CLIPPING], excludes=[MANUAL])

LOGGING = Trait("self.log(sync_dist=True)")
VALIDATE_FIRST = Trait("trainer.validate before fit", needs=[traits.EVALUATION])
CONFIGURE_MODEL = Trait("configure_model", excludes=[FINETUNING])
DATA_MODULE = Trait("LightningDataModule")
RELOADING = _argument("trainer", "reload_dataloaders_every_n_epochs", 1)

#: Under manual optimization the Trainer steps no schedule.
_NOT_SCHEDULED = [MANUAL, traits.OVERFLOW]
EPOCH_INTERVAL = Trait(
    "interval=epoch",
    _factors(lambda job, step: GAMMA ** (step // job.steps_per_epoch)),
    options={"schedule": {"interval": "epoch"}},
    excludes=_NOT_SCHEDULED,
)
FREQUENCY = Trait(
    "frequency=2",
    _factors(lambda _, step: GAMMA ** (step // 2)),
    options={"schedule": {"frequency": 2}},
    needs=[SHORT_EPOCHS],
    excludes=[*_NOT_SCHEDULED, EPOCH_INTERVAL],
)
#: It monitors a constant, which is an improvement only the first time.
PLATEAU = Trait(
    "ReduceLROnPlateau",
    _factors(lambda _, step: GAMMA ** max(step - 1, 0)),
    options={"schedule": {"monitor": "constant"}},
    excludes=[*_NOT_SCHEDULED, EPOCH_INTERVAL, FREQUENCY],
)
#: A linear decay. The job that saves for more devices has fewer epochs, and so another estimate.
ESTIMATED_STEPS = Trait(
    "estimated_stepping_batches",
    _factors(lambda job, step: 1 - step / job.steps),
    needs=[MAX_EPOCHS],
    excludes=[*_NOT_SCHEDULED, EPOCH_INTERVAL, FREQUENCY, PLATEAU, ACCUMULATION_SCHEDULER, traits.MORE_DEVICES],
)

#: Most need a job of their own, and they depend neither on the precision nor on the number of devices.
BOOKKEEPING = [EPOCH_INTERVAL, FREQUENCY, PLATEAU, ESTIMATED_STEPS, ACCUMULATION_SCHEDULER, FINETUNING]
TRAINER = [
    MANUAL,
    SHORT_EPOCHS,
    MAX_EPOCHS,
    SAVE_IN_HOOK,
    SAVE_AT_EPOCH_END,
    TWO_OPTIMIZERS,
    TOGGLING,
    OWN_CLIPPING,
    KEPT_GRADIENTS,
    *BOOKKEEPING,
    LOGGING,
    VALIDATE_FIRST,
    DATA_MODULE,
    *[CONFIGURE_MODEL] * at_least("2.1"),
    RELOADING,
    _argument("trainer", "check_val_every_n_epoch", None, needs=[traits.EVALUATION]),
    _argument("trainer", "inference_mode", False, needs=[VALIDATE_FIRST]),
]

# Loaders

OWN_DISTRIBUTION = Trait("use_distributed_sampler=False")
#: Without this, a job with a batch sampler of its own sets `use_distributed_sampler=False`.
INJECTED_SAMPLER = Trait(
    "use_distributed_sampler around a batch sampler", needs=[loaders.OWN_BATCH_SAMPLER], excludes=[OWN_DISTRIBUTION]
)
#: Without it, the module sets `trainer.should_stop`.
MAX_STEPS = Trait("max_steps")
COMBINED_LOADER = Trait("CombinedLoader")
