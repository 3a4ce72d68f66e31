"""`trainmatrix check` with scripts that need no framework: what they are started with, and how they can go wrong."""

import json
import os
import re
import sys

import pytest

from support.runs import MARK, Project

REPORTING = """
import json, os, sys
facts = {"arguments": sys.argv[1:], "name": __name__, "folder": os.getcwd(), "scratch": os.path.isdir(sys.argv[1])}
with open(f"seen-{os.environ['TRAINMATRIX_PRECISION']}-{os.environ['WORLD_SIZE']}-{os.environ['RANK']}", "w") as file:
    json.dump(facts, file)
"""


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as made:
        made.env["PATH"] = f"{os.path.dirname(sys.executable)}{os.pathsep}{made.env['PATH']}"
        yield made


def check(project, text, options, *words):
    (project.folder / "train.py").write_text(text)
    given = ["--accelerator", "cpu", "--env", f"{MARK}={project.mark}", *options.split()]
    return project.finish(project.spawn([sys.executable, "-m", "trainmatrix", "check", *given, "--", *words]))


@pytest.mark.parametrize("start", [["train.py"], ["-m", "train"]])
def test_each_rank_gets_its_arguments_and_no_such_script_passes(project, start):
    ended = check(project, REPORTING, "--precision fp32,bf16", *start, "{scratch}", "{16/devices}", "{bf16:--a", "b}")
    assert ended.returncode == 1
    names = [f"train/default/{precision}/{devices}" for precision in ("fp32", "bf16") for devices in (1, 2)]
    assert project.outcomes() == dict.fromkeys(names, "crashed")
    assert "ended without importing torch" in ended.stdout
    seen = json.loads((project.folder / "seen-bf16-2-1").read_text())
    scratch = seen["arguments"].pop(0)
    assert seen == {"arguments": ["8", "--a", "b"], "name": "__main__", "folder": str(project.folder), "scratch": True}
    assert not os.path.exists(scratch)
    assert json.loads((project.folder / "seen-fp32-1-0").read_text())["arguments"][1:] == ["16"]


def test_a_failing_rank_ends_the_others_and_is_quoted(project):
    text = "import os, sys, time\nif os.environ['RANK'] == '1':\n    sys.exit('no such dataset')\ntime.sleep(600)"
    ended = check(project, text, "--devices 2", "train.py")
    reason = project.cells()["train/default/fp32/2"]["reason"]
    assert reason == "rank 1 of the script exited with code 1; its last output: no such dataset"
    assert (ended.returncode, project.leftovers()) == (1, [])


def test_a_hang_shows_the_last_output_and_the_line(project):
    text = "import time\nprint('loading', end='')\ntime.sleep(600)"
    ended = check(project, text, "--devices 1 --timeout 6", "train.py")
    assert project.outcomes() == {"train/default/fp32/1": "timed-out"}
    assert "its last output: loading" in ended.stdout and 'train.py", line 3' in ended.stdout
    assert project.leftovers() == []


def test_a_secret_argument_is_stored_nowhere(project):
    secret = "hf_0123456789abcdefghij"
    ended = check(project, "import sys\nsys.exit(str(sys.argv))", "--devices 1", "train.py", "--hub_token", secret)
    files = [path.read_text() for path in project.results.rglob("*") if path.is_file()]
    assert "--hub_token" in ended.stdout and not any(secret in text for text in (ended.stdout, *files))
    again = project.command("check", "--failed")
    assert again.returncode == 2 and "Give again" in again.stdout


def test_a_suite_file_runs_its_script_and_none_of_its_tests(project):
    project.suite(
        "mine", 'script = ["train.py", "{mode}"]\n[matrix]\naxes.mode = ["a"]', train="raise SystemExit('in a')"
    )
    project.run()
    cell = project.cells()["mine/default/fp32/1+mode=a"]
    assert cell["reason"].endswith("in a") and cell["checks"][0]["name"] == "test_trains"


@pytest.mark.parametrize(
    ("options", "words", "says"),
    [
        ("", ["train.py", "{device}"], "Did you mean {devices}?"),
        ("--devices 3", ["train.py", "{16/devices}"], "leaves a remainder on 3 devices"),
        ("", ["trian.py"], "names trian.py, which is not in"),
        ("", ["torchrun", "train.py"], "Give only the script"),
        ("--precision fp8", ["train.py"], "cannot be 'fp8'"),
        ("--devices 1,x", ["train.py"], "--devices must be a whole number"),
        ("", [], "Give a script"),
    ],
)
def test_bad_usage_runs_nothing(project, options, words, says):
    ended = check(project, "", options, *words)
    assert (ended.returncode, project.results.exists()) == (2, False)
    assert says in ended.stdout


def test_a_long_cell_shows_its_latest_line(project):
    (project.folder / "train.py").write_text(
        "import time\nprint('a', end='\\r')\nprint('loading', flush=True)\ntime.sleep(4)"
    )
    sooner = (
        "import trainmatrix.cli.progress as it, trainmatrix.__main__ as start; it._OUTPUT_SECONDS = 0; start.main()"
    )
    words = ["check", "--accelerator", "cpu", "--devices", "1", "--", "train.py"]
    ended = project.finish(project.spawn([sys.executable, "-c", sooner, *words]))
    assert re.search(
        r"^train/default/fp32/1, after \d+ s, in test_\w+: \[rank 0\] loading$", ended.stdout, re.MULTILINE
    )
