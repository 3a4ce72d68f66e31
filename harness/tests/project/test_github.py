"""The workflows and the action: their own commands, run in order on a tiny suite."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import yaml

from support.runs import Project, matrix

ROOT = Path(__file__).parents[3]
GITHUB = ROOT / ".github"
WORKFLOW = yaml.safe_load((GITHUB / "workflows/matrix.yml").read_text())
ACTION = yaml.safe_load((GITHUB / "actions/matrix/action.yml").read_text())
NO_INPUTS = {
    f"TRAINMATRIX_{name.upper()}": "" for name in ("with", "stacks", "versions", "image", "python", "requirements")
}


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        toml = matrix("good", "bad", "absent", devices=[1, 2]) + '[[rule]]\ncells = "*/absent"\nunsupported = "no"'
        project.suite("tiny", toml, "def test_it(cell): assert cell.id != 'tiny/bad/fp32/2'")
        yield project


class Job:
    def __init__(self, project, name, steps):
        self.project, self.steps, self.temp = project, steps, project.folder / name
        self.temp.mkdir()

    def step(self, step_id, **variables):
        """`variables` stands for the step's expressions, so each of those must be given."""
        (step,) = [step for step in self.steps if step.get("id") == step_id]
        assert step.get("env", {}).keys() <= variables.keys()
        runner = {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "GITHUB_ACTIONS": "true",
            "RUNNER_TEMP": str(self.temp),
            "GITHUB_OUTPUT": str(self.temp / "output"),
            "GITHUB_STEP_SUMMARY": str(self.temp / "summary"),
            "DOCKER_HOST": f"unix://{self.temp}/absent.sock",
            "TRAINMATRIX_SUITES": "suites",
            "TRAINMATRIX_RUNTIME": "current",
            "TRAINMATRIX_ACCELERATOR": "cpu",
        }
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        env = self.project.env | runner | variables
        done = subprocess.run(command, cwd=self.project.folder, env=env, capture_output=True, text=True, check=False)
        if step.get("continue-on-error"):
            done.returncode = 0
        return done

    def output(self, name):
        return dict(line.split("=", 1) for line in (self.temp / "output").read_text().splitlines())[name]


def job(project, name, copy=""):
    return Job(project, name + copy, WORKFLOW["jobs"][name]["steps"])


def cells(folder):
    listed = json.loads((folder / "results.json").read_text())["cells"]
    return sorted((cell["id"], cell["outcome"], [(c["name"], c["outcome"]) for c in cell["checks"]]) for cell in listed)


@pytest.mark.skipif(not shutil.which("jq"), reason="jq, which GitHub's runners have, is not installed")
def test_merged_shards_equal_an_unsharded_run_and_a_missing_one_fails(project):
    plan, merge = job(project, "plan"), job(project, "merge")
    assert plan.step("plan", WANTED="2; touch hacked").returncode == 2
    assert plan.step("plan", WANTED="9", TRAINMATRIX_PATTERNS="tiny/good tiny/absent").returncode == 0
    assert json.loads(plan.output("shards")) == ["1/2", "2/2"]
    assert plan.step("plan", WANTED="3").returncode == 0
    codes = []
    for index, share in enumerate(json.loads(plan.output("shards"))):
        shard = job(project, "shard", str(index))
        codes.append(shard.step("shard", SHARD=share).returncode)
        shutil.copytree(shard.temp / "results/latest", merge.temp / f"shards/shard-{index}")
    assert sorted(codes) == [0, 0, 1]

    merged = merge.step("merge")
    assert (merged.returncode, project.run().returncode) == (1, 1)
    assert cells(merge.temp / "report") == cells(project.results / "latest")
    assert re.search(r"^::error title=.*tiny/bad/fp32/2", merged.stdout, re.MULTILINE)
    assert merge.step("summary").returncode == 0
    assert (merge.temp / "summary").read_text() == (merge.temp / "report/summary.md").read_text()

    shutil.rmtree(merge.temp / f"shards/shard-{codes.index(1)}")
    assert merge.step("merge").returncode == 3
    assert ("tiny/bad/fp32/2", "not-run", []) in cells(merge.temp / "report")
    shutil.rmtree(merge.temp / "shards")
    assert merge.step("merge").returncode != 0


