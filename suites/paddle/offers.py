"""The traits that each strategy honours."""

from collections.abc import Collection
from dataclasses import replace

import options

from trainmatrix_kit import Job, Offer, Trait, loaders, traits


def for_training(job: Job) -> Offer:
    declined = {
        traits.COMPILE: "it is torch's",
        traits.ASYNCHRONOUS_SAVES: "this adapter does not save asynchronously yet",
    }
    own = options.DATA_PARALLEL if job.strategy == "ddp" else [options.REENTRANT]
    if job.strategy.startswith("shard"):
        declined |= dict.fromkeys([options.ADAM, traits.FUSED_OPTIMIZER], "shard_optimizer takes only AdamW and SGD")
    return Offer(
        traits=[*traits.COMMON, options.ADAM, *options.EVERYWHERE, *own],
        declined=declined,
        # The fused optimizers are those with `use_multi_tensor`, which AdamW lacks.
        conflicts=[(traits.FUSED_OPTIMIZER, traits.ADAMW)],
        suspects=_suspects(job),
    )


def _suspects(job: Job) -> list[Collection[Trait]]:
    """The known issues of suite.toml."""
    suspects: list[Collection[Trait]] = [(traits.OVERFLOW,)]
    if job.strategy.startswith("shard"):
        suspects += [
            (traits.SAVE_FIRST,),
            (traits.UNUSED_IN_STEP,),
            *[(traits.BUFFERS, traits.MORE_DEVICES)] * (job.devices == 2),
        ]
    if job.strategy.startswith("sharding"):
        suspects += [(traits.GROUPS,), *[(traits.FROZEN,)] * (job.strategy != "sharding1")]
    else:
        suspects.append((traits.GROUPS, traits.CLIPPING))
    if not job.strategy.startswith("shard"):
        suspects.append((traits.UNFROZEN, traits.RESUME))
        suspects += [(changing, traits.FUSED_OPTIMIZER) for changing in (traits.UNFROZEN, traits.UNUSED_IN_STEP)]
    if job.strategy == "ddp" and job.devices > 1:
        suspects.append((traits.ACCUMULATION, traits.UNUSED_ON_RANKS))
    return suspects


def for_loading(job: Job) -> Offer:
    if job.strategy.startswith("shard"):
        # Their own loader is `shard_dataloader`: see `test_shard_dataloader`.
        return Offer(traits=[])
    declined = {loaders.STATEFUL: "Paddle's loader has no state to save"}
    if job.devices > 2 and job.accelerator == "cpu":
        declined[loaders.WORKERS] = "on CPU, workers are tried on up to two devices, as each is another process"
    if -loaders.RAGGED.change(job).samples % job.batch_size < job.devices:
        declined[loaders.DROP_LAST] = "the distributed sampler's padding fills the last batch"
    conflicts = [
        # `DistributedBatchSampler` takes no seed, and shuffles by the epoch alone.
        (loaders.SHUFFLING, loaders.SECOND_SEED),
        # Each worker drops a last batch of its own.
        (loaders.ITERABLE, loaders.WORKERS, loaders.DROP_LAST),
    ]
    if job.devices >= 8:
        # The sampler pads before it shuffles, so of the many repeats on these devices some miss the dropped batch.
        conflicts.append((loaders.SHUFFLING, loaders.DROP_LAST))
    # A persistent loader sleeps for half a second between epochs.
    common = [replace(trait, costly=trait == loaders.PERSISTENT_WORKERS) for trait in loaders.COMMON]
    # Without shuffling, only the workers draw anything from the seed.
    common = [replace(one, needs=[loaders.WORKERS]) if one == loaders.SECOND_SEED else one for one in common]
    return Offer(traits=[*common, *options.LOADER], declined=declined, conflicts=conflicts)
