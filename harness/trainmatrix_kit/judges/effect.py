"""Did the precision, the devices and the strategy take effect?"""

from collections.abc import Iterator, Sequence
from typing import Any

from trainmatrix_kit.adapter import Holding, Layout, Trained
from trainmatrix_kit.comparison import finite
from trainmatrix_kit.job import Job
from trainmatrix_kit.phrases import listed, ranks
from trainmatrix_kit.traits import CHECKPOINTING, Trait

_MATMUL_DTYPES = {"fp32": "float32", "tf32": "float32", "bf16": "bfloat16", "fp16": "float16"}
#: How far a rank's share may exceed an equal share, for even and for uneven layouts. The larger value still
#: distinguishes a half from the whole, and a quarter from a half.
_SLACK = {False: 0.03, True: 0.2}
_FEWEST_ROWS = 32


def against_layout(job: Job, layout: Layout, trained: Sequence[Trained], hosts: Sequence[str] = ()) -> list[str]:
    """The reported optimizer state must have one element for each trainable element, as SGD's momentum has.

    `hosts` has each rank's machine, if they are on several.
    """
    evidence = [account.evidence for account in trained]
    parameters, optimizer = [seen.parameters for seen in evidence], [seen.optimizer for seen in evidence]
    slack, total, trainable = _SLACK[layout.uneven], job.workload.parameter_count, job.workload.trainable_count
    lines = [
        *wrong_precision(job, trained),
        *_world(job, layout, trained, hosts),
        *_shares("parameters", parameters, total, layout.parameter_shards, slack),
        *_shares("optimizer state", optimizer, trainable, layout.optimizer_shards, slack),
        *_place("parameters", parameters, "cpu" if layout.parameters_offloaded else job.accelerator),
        *_place("optimizer state", optimizer, "cpu" if layout.optimizer_offloaded else job.accelerator),
    ]
    if gradients := [seen.gradients for seen in evidence if seen.gradients]:
        lines += _shares("gradients", gradients, trainable, layout.gradient_shards, slack)
    elif layout.gradient_shards > layout.parameter_shards:
        lines.append("the strategy claims to shard gradients, and the adapter observed none")
    return lines


def between_micro_batches(job: Job, layout: Layout, trained: Sequence[Trained]) -> list[str]:
    """ZeRO-2 differs from ZeRO-1 only between micro-batches. At the step, both hold one shard of the gradients."""

    def complaint(held: Holding | None) -> str | None:
        if held is None:
            return "the strategy claims to reduce each micro-batch's gradients, and the adapter did not watch them"
        share = held.elements / job.workload.trainable_count
        kept = f"{share:.0%} of the gradients stayed whole between micro-batches, and none should"
        return kept if held.elements else None

    if not layout.reduces_each_micro_batch:
        return []
    return list(_grouped([complaint(account.evidence.accumulated) for account in trained]))


def summary(job: Job, layout: Layout, trained: Sequence[Trained]) -> dict[str, Any]:
    evidence = [account.evidence for account in trained]
    total, trainable = job.workload.parameter_count, job.workload.trainable_count

    def shares(holdings: Sequence[Holding | None], whole: int) -> list[str]:
        return [f"{held.elements / whole:.0%} on {listed(sorted(held.devices))}" for held in holdings if held]

    offloads = layout.parameters_offloaded or layout.optimizer_offloaded
    facts = {
        "matmul dtypes": sorted(set().union(*(seen.matmul_dtypes for seen in evidence))),
        "matmul devices by rank": [listed(sorted(seen.matmul_devices)) for seen in evidence],
        "ranks that answered": evidence[0].ranks,
        "backend": evidence[0].backend,
        "parameters by rank": shares([seen.parameters for seen in evidence], total),
        "gradients by rank": shares([seen.gradients for seen in evidence], trainable),
        "optimizer state by rank": shares([seen.optimizer for seen in evidence], trainable),
        "samples by rank": [len(account.samples) for account in trained],
        "loss scales": trained[0].loss_scales,
        "largest logit gradient": finite(max(seen.logit_gradient or 0 for seen in evidence)),
        "offload": offloads and job.accelerator == "cpu" and "cannot be observed on CPU ranks",
    }
    return {name: value for name, value in facts.items() if value}


def _grouped(complaints: Sequence[str | None]) -> Iterator[str]:
    """One line for each different complaint, with the ranks that it is about."""
    for complaint in dict.fromkeys(filter(None, complaints)):
        yield f"{ranks(rank for rank, own in enumerate(complaints) if own == complaint)}: {complaint}"