def test_a_shard_fails_its_job_unless_it_passed_or_had_nothing_to_run(project):
    project.suite("unbuilt", 'requirements = ["./absent"]\n' + matrix("a"))
    project.suite("large", matrix("a", devices=8))
    codes = {}
    for pattern in ("tiny/bad", "unbuilt", "large"):
        shard = job(project, "shard", str(len(codes)))
        runtime = "venv" if pattern == "unbuilt" else "current"
        done = shard.step("shard", SHARD="1/1", TRAINMATRIX_PATTERNS=pattern, TRAINMATRIX_RUNTIME=runtime)
        codes[pattern] = done.returncode
    assert codes == {"tiny/bad": 1, "unbuilt": 3, "large": 0}
    assert cells(shard.temp / "results/latest") == [("large/a/fp32/8", "skipped", [])]


@pytest.mark.parametrize(
    ("given", "leg", "legs", "name"),
    [
        ("trainmatrix", "0", "1", "trainmatrix"),
        ("trainmatrix", "", "", "trainmatrix"),
        ("trainmatrix", "0", "2", "trainmatrix-training-0"),
        ("trainmatrix", "1", "2", "trainmatrix-training-1"),
        ("mine", "1", "2", "mine"),
    ],
)
def test_the_legs_of_a_matrix_upload_under_different_names(project, given, leg, legs, name):
    action = Job(project, "action", ACTION["runs"]["steps"])
    assert action.step("artifact", NAME=given, LEG=leg, LEGS=legs, GITHUB_JOB="training").returncode == 0
    assert action.output("name") == name


def test_the_action_splits_its_arguments_and_runs_none_of_them(project):
    action = Job(project, "action", ACTION["runs"]["steps"])
    inputs = NO_INPUTS | {"TRAINMATRIX_PATTERNS": "tiny/good/*/1", "TRAINMATRIX_SUITES": "suites"}
    done = action.step("run", ARGS="--env 'NOTE=a $(touch ran) b'\n--seed 3", **inputs)
    assert done.returncode == 0, done.stdout + done.stderr
    record = json.loads(Path(action.output("report"), "results.json").read_text())
    assert (record["env"], record["seed"], len(record["cells"])) == ({"NOTE": "a $(touch ran) b"}, 3, 1)
    assert action.step("summary", REPORT=action.output("report")).returncode == 0
    assert (action.temp / "summary").read_text() == Path(action.output("report"), "summary.md").read_text()


def test_the_workflow_and_the_action_take_stacks(project):
    (project.folder / "trainmatrix.toml").write_text("[stack.a]\n[stack.b]\nenv.B = 1\n[stack.c]")
    inputs = NO_INPUTS | {"TRAINMATRIX_PATTERNS": "tiny/good/*/1", "TRAINMATRIX_STACKS": "a b"}
    assert inputs.keys() - {"TRAINMATRIX_PYTHON"} == WORKFLOW["env"].keys()
    action, merge = Job(project, "action", ACTION["runs"]["steps"]), job(project, "merge")
    assert action.step("run", ARGS="", TRAINMATRIX_SUITES="suites", **inputs).returncode == 0
    for index in (1, 2):
        shard = job(project, "shard", str(index))
        assert shard.step("shard", SHARD=f"{index}/2", **inputs).returncode == 0
        shutil.copytree(shard.temp / "results/latest", merge.temp / f"shards/shard-{index}")
    assert merge.step("merge").returncode == 0
    assert cells(merge.temp / "report") == cells(Path(action.output("report")))
    assert [name for name, *_ in cells(merge.temp / "report")] == [f"tiny/good/fp32/1+stack={name}" for name in "ab"]
    assert "Stack b against a" in (merge.temp / "report/summary.md").read_text()


@pytest.mark.parametrize("path", sorted(GITHUB.glob("*/**/*.yml")), ids=lambda path: str(path.relative_to(GITHUB)))
def test_no_expression_is_pasted_into_a_shell_and_no_fork_reaches_our_runners(path):
    file = yaml.safe_load(path.read_text())
    jobs = list(file.get("jobs", {}).values()) or [file["runs"]]
    assert not [step for job in jobs for step in job["steps"] if "${{" in step.get("run", "")]
    if "jobs" in file:
        assert file["permissions"] == {"contents": "read"}
    if any("self-hosted" in job.get("runs-on", ()) for job in jobs):
        assert file[True].keys() == {"schedule", "workflow_dispatch"}  # YAML reads the key `on` as true


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_actionlint_passes():
    done = subprocess.run(["actionlint"], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
