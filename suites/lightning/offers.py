"""The traits that each strategy honours."""

from collections.abc import Collection
from dataclasses import replace

import loading
import options
from release import at_least

from trainmatrix_kit import Job, Offer, Trait, loaders, traits

_NO_LOADER_STATE = "before 2.2 the Trainer saves no loader's state, and so cannot resume mid-epoch"


def for_training(job: Job) -> Offer:
    offer = _trainer(job) if job.strategy.startswith("trainer") else _fabric(job)
    # torch's fused SGD raises once a tensor has its first gradient later than the others, as the torch suite shows.
    # Where the optimizer is sharded it does so on some ranks only, and the others would wait.
    conflicts = [*offer.conflicts, (traits.FUSED_OPTIMIZER, traits.UNFROZEN)]
    if job.precision == "fp16" or (job.precision == "bf16" and job.strategy.startswith("trainer")):
        # Lightning refuses to clip for an optimizer that unscales its own gradients; the Trainer even with no scaler.
        conflicts.append((traits.FUSED_OPTIMIZER, traits.CLIPPING))
    # The options that exclude the most come first, or each would be left to a job with few other traits.
    first = (options.STATIC_GRAPH, options.TWO_OPTIMIZERS)
    offered = sorted([*traits.COMMON, *offer.traits], key=lambda trait: trait not in first)
    suspects = [*offer.suspects, (options.STATIC_ACCUMULATION,)]
    declined = {**offer.declined, traits.LORA: "PEFT is tried in the suites of the libraries that are built on it"}
    return replace(offer, traits=offered, declined=declined, conflicts=conflicts, suspects=suspects)


def _fabric(job: Job) -> Offer:
    declined = {traits.ASYNCHRONOUS_SAVES: "Fabric has no asynchronous saving"}
    conflicts: list[Collection[Trait]] = []
    if job.strategy == "fsdp":
        # With these, whatever other trait makes it compile again raises: see `test_compiles_with_gradients`.
        conflicts += [(traits.COMPILE, options.SYNC_EACH_BATCH), (traits.COMPILE, options.KEPT_GRADIENTS)]
        own = [*options.FSDP, *[options.hybrid_shard(job.devices)] * (job.devices >= 4 and at_least("2.3"))]
        if job.accelerator == "cpu":
            declined[options.CPU_OFFLOAD] = "on CPU ranks there is nothing to offload from"
            # On CPU ranks, which Fabric refuses without a shim, torch's full state has wrong moments: see the torch
            # suite's `test_full_optimizer_state`.
            conflicts.append((traits.ADAMW, traits.RESUME, options.FULL_STATE))
    else:
        # One spawned Fabric serves all of a cell's jobs, so DDP's options cannot change between them.
        own = [options.LOAD_IN_PLACE, *options.DDP * (job.strategy == "ddp")]
    if job.strategy == "ddp-spawn":
        declined[traits.NEW_PROCESSES] = "the spawned ranks serve all jobs, as each launch imports Lightning anew"
    suspects = [(traits.OVERFLOW, traits.FUSED_OPTIMIZER)] if job.strategy == "fsdp" else []
    return Offer(traits=[*options.FABRIC, *own], declined=declined, conflicts=conflicts, suspects=suspects)


def _trainer(job: Job) -> Offer:
    declined: dict[Trait, str] = {} if at_least("2.2") else {traits.RESUME: _NO_LOADER_STATE}
    if job.precision != "fp32" or job.devices > 2:
        declined |= dict.fromkeys(options.BOOKKEEPING, "it is tried in the fp32 cells of up to two devices")
    own = list(options.TRAINER)
    suspects: list[Collection[Trait]] = [
        (traits.EVALUATION_IN_WINDOW, options.MANUAL),
        (traits.ACCUMULATION, options.FREQUENCY),
        (traits.GROWING_SCALE, options.TWO_OPTIMIZERS),
        (traits.RESUME, options.ACCUMULATION_SCHEDULER),
        (traits.RESUME, options.PLATEAU),
    ]
    if job.strategy == "trainer-ddp" and job.devices > 1:
        suspects.append((options.FINETUNING,))
    else:
        suspects.append((traits.RESUME, options.FINETUNING))
    if job.strategy == "trainer-ddp":
        own += [*options.DDP, options.COMM_HOOK]
        if job.accelerator != "cuda":
            declined[options.COMM_HOOK] = "the Trainer registers it only on CUDA"
    # Older releases raise on rank 0 alone when the asynchronous plugin is used for a second run, and the others wait.
    conflicts = [(traits.ASYNCHRONOUS_SAVES, options.VALIDATE_FIRST)] * (job.devices > 1 and not at_least("2.6"))
    return Offer(traits=own, declined=declined, conflicts=conflicts, suspects=suspects)


def for_loading(job: Job) -> Offer:
    trainer, distributed = job.strategy.startswith("trainer"), not job.strategy.endswith("single")
    own = [
        *[options.OWN_DISTRIBUTION, options.INJECTED_SAMPLER] * distributed,
        *[options.MAX_STEPS, options.RELOADING, options.COMBINED_LOADER] * trainer,
    ]
    declined: dict[Trait, str] = {}
    if trainer and not at_least("2.2"):
        declined[loaders.STATEFUL] = _NO_LOADER_STATE
    elif not loading.StatefulDataLoader:
        declined[loaders.STATEFUL] = "torchdata does not import"
    if job.devices > 2 and job.accelerator == "cpu":
        declined[loaders.WORKERS] = "on CPU, workers are tried on up to two devices, as each is another process"
    if -loaders.RAGGED.change(job).samples % job.batch_size < job.devices:
        declined[loaders.DROP_LAST] = "the distributed sampler's padding fills the last batch"
    # Each worker drops a last batch of its own.
    conflicts: list[Collection[Trait]] = [(loaders.ITERABLE, loaders.WORKERS, loaders.DROP_LAST)]
    if job.strategy == "trainer-single":
        # Each of these draws a seed from torch's global generator in a resumed run, and not in an unbroken one.
        draws = [(loaders.PERSISTENT_WORKERS,), (loaders.STATEFUL, options.RELOADING)]
        conflicts += [(loaders.SHUFFLING, loaders.RESUME, *others) for others in draws]
    suspects = [(options.INJECTED_SAMPLER,), *((loaders.RESUME, *others) for others in _resuming_suspects(job))]
    return Offer(traits=[*loaders.COMMON, *own], declined=declined, conflicts=conflicts, suspects=suspects)


def _resuming_suspects(job: Job) -> list[Collection[Trait]]:
    own_samplers = (loaders.OWN_SAMPLER, loaders.OWN_BATCH_SAMPLER)
    if job.strategy == "trainer-ddp":
        # The sampler that the Trainer adds shuffles by the epoch.
        return [(options.MAX_STEPS,), (loaders.STATEFUL,), (loaders.WORKERS,)]
    if job.strategy == "trainer-single":
        causes = [(loaders.WORKERS,), (loaders.STATEFUL, loaders.RESUME_AT_EPOCH_END)]
        by_epoch = [(sampler, *cause) for sampler in own_samplers for cause in causes]
        return [(options.MAX_STEPS,), (loaders.ITERABLE, loaders.STATEFUL), *by_epoch]
    if job.strategy == "fsdp":
        return [(loaders.STATEFUL,)]
    shuffling = [loaders.SHUFFLING] * (job.strategy != "single")
    return [(order, loaders.STATEFUL) for order in (*shuffling, *own_samplers)]
