"""Each judge, given accounts that are wrong in one known way."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from trainmatrix_kit import Cell, Evidence, Holding, Job, Layout, Reading, Trained, Workload
from trainmatrix_kit.judges import arithmetic, effect, identity, loading, scaling
from trainmatrix_kit.trials import Trials
from trainmatrix_kit.workloads.reference import plain

CPU = frozenset({"cpu"})
JOB = Job(strategy="ddp", precision="bf16", devices=2, accelerator="cpu")
PARAMETERS = JOB.workload.parameter_count


@pytest.fixture(autouse=True, scope="module")
def _remember_references(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINMATRIX_REFERENCES", str(tmp_path_factory.mktemp("references")))
        yield


def healthy(job=JOB):
    run, whole = plain(job), Holding(PARAMETERS, CPU)
    evidence = Evidence(
        matmul_dtypes=frozenset({"bfloat16"}), matmul_devices=CPU, ranks=[0, 1], parameters=whole, optimizer=whole
    )
    return [
        Trained(
            weights=run.weights,
            losses=run.losses,
            gradient_norms=run.gradient_norms,
            evidence=evidence,
            samples=[int(sample) for step in range(job.steps) for sample in job.window(step)[rank::2]],
        )
        for rank in range(2)
    ]


def scaled(account, job, factor, names=None):
    initial = job.initial_weights()
    changed = {name: initial[name] + (account.weights[name] - initial[name]) * factor for name in names or initial}
    return replace(account, weights=account.weights | changed)


def judged(corrupt, job=JOB):
    class Adapter:
        def train(self, job):
            return corrupt(job, healthy(job))

    fields = {"strategy": "ddp", "precision": job.precision, "devices": 2, "accelerator": "cpu", "seed": 0}
    cell = Cell(id="s/ddp/bf16/2", rank=0, processes=1, scratch=Path(), **fields)
    return "\n".join(arithmetic.against_reference(Trials(cell, Adapter(), "", {}), job))


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_five_percent_is_too_much_in_every_precision(precision):
    job = replace(JOB, precision=precision)
    assert judged(lambda _, accounts: accounts, job) == ""
    assert "times the reference's" in judged(lambda job, accounts: [scaled(one, job, 1.05) for one in accounts], job)


def test_the_message_names_the_tensor_step_rank_and_pattern():
    def corrupt(job, accounts):
        return [accounts[0], scaled(accounts[1], job, 0.5 if job.steps >= 2 else 1, ["blocks.1.mlp.up.bias"])]

    first, second, where = judged(corrupt).splitlines()
    assert where == "it begins at blocks.1.mlp.up, the last layer with a wrong tensor"
    assert first.startswith("update of blocks.1.mlp.up.bias is off by 5.0e-1 (limit ")
    assert second == "first wrong at step 2; 1 of 32 tensors; on rank 1; its update is 0.50 times the reference's"


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (lambda job, one: scaled(one, job, 0, ["head.out.bias"]), "it never changed"),
        (lambda job, one: scaled(one, job, np.nan, ["head.out.bias"]), "61 of its 61 elements are not finite"),
        (lambda job, one: scaled(one, job, np.arange(61) < 31, ["head.out.bias"]), "wrong only in rows"),
        (lambda job, one: replace(one, losses=[2 * loss for loss in one.losses]), "2.00 times the reference's"),
        (lambda job, one: replace(one, losses=[np.nan] * job.steps), "loss of step 1 is not finite"),
        (lambda job, one: replace(one, losses=[]), "no rank returned any losses"),
        (lambda job, one: replace(one, losses=one.losses[1:]), "3 losses were returned for 4 steps"),
        (lambda job, one: replace(one, weights={}), "no rank returned embed.tokens.weight"),
        (lambda job, one: replace(one, weights=one.weights | {"head.out.bias": np.zeros(31)}), "with shape (31,)"),
        (lambda job, one: replace(scaled(one, job, 0.9), samples=one.samples[1:]), "0 and 1 were never trained on"),
    ],
)
def test_wrong_arithmetic(corrupt, expected):
    assert expected in judged(lambda job, accounts: [corrupt(job, one) for one in accounts])


def test_a_frozen_tensor_must_not_change():
    job = replace(JOB, workload=Workload(frozen=["head.out.bias"]))

    def decayed(job, accounts):
        weights = accounts[1].weights
        return [
            accounts[0],
            replace(accounts[1], weights=weights | {"head.out.bias": weights["head.out.bias"] * 0.999}),
        ]

    assert judged(lambda _, accounts: accounts, job) == ""
    assert judged(decayed, job) == "head.out.bias is frozen, and changed on rank 1"
    assert "too exact for bf16" in arithmetic.precision_shows(job, healthy(replace(job, precision="fp32")))[0]


def test_a_tie_that_came_apart_is_no_pass():
    job = replace(JOB, workload=Workload(tied=[("embed.tokens.weight", "head.out.weight")]))

    def untied(job, accounts):
        return [replace(one, weights=one.weights | {"head.out.weight": np.zeros((61, 32))}) for one in accounts]

    assert judged(lambda _, accounts: accounts, job) == ""
    assert "rank 0 returned head.out.weight" in judged(untied, job)


def test_a_clipped_job_needs_the_right_norm():
    job = replace(JOB, clip=0.4)
    assert "any gradient norms" in judged(lambda _, all: [replace(one, gradient_norms=[]) for one in all], job)
    halved = judged(
        lambda _, all: [replace(one, gradient_norms=[n / 2 for n in one.gradient_norms]) for one in all], job
    )
    assert halved.startswith("gradient norm of step 1 is off by 5.0e-1")


def test_a_result_too_exact_for_its_precision():
    assert arithmetic.precision_shows(JOB, healthy()) == []
    assert "too exact for bf16" in arithmetic.precision_shows(JOB, healthy(replace(JOB, precision="fp32")))[0]


@pytest.mark.parametrize(
    ("layout", "change", "expected"),
    [
        (Layout(parameter_shards=2), {}, "rank 1 holds all parameters, and should hold about 1/2"),
        (Layout(), {"optimizer": Holding(PARAMETERS // 2, CPU)}, "rank 0 holds 50% of the optimizer state"),
        (Layout(optimizer_shards=2), {"optimizer": Holding(10, CPU)}, "all ranks together hold 0% of the optimizer"),
        (Layout(optimizer_shards=2), {"optimizer": Holding(PARAMETERS * 6 // 10, CPU)}, "should hold about 1/2"),
        (Layout(gradient_shards=2), {}, "the adapter observed none"),
        (Layout(), {"matmul_dtypes": frozenset({"float32"})}, "ranks 0 and 1: matmuls produced float32"),
        (Layout(), {"matmul_dtypes": frozenset()}, "matmuls produced none"),
        (Layout(), {"ranks": [0]}, "answered by 1 of 2 ranks"),
        (Layout(replicas=1), {}, "2 different shares of the data, and not 1"),
    ],
)
def test_what_did_not_take_effect(layout, change, expected):
    assert effect.against_layout(JOB, Layout(), healthy()) == []
    accounts = [replace(one, evidence=replace(one.evidence, **change)) for one in healthy()]
    assert expected in "\n".join(effect.against_layout(JOB, layout, accounts))


@pytest.mark.parametrize(
    ("held", "expected"),
    [(Holding(0, CPU), ""), (Holding(PARAMETERS, CPU), "100% of the gradients stayed whole"), (None, "did not watch")],
)
def test_zero_1_does_not_pass_for_zero_2(held, expected):
    accounts = [replace(one, evidence=replace(one.evidence, accumulated=held)) for one in healthy()]
    assert effect.between_micro_batches(JOB, Layout(), accounts) == []
    message = "\n".join(effect.between_micro_batches(JOB, Layout(reduces_each_micro_batch=True), accounts))
    assert expected in message if expected else message == ""


def test_evidence_on_cuda():
    job = replace(JOB, accelerator="cuda")

    def seen(layout, gpus=(0, 1), backend="nccl"):
        accounts = []
        for one, gpu in zip(healthy(), gpus, strict=True):
            held = Holding(PARAMETERS, frozenset({f"cuda:{gpu}"}))
            change = {"matmul_devices": held.devices, "parameters": held, "optimizer": held, "backend": backend}
            accounts.append(replace(one, evidence=replace(one.evidence, **change)))
        return "\n".join(effect.against_layout(job, layout, accounts))

    assert seen(Layout()) == ""
    assert seen(Layout(), gpus=(0, 0)) == "2 ranks computed on cuda:0"
    assert "through gloo, and not NCCL" in seen(Layout(), backend="gloo")
    assert "optimizer state on cuda:1, and not on cpu" in seen(Layout(optimizer_offloaded=True))
    assert "matmuls ran on cpu, not cuda" in "\n".join(effect.against_layout(job, Layout(), healthy()))


def test_one_bit_between_ranks_names_the_odd_one_out():
    first = healthy()[0]
    bias = first.weights["head.out.bias"].copy()
    bias[3] = np.nextafter(bias[3], np.float32(9))
    outlier = replace(first, weights=first.weights | {"head.out.bias": bias})
    assert identity.between_ranks(identity.replicas([first, first])) == []
    line = identity.between_ranks(identity.replicas([outlier, first, first]))[0]
    assert line.startswith("head.out.bias on rank 0 differs from that on ranks 1 and 2 in 1 of 61 elements")


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (lambda one: one, ""),
        (lambda one: replace(one, samples=[0, *one.samples[1:]]), "the data position was not restored"),
        (lambda one: replace(one, losses=one.losses * 2), "training ran 4 more steps"),
        (lambda one: replace(one, losses=[one.losses[0] + 1e-7, one.losses[1]]), "the loss of step 3 is"),
        (lambda one: scaled(one, JOB, 1.001, ["head.out.bias"]), "suspect the optimizer's state"),
    ],
)
def test_resuming(corrupt, expected):
    resumed = [corrupt(replace(one, losses=one.losses[2:], samples=one.samples[16:])) for one in healthy()]
    message = "\n".join(identity.after_resuming(JOB, healthy(), resumed, saved_at=2))
    assert expected in message if expected else message == ""


def test_resuming_proves_nothing_without_training():
    assert identity.unchanged(JOB, healthy()) == []
    assert "never changed" in identity.unchanged(JOB, [scaled(healthy()[0], JOB, 0)])[0]


@pytest.mark.parametrize(
    ("epochs", "evaluated", "expected"),
    [
        ([[[3, 0], [1, 2]], [[2, 1], [3, 0]]], list(range(37)), ""),
        ([[[3, 0], [1, 2]], [[3, 0], [3, 0]]], None, "epoch 1 left out 2 of 4 samples: 1 and 2"),
        ([[[3, 0], [3, 0]], [[2, 1], [2, 1]]], None, "the same order as the first"),
        ([[[0, 2], [1, 2]], [[1, 3], [3, 0]]], None, "epoch 1 was not shuffled"),
        ([[[3, 0], [1, 2]], [[2, 1], [3, 0]]], [*range(37), 0], "38 results for 37 samples"),
        ([[], []], None, "did not return two epochs"),
    ],
)
def test_loading(epochs, evaluated, expected):
    readings = [Reading(epochs=own, evaluated=evaluated) for own in epochs]
    message = "\n".join(loading.against_dataset(replace(JOB, samples=4), readings))
    assert expected in message if expected else message == ""


@pytest.mark.parametrize(
    ("scales", "expected"),
    [([8, 4, 4, 4], ""), ([8, 7, 7, 7], "did not halve"), ([8, 4, 2, 1], "after the overflow"), ([], "0 loss scales")],
)
def test_scaling(scales, expected):
    first, second = healthy()
    accounts = [replace(first, loss_scales=[8, 4, 4, 4]), replace(second, loss_scales=scales)]
    message = "\n".join(scaling.around_overflow(JOB, accounts, step=1))
    assert (message.startswith("rank 1") and expected in message) if expected else message == ""


def test_a_loss_scale_must_reach_the_gradients_and_grow():
    job = replace(JOB, precision="fp16")

    def accounts(logit_gradient, scales):
        change = {"matmul_dtypes": frozenset({"float16"}), "logit_gradient": logit_gradient}
        return [replace(one, loss_scales=scales, evidence=replace(one.evidence, **change)) for one in healthy()]

    assert effect.against_layout(job, Layout(), accounts(20.0, [1024])) == []
    assert "never reached the gradients" in effect.against_layout(job, Layout(), accounts(0.02, [1024]))[0]
    assert scaling.grew(job, accounts(20.0, [1024, 2048])) == []
    assert "never grew" in scaling.grew(job, accounts(20.0, [1024, 1024]))[0]
    assert "started at 65536, and not at 1024" in scaling.grew(job, accounts(20.0, [65536, 65536]))[0]