def _kinds(devices: frozenset[str]) -> set[str]:
    return {device.partition(":")[0] for device in devices}


def wrong_precision(job: Job, trained: Sequence[Trained]) -> list[str]:
    return list(_precision(job, trained))


def _precision(job: Job, trained: Sequence[Trained]) -> Iterator[str]:
    expected = _MATMUL_DTYPES[job.precision]
    # A pipeline stage that holds only the embeddings has no matmul to show.
    idle = [account.weights and all(name.startswith("embed.") for name in account.weights) for account in trained]
    seen = [
        account.evidence.matmul_dtypes or ({expected} if only_embeds else set())
        for account, only_embeds in zip(trained, idle, strict=True)
    ]
    yield from _grouped(
        [None if own == {expected} else f"matmuls produced {listed(sorted(own))}, and not {expected}" for own in seen]
    )
    if job.precision == "fp16":
        scaled = [account.loss_scales and min(account.loss_scales) > 1 for account in trained]
        yield from _grouped([None if own else "fp16 ran without loss scaling" for own in scaled])
        largest = [account.evidence.logit_gradient for account in trained]
        complaint = "the loss scale never reached the gradients"
        yield from _grouped([complaint if own is not None and own <= 1 else None for own in largest])


def _world(job: Job, layout: Layout, trained: Sequence[Trained], hosts: Sequence[str]) -> Iterator[str]:
    evidence = [account.evidence for account in trained]
    yield from _grouped(
        [
            None
            if sorted(seen.ranks) == list(range(job.devices))
            else f"a collective was answered by {len(seen.ranks)} of {job.devices} ranks ({listed(seen.ranks, 8)})"
            for seen in evidence
        ]
    )
    places = [seen.matmul_devices for seen in evidence]
    yield from _grouped(
        [
            None if _kinds(own) == {job.accelerator} else f"matmuls ran on {listed(sorted(own))}, not {job.accelerator}"
            for own in places
        ]
    )
    if job.accelerator == "cuda" and job.devices > 1:
        used = {f"{place} of {hosts[rank]}" if hosts else place for rank, own in enumerate(places) for place in own}
        if len(used) != job.devices:
            yield f"{job.devices} ranks computed on {listed(sorted(used), 8)}"
        if others := {str(seen.backend) for seen in evidence if "nccl" not in str(seen.backend)}:
            yield f"collectives between GPUs went through {listed(sorted(others))}, and not NCCL"
    replicas = layout.replicas or job.devices
    shares = {frozenset(account.samples) for account in trained if account.samples}
    if len(shares) != replicas:
        yield f"the ranks trained on {len(shares)} different shares of the data, and not {replicas}"


def _shares(what: str, holdings: Sequence[Holding], whole: int, shards: int, slack: float) -> Iterator[str]:
    shares = [held.elements / whole for held in holdings]
    # Among more shards than the tensors have rows, some are empty.
    least, most = (0.99, 1.1) if shards == 1 else (1e-9 if shards <= _FEWEST_ROWS else 0.0, 1 / shards + slack)
    claim = "all" if shards == 1 else f"about 1/{shards}"
    for rank, share in enumerate(shares):
        if not least <= share <= most:
            amount = "all" if 0.99 <= share <= 1.01 else f"{share:.0%} of the"
            yield f"rank {rank} holds {amount} {what}, and should hold {claim}"
    if shards > 1 and sum(shares) < 0.99 * len(shares) / shards:
        yield f"all ranks together hold {sum(shares):.0%} of the {what}, and should hold {len(shares) / shards:.0%}"


def _place(what: str, holdings: Sequence[Holding], expected: str) -> Iterator[str]:
    yield from _grouped(
        [
            f"{what} on {listed(sorted(held.devices))}, and not on {expected}"
            if _kinds(held.devices) - {expected}
            else None
            for held in holdings
        ]
    )


def unobserved(chosen: Sequence[Trait], trained: Sequence[Trained]) -> list[str]:
    """The traits that can be seen at work, and were not."""
    observed = frozenset().union(*(account.evidence.observed for account in trained))
    return [
        f"no rank saw {one.name} take effect"
        for one in chosen
        if (one.observable and one.name not in observed) or (one.recomputes and CHECKPOINTING.name not in observed)
    ]
