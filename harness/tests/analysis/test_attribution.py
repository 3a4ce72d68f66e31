import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.records import cell, matrix, record
from trainmatrix.analysis.attribution import attribute
from trainmatrix.results.record import Outcome


@pytest.mark.parametrize(
    ("fails", "expected"),
    [
        (lambda s, t, p, d: True, "every cell"),
        (lambda s, t, p, d: p == "bf16", "every bf16 cell"),
        (lambda s, t, p, d: p == "bf16" and d > 1, "every bf16 cell with 2 or more devices"),
        (lambda s, t, p, d: p != "fp32", "every bf16 or fp16 cell"),
        (lambda s, t, p, d: d == 1, "every cell with 1 device"),
        (lambda s, t, p, d: d < 4, "every cell with at most 2 devices"),
        (lambda s, t, p, d: (s, t) == ("torch", "fsdp2"), "every torch fsdp2 cell"),
        (lambda s, t, p, d: s == "deepspeed" or p == "fp16", "every fp16 cell, and every deepspeed cell"),
        (lambda s, t, p, d: (s, t, p, d) == ("torch", "ddp", "bf16", 2), None),
    ],
)
def test_the_smallest_description(fails, expected):
    [cause] = attribute(matrix(fails)).causes
    assert cause.description == expected


def test_one_passing_cell_rules_a_description_out_and_a_skipped_one_does_not():
    run = matrix(lambda s, t, p, d: p == "bf16")
    odd = next(each for each in run.cells if each.id == "deepspeed/fsdp2/bf16/4")
    odd.outcome = Outcome.SKIPPED
    assert attribute(run).causes[0].where == "every bf16 cell (11 cells)"
    odd.outcome = Outcome.FLAKY
    assert attribute(run).causes[0].description == "the bf16 cells other than deepspeed/fsdp2/bf16/4"


def test_a_bad_gpu_is_named():
    run = matrix(lambda *_: False, devices=(1, 2))
    for place, each in enumerate(run.cells):
        gpus = [f"GPU-{(place + rank) % 5}" for rank in range(int(each.id[-1]))]
        run.cells[place] = cell(each.id, "failed" if "GPU-3" in gpus else "passed", gpus=gpus)
    assert attribute(run).causes[0].description == "only cells that used GPU-3"


def test_causes_are_told_apart_but_not_by_their_numbers_or_tensors():
    found = attribute(
        record(
            cell("s/ddp/fp32/2"),
            cell("s/ddp/bf16/1", "failed", message="update of blocks.1.bias is off by 5.0e-1", error=0.5),
            cell("s/ddp/bf16/2", "failed", message="loss of step 3 is not finite", error=3.0),
            cell("s/tp/bf16/2", "crashed", message="rank 0 died of signal 11"),
            cell("s/tp/bf16/4", "crashed", message="rank 3 died of signal 11"),
        )
    )
    assert [cause.description for cause in found.causes] == ["every ddp bf16 cell", "every tp cell"]
    assert found.overall == "every bf16 cell (4 cells), in 2 ways"


def fits(description, name):
    """Reads the words as a person would, without the code that wrote them."""
    *axes, devices = name.split("/")
    description, _, exceptions = description.partition(" other than ")
    if name in exceptions.split(" and "):
        return False
    before, after = re.fullmatch(r"(?:every|the) ?(.*?) ?cells?(?: with (.*))?", description).groups()
    if not all({*group.split("|")} & {*axes} for group in before.replace(" or ", "|").split()):
        return False
    numbers = [int(number) for number in re.findall(r"\d+", after or "")]
    if after and "or more" in after:
        return int(devices) >= numbers[0]
    return not after or (int(devices) <= numbers[0] if "at most" in after else int(devices) in numbers)


PARTS = st.sets(st.sampled_from(["torch", "deepspeed", "ddp", "fsdp2", "fp32", "bf16", "fp16", 1, 2, 4]), max_size=4)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(PARTS, min_size=1, max_size=4))
def test_a_description_covers_its_cells_and_no_passing_one(faults):
    run = matrix(lambda *at: any(fault <= {*at} for fault in faults))
    for cause in attribute(run).causes:
        if cause.description:
            parts = cause.description.split(", and ")
            assert [each.id for each in run.cells if any(fits(part, each.id) for part in parts)] == cause.cells


def test_one_fault_is_one_cause_whichever_ranks_it_names():
    starts = ["", "rank 0: ", "ranks 0 and 1: ", "rank 1: ranks 0, 1, 2 and 3: ", "ranks 0, 1, 2 and 8 more: "]
    cells = [
        cell(f"s/ddp/bf16/{n}", "failed", message=f"{start}matmuls produced float32")
        for n, start in enumerate(starts, 1)
    ]
    cells[0].checks[1].outcome = "failed"
    (cause,) = attribute(record(*cells)).causes
    assert cause.what == "test_matches_reference and 1 more failed, e.g. matmuls produced float32"


@pytest.mark.parametrize("error", [0.5, None], ids=["past its limit", "not measured"])
def test_faults_that_need_different_traits_are_different_causes(error):
    messages = [
        "fails only with resuming and FSDP 1: update of head.bias is off by 5.0e-1",
        "rank 1: fails only with resuming and FSDP 1: update of embed.weight is off by 2.0e-1",
        "fails only with resuming and FSDP 2: update of head.bias is off by 5.0e-1",
        "fails only with AdamW: update of head.bias is off by 5.0e-1",
    ]
    cells = [cell(f"s/ddp/bf16/{n}", "failed", message=text, error=error) for n, text in enumerate(messages, 1)]
    causes = attribute(record(*cells)).causes
    assert [[name[-1] for name in cause.cells] for cause in causes] == [["1", "2"], ["3"], ["4"]]
