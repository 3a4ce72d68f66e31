"""The options that people set in Paddle, as traits."""

import math
from collections.abc import Callable
from dataclasses import replace

from trainmatrix_kit import Job, Trait, loaders, traits
from trainmatrix_kit.job import Adam
from trainmatrix_kit.traits import setting

#: Its `weight_decay` is added to the gradient.
ADAM = Trait("Adam", setting(optimizer=Adam()), excludes=[traits.ADAMW])
#: One list of parameters, in which biases and norms have a rate of their own and are spared the decay.
DECAY_FUNCTION = Trait("apply_decay_param_fun", traits.GROUPS.change, needs=[traits.ADAMW], excludes=[traits.GROUPS])
ZEROED_GRADIENTS = Trait("clear_grad(set_to_zero=True)")
REENTRANT = Trait("use_reentrant", needs=[traits.CHECKPOINTING], recomputes=True)

WARMUP_STEPS, DECAY_STEPS = 2, 5


def _factors(factor: Callable[[int], float]) -> Callable[[Job], Job]:
    return lambda job: replace(job, lr_factors=tuple(map(factor, range(job.steps))))


def _cosine(step: int) -> float:
    return (1 + math.cos(math.pi * step / DECAY_STEPS)) / 2


def _warmup(step: int) -> float:
    return (1 + step / WARMUP_STEPS) / 2 if step < WARMUP_STEPS else _cosine(step - WARMUP_STEPS)


#: From half the rate, and then a `CosineAnnealingDecay`.
WARMUP = Trait("LinearWarmup", _factors(_warmup), excludes=[traits.OVERFLOW])
POLYNOMIAL = Trait(
    "PolynomialDecay", _factors(lambda step: (1 - step / DECAY_STEPS) ** 2), excludes=[traits.OVERFLOW, WARMUP]
)

EVERYWHERE = [DECAY_FUNCTION, ZEROED_GRADIENTS, WARMUP, POLYNOMIAL]

# DataParallel

SYNC_EACH_BATCH = Trait("accumulating without no_sync", needs=[traits.ACCUMULATION])
#: Every backward pass is under `no_sync`, and this function reduces the gradients that exist on its rank.
OWN_REDUCTION = Trait("fused_allreduce_gradients", excludes=[SYNC_EACH_BATCH, traits.UNUSED_ON_RANKS])
DATA_PARALLEL = [
    Trait("find_unused_parameters", options={"parallel": {"find_unused_parameters": True}}),
    Trait("comm_buffer_size=0.01", options={"parallel": {"comm_buffer_size": 0.01, "last_comm_buffer_size": 0.01}}),
    SYNC_EACH_BATCH,
    OWN_REDUCTION,
    # `DataParallel` documents that a `PyLayer`, as this recomputation is, needs the reduction by hand.
    replace(REENTRANT, needs=[traits.CHECKPOINTING, OWN_REDUCTION]),
]

# DataLoader

LOADER = [
    Trait("use_buffer_reader=False", options={"loader": {"use_buffer_reader": False}}),
    Trait("use_shared_memory=False", options={"loader": {"use_shared_memory": False}}, needs=[loaders.WORKERS]),
]
