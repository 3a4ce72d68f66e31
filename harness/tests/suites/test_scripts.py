"""`trainmatrix check` on real ranks. `nox -s scripts` tries the whole catalogue, and every healthy script."""

import subprocess

import pytest

from support.checking import HEALTHY, MISTAKES, SCRIPTS, check, programs_of, try_mistake
from support.runs import Project
from trainmatrix.base.resources import KIT

pytestmark = pytest.mark.frameworks

SKETCHES = """
import math, torch
from trainmatrix_kit.probe.sketches import sketch

torch.manual_seed(0)
for size in (1, 126, 127, 128, 5000, 200_001):
    whole = torch.randn(size)
    cuts = [0, *sorted(torch.randint(size + 1, (3,)).tolist()), size]
    parts = [sketch(whole[start:end], start) for start, end in zip(cuts, cuts[1:])]
    values, squares = sketch(whole)
    assert math.dist(values, map(sum, zip(*(part for part, _ in parts)))) < 1e-9
    assert math.isclose(squares, sum(part for _, part in parts))
    assert math.isclose(squares, whole.double().square().sum())
    assert 0.75 < math.hypot(*values) / math.sqrt(squares) < 1.25
"""


def test_the_sketches_of_shards_add_up_and_keep_the_norm():
    subprocess.run([programs_of("torch") / "python", "-c", SKETCHES], cwd=KIT.parent, check=True)


def test_every_mistake_edits_a_line_that_its_script_has():
    for name, mistake in MISTAKES.items():
        text = (SCRIPTS / mistake.get("script", "plain.py")).read_text()
        assert [old for old, _ in mistake["edits"] if text.count(old) != 1] == [], name


@pytest.mark.parametrize("name", ["summed-loss", "layer-mixes-samples", "head-in-no-optimizer", "batch-not-divided"])
def test_a_mistake_is_named(tmp_path, name):
    caught, message = try_mistake(tmp_path, name)
    assert caught, message


@pytest.mark.parametrize(("name", "precision"), [("fsdp", "fp16"), ("deepspeed-zero3", "bf16")])
def test_a_healthy_sharded_script_passes(tmp_path, name, precision):
    ended, record = check(tmp_path, HEALTHY[name], "--devices", "2", "--precision", precision)
    assert ended.returncode == 0, ended.stdout
    checks = {one["name"]: one for one in record["cells"][0]["checks"]}
    held = checks["test_took_effect"]["evidence"]
    assert max(held["parameters held by each rank"]) < 0.6 * held["parameters"]
    assert checks["test_matches_one_device"]["evidence"]["steps compared"] == 4


def test_a_script_that_shuffles_otherwise_on_one_device_and_keeps_an_average_passes(tmp_path):
    average = "        [a.lerp_(b.data, 0.1) for a, b in zip(teacher.parameters(), model.parameters())]\n"
    edits = [
        ("sampler=sampler", "sampler=sampler if world > 1 else None, shuffle=world == 1"),
        ("dtype = ", "teacher = __import__('copy').deepcopy(model).requires_grad_(False)\ndtype = "),
        ("logits = model(x)", "logits = model(x) - teacher(x) / 2"),
        ("        schedule.step()\n", average),
    ]
    ended, _ = check(tmp_path, HEALTHY["ddp"], "--devices", "2", edits=edits)
    assert ended.returncode == 0, ended.stdout
    assert "that run was given the ranks' order" in ended.stdout


def test_a_stack_that_changes_a_gradient_fails_against_the_baseline(tmp_path):
    (tmp_path / "trainmatrix.toml").write_text('[stack.old]\n[stack.new]\nenv = { GAIN = "1.01" }\n')
    hook = 'model.head.bias.register_hook(lambda gradient: gradient * float(os.environ.get("GAIN", 1)))\ndtype = '
    ended, record = check(tmp_path, HEALTHY["ddp"], "--devices", "1", "--steps", "2", edits=[("dtype = ", hook)])
    outcomes = {cell["id"]: cell["outcome"] for cell in record["cells"]}
    assert outcomes == {"train/default/fp32/1+stack=old": "passed", "train/default/fp32/1+stack=new": "failed"}
    assert ended.returncode == 1
    assert "gradient of head.bias in step 1 drifted by" in ended.stdout
    assert "1 of 19 tensors; it is 1.01 times what it was" in ended.stdout


def test_a_script_that_never_steps_has_not_passed(tmp_path):
    edits = [("        scaler.step(optimizer)\n", ""), ("range(3)", "range(1)")]
    ended, record = check(tmp_path, HEALTHY["ddp"], "--devices", "1", edits=edits)
    assert (ended.returncode, record["cells"][0]["outcome"]) == (1, "crashed")
    assert "never stepped an optimizer after its backward passes; its last output: epoch 0: loss" in ended.stdout


def test_a_built_in_failure_names_its_layer(tmp_path):
    with Project(tmp_path, "venv") as project:
        options = ["--runtime", "venv", "--accelerator", "cpu", "--fault", "one-rank-off-by-three-percent"]
        project.command("selftest", "torch/single/fp32/1", *options)
    (record,) = project.results.glob("*/results.json")
    assert "it begins in blocks.0.attention: its input agrees, and its output is off" in record.read_text()
