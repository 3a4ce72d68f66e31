"""The options that people give Ray Train, as traits. The keys of their tables are the functions that take them."""

import inspect
from dataclasses import replace

import ray.train

from trainmatrix_kit import Job, Offer, Trait, traits

FROM_RANK_0 = Trait("a checkpoint from rank 0 only", needs=[traits.SAVES])
NAMED = Trait("checkpoint_dir_name", needs=[traits.SAVES])
MOVED_BY_HAND = Trait("move_to_device=False", options={"prepare_model": {"move_to_device": False}})


def _ddp(name: str, value: object = True) -> Trait:
    options = {"prepare_model": {"parallel_strategy_kwargs": {name: value}}}
    return Trait(name if value is True else f"{name}={value}", options=options, observable=True)


#: DDP documents that the weights in use must then stay the same.
STATIC_GRAPH = replace(_ddp("static_graph"), excludes=[traits.UNUSED_ON_RANKS, traits.UNFROZEN])
#: Each with the attribute of `DistributedDataParallel` that shows it, and that attribute's value.
DDP = {
    STATIC_GRAPH: ("static_graph", True),
    _ddp("find_unused_parameters"): ("find_unused_parameters", True),
    _ddp("gradient_as_bucket_view"): ("gradient_as_bucket_view", True),
    _ddp("broadcast_buffers", False): ("broadcast_buffers", False),
    # The compiler refuses buckets below 1 MB.
    replace(_ddp("bucket_cap_mb", 2**-7), excludes=[traits.COMPILE]): ("bucket_bytes_cap", 2**13),
}


def offer(job: Job) -> Offer:
    """For `ddp`."""
    declined = {traits.LORA: "PEFT is tried in the suites of the libraries that are built on it"}
    if not hasattr(ray.train, "get_all_reported_checkpoints") or not hasattr(ray.train, "CheckpointUploadMode"):
        declined[traits.ASYNCHRONOUS_SAVES] = "this release cannot upload a checkpoint asynchronously and wait for it"
    if "checkpoint_dir_name" not in inspect.signature(ray.train.report).parameters:
        declined[NAMED] = "this release has no checkpoint_dir_name"
    own = (FROM_RANK_0, NAMED, MOVED_BY_HAND, *(DDP if job.devices > 1 else ()))
    # torch raises with each of these, which its own suite shows. Here an error would cost a new fit.
    conflicts = [[traits.FUSED_OPTIMIZER, traits.UNFROZEN], [STATIC_GRAPH, traits.ACCUMULATION]]
    return Offer(traits=(*traits.COMMON, *own), declined=declined, conflicts=conflicts)
