import math

import pytest

from support.records import cell, record
from support.runs import Project, matrix
from trainmatrix.analysis.compare import Kind, compare, doubts
from trainmatrix.results.record import Check, Fingerprint
from trainmatrix_kit.wire.fingerprints import Entry, pack

TRACKING = """
import os

def test_it(cell):
    cell.track("perplexity", float(os.environ["VALUE"]), tolerance=0.01)
"""


def run(factor=1.0, *, start=1.0, samples=1.0, tolerance=0.01, **fields):
    entries = [Entry(4.0, 0.01, [1.0] * 16), Entry(4.0, tolerance, [factor] * 16)]
    steady = pack([entries[0]] * 2)
    steps = Fingerprint(tensors=["a", "b"], gradients=[steady, pack(entries)], samples=[[samples]] * 2, start=[start])
    return record(
        cell("train/default/fp32/1", checks=[Check(name="it", outcome="passed", fingerprint=steps)]), **fields
    )


def test_drift_past_the_noise_names_the_tensor_and_the_step():
    assert compare(run(), run(1.002)) == []
    assert compare(run(tolerance=math.inf), run(5.0)) == []
    (change,) = compare(run(), run(0.5))
    assert change.regression
    assert change.detail.startswith("gradient of b in step 2 drifted by 5.0e-1")
    assert compare(run(), run(math.nan))[0].regression


@pytest.mark.parametrize(
    ("other", "says"), [({"start": 2.0}, "same weights"), ({"samples": 2.0}, "same samples"), ({"seed": 1}, "seeds")]
)
def test_runs_with_other_inputs_are_inconclusive(other, says):
    before, after = run(), run(0.5, **other)
    (change,) = compare(before, after)
    assert (change.kind, change.regression, says in change.detail) == (Kind.NOT_COMPARABLE, False, True)
    assert doubts(before, after, [change])


def test_a_recorded_loss_that_jumps_is_a_regression_and_another_number_is_listed():
    def recorded(**evidence):
        return record(cell("mine/ddp/fp32/1", checks=[Check(name="it", outcome="passed", evidence=evidence)]))

    changes = compare(recorded(loss=4.1, seconds=1, ok=True), recorded(loss=88, seconds=2, ok=False))
    assert [(one.detail, one.regression) for one in changes] == [
        ("loss went from 4.1 to 88", True),
        ("seconds went from 1 to 2", False),
    ]
    assert compare(recorded(loss=4.1), recorded(loss=4.2)) == []


def test_tracked_numbers_are_held_against_the_first_stack_also_across_shards(tmp_path):
    values = {"old": 10, "near": 10.05, "far": 11}
    (tmp_path / "trainmatrix.toml").write_text("".join(f"[stack.{k}]\nenv.VALUE = {v}\n" for k, v in values.items()))
    with Project(tmp_path) as project:
        project.suite("mine", matrix("ddp"), TRACKING)
        ended = project.run()
        assert list(project.outcomes().values()) == ["passed", "passed", "failed"]
        assert ended.returncode == 1 and "perplexity went from 10 to 11" in ended.stdout
        assert "again: trainmatrix run 'mine/ddp/fp32/1+stack=*' " in ended.stdout and " -k " not in ended.stdout
        shards = [project.run("--shard", f"{k}/3", "--results", f"part{k}").returncode for k in (1, 2, 3)]
        merged = project.command("merge", *(f"part{k}/latest" for k in (1, 2, 3)), "--out", "all")
    assert (shards, merged.returncode) == ([0, 0, 0], 1)
    assert "perplexity went from 10 to 11" in merged.stdout
