"""What each strategy of the matrix asks of DeepSpeed."""

from trainmatrix_kit.job import Job

_ZERO_STAGES = {
    "zero0": 0,
    "zero1": 1,
    "zero2": 2,
    "zero3": 3,
    "zero2-offload": 2,
    "zero3-offload": 3,
    "pipeline": 0,
    "pipeline-zero1": 1,
    "moe": 2,
}


def zero_stage(job: Job) -> int:
    return job.options.get("config", {}).get("zero_optimization", {}).get("stage", _ZERO_STAGES[job.strategy])


def offloads(job: Job) -> bool:
    return job.strategy.endswith("-offload")


def is_moe(job: Job) -> bool:
    return job.strategy == "moe"


def is_pipeline(job: Job) -> bool:
    return job.strategy.startswith("pipeline")


def expert_ranks(job: Job) -> int:
    """The ranks over which the experts are spread. Further ranks hold replicas of them."""
    return min(job.workload.experts, job.devices)


def stages(job: Job) -> int:
    return min(2, job.devices) if is_pipeline(job) else 1


def replicas(job: Job) -> int:
    return job.devices // stages(job)
