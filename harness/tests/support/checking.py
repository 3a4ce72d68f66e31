"""Running `trainmatrix check` on the scripts beside this file, healthy or with a mistake of the catalogue."""

import functools
import json
import os
import re
import shlex
import tomllib
from pathlib import Path

from support.runs import Project
from trainmatrix.runtimes.venv import VenvRuntime
from trainmatrix.stacks.needs import Needs, RuntimeOptions

SCRIPTS = Path(__file__).with_name("scripts")
MISTAKES = tomllib.loads((SCRIPTS / "mistakes.toml").read_text())
_PLAIN = "plain.py --batch {8/devices} --accumulate 2 --precision {precision} --seed {seed} --strategy"
_TRAINER = "--output_dir {scratch} --use_cpu --seed {seed} --per_device_train_batch_size {8/devices} {bf16:--bf16}"
HEALTHY = {
    **{name: f"{_PLAIN} {name}" for name in ("ddp", "zero1", "fsdp", "fsdp-views", "fsdp2", "compile")},
    **{
        f"deepspeed-zero{stage}": f"with_deepspeed.py --stage {stage} --precision {{precision}} --seed {{seed}}"
        for stage in (2, 3)
    },
    "trainer-lora": f"with_trainer.py llama {_TRAINER} --gradient_accumulation_steps 2 --learning_rate 1e-3",
    "lightning": "with_lightning.py --devices {devices} --seed {seed} {bf16:--precision bf16-mixed}",
}
_IMAGES = {"with_deepspeed.py": "deepspeed", "with_trainer.py": "transformers", "with_lightning.py": "lightning"}


@functools.cache
def programs_of(image):
    runtime = VenvRuntime(RuntimeOptions(run="tests", accelerator="cpu"))
    return runtime.prepare(Needs(suite=image, directory=SCRIPTS, image=image), lambda _: None).python.parent


def check(folder, command, *options, edits=()):
    """Returns how the command ended, and the record. The script's python is on the PATH, as a user's would be."""
    script, *arguments = shlex.split(command)
    text = (SCRIPTS / script).read_text()
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.py").write_text(text)
    with Project(folder) as project:
        project.env["PATH"] = f"{programs_of(_IMAGES.get(script, 'torch'))}{os.pathsep}{project.env['PATH']}"
        ended = project.command("check", "--accelerator", "cpu", *options, "--", "train.py", *arguments)
        assert (folder / "results/latest").exists(), ended.stdout
    return ended, json.loads((folder / "results/latest/results.json").read_text())


def try_mistake(folder, name):
    """Returns whether the mistake was caught as the catalogue says, and the message."""
    mistake = MISTAKES[name]
    script = mistake.get("script", "plain.py")
    arguments = mistake.get("arguments", "--batch {16/devices}") + " --precision {precision}" * (script == "plain.py")
    cell = ["--devices", str(mistake.get("devices", 2)), "--precision", mistake.get("precision", "fp32")]
    ended, record = check(folder, f"{script} {arguments}", *cell, "-k", mistake["check"], edits=mistake["edits"])
    (result,) = record["cells"]
    message = result["checks"][0]["message"] if result["checks"] else result["reason"]
    expected = (1, "failed") if mistake.get("judged", True) else (3, "skipped")
    return (ended.returncode, result["outcome"]) == expected and bool(re.search(mistake["says"], message)), message
