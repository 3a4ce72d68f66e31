"""The built-in suites, on real ranks in their own environments."""

import ast
import re
import shutil

import pytest

from support.runs import Project
from trainmatrix.base import resources
from trainmatrix.config.suites import find_suites
from trainmatrix.workflows.selftest import read_faults

ONE_CELL_OF_EACH = [
    "torch/fsdp2/fp16/2",
    "accelerate/ddp/bf16/2",
    "deepspeed/zero3/bf16/2",
    "lightning/ddp/bf16/2",
    "transformers/deepspeed-zero2/fp32/2",
    "paddle/ddp/fp32/2",
]
# This breaks DDP as a bad release would: on import, and without using anything of trainmatrix.
BROKEN_ALL_REDUCE = """
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel as DDP

def init(self, *args, original=DDP.__init__, **kwargs):
    original(self, *args, **kwargs)
    self.register_comm_hook(None, noop_hook)

DDP.__init__ = init
"""
SCANNED_OBJECTS = """
import gc

def test_scanned(trials):
    counts = []
    for _ in range(5):
        trials.attempt(trials.job(steps=1))
        counts.append(len(gc.get_objects()))
    assert counts[-1] < 1.2 * counts[1], counts
"""
OWN_GRAPH_CACHE = """
from pathlib import Path
from torch._inductor.runtime.runtime_utils import cache_dir

def test_cache(cell):
    assert Path(cache_dir()).is_relative_to(cell.scratch)
"""
TF32_LEFT_ON = """
from dataclasses import replace
import torch
from arguments import training_arguments

def test_reset(trials, tmp_path):
    torch.backends.cuda.matmul.allow_tf32 = True
    training_arguments(replace(trials.job(), accelerator="cuda"), tmp_path, use_cpu=True)
    assert not torch.backends.cuda.matmul.allow_tf32
"""
WAITING_FOR_A_CORE = """
import time
import torch
import training

def test_waiting(monkeypatch):
    monkeypatch.setattr(training, "synchronize", lambda device: time.sleep(0.3))
    assert 0 < training.train("fp32", 0, torch.device("cpu")).fastest_step < 0.3
"""


def run(project, *words):
    return project.command("run", "--runtime", project.runtime, "--accelerator", "cpu", *words)


def inside_suite(folder, name, tests):
    """Runs these tests alone in a copy of the cell's suite. Returns why the cell went wrong, or its outcome."""
    suite = name.partition("/")[0]
    with Project(folder, "venv") as project:
        # Its rules may name reproducers in other suites.
        copies = shutil.copytree(resources.SUITES, project.folder / "suites", dirs_exist_ok=True)
        (copies / suite / "test_inside.py").write_text(tests)
        project.run(name, "-k", "test_inside")
        return project.cells()[name]["reason"] or project.outcomes()[name]


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ONE_CELL_OF_EACH)
def test_two_ranks_pass_the_common_checks(tmp_path, name):
    with Project(tmp_path, "venv") as project:
        ended = run(project, name, "-k", "test_common and not (test_combinations or test_loaders)")
        assert project.outcomes() == {name: "passed"}, ended.stdout
        assert sum(check["outcome"] == "passed" for check in project.cells()[name]["checks"]) >= 7
        phases = project.cells()[name]["phases"]
        assert (phases["cuda"], bool(phases["process_group"])) == (None, not name.startswith("paddle"))


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("name", "check", "launcher"),
    [
        ("lightning/ddp-spawn/bf16/2", "test_matches_reference", "ddp_spawn"),
        ("transformers/fsdp-full-shard/bf16/2", "sharded-accelerate", "accelerate launch"),
    ],
)
def test_a_real_launcher_starts_warm_ranks(tmp_path, name, check, launcher):
    with Project(tmp_path, "venv") as project:
        ended = run(project, name, "-k", check)
        assert project.outcomes() == {name: "passed"}, ended.stdout
        assert project.cells()[name]["notes"] == [f"{launcher} started warm ranks, which are forks of the worker"]
        assert project.leftovers() == []


@pytest.mark.frameworks
def test_deepspeeds_old_engines_do_not_slow_its_later_jobs(tmp_path):
    assert inside_suite(tmp_path, "deepspeed/zero3/fp32/1", SCANNED_OBJECTS) == "passed"


@pytest.mark.frameworks
def test_cells_do_not_share_torchs_compiled_graphs(tmp_path):
    assert inside_suite(tmp_path, "collectives/default/fp32/1", OWN_GRAPH_CACHE) == "passed"


@pytest.mark.frameworks
def test_a_trainer_on_cuda_does_not_inherit_tf32_from_the_job_before(tmp_path):
    assert inside_suite(tmp_path, "transformers/single/fp32/1", TF32_LEFT_ON) == "passed"


@pytest.mark.frameworks
def test_a_cpu_is_not_charged_for_the_time_that_its_rank_waits(tmp_path):
    assert inside_suite(tmp_path, "collectives/default/fp32/1", WAITING_FOR_A_CORE) == "passed"


@pytest.mark.frameworks
def test_torch_honours_its_traits_and_its_live_bugs_hide_none_of_them(tmp_path):
    with Project(tmp_path, "venv") as project:
        ended = run(project, "torch/single/bf16/1", "-k", "test_combinations")
        assert project.outcomes() == {"torch/single/bf16/1": "known-issue"}, ended.stdout
        check, further = project.cells()["torch/single/bf16/1"]["checks"]
    assert further["message"].startswith("raises only with a module called twice and selective checkpointing")
    assert check["message"].startswith("fails only with AdamW, a save before the first step and get_state_dict")
    assert "traits that never passed" not in check["evidence"]
    assert len(check["evidence"]["traits that passed"]) > 25


@pytest.mark.frameworks
@pytest.mark.docker
def test_two_ray_workers_pass_in_a_container_with_and_without_shims(tmp_path):
    with Project(tmp_path, "docker") as project:
        ended = run(project, "ray/ddp/fp32/2", "ray/ddp/bf16/2", "-k", "test_matches_reference or test_took_effect")
        assert ended.returncode == 0, ended.stdout
        assert project.containers() == []
        plain, quick = project.cells()["ray/ddp/fp32/2"], project.cells()["ray/ddp/bf16/2"]
        assert plain["shims"] == []
        assert {check["evidence"]["patched"] for check in plain["checks"]} < set(quick["shims"])


@pytest.mark.frameworks
def test_a_bug_of_torch_under_accelerate_is_a_known_issue_and_is_not_repaired(tmp_path):
    with Project(tmp_path, "venv") as project:
        ended = run(project, "accelerate/fsdp/fp32/2", "-k", "test_resume")
        assert project.outcomes() == {"accelerate/fsdp/fp32/2": "known-issue"}, ended.stdout


@pytest.mark.frameworks
def test_only_its_own_strategy_needs_deepspeed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['deepspeed'] = None")
    with Project(tmp_path, "venv") as project:
        ended = run(project, "accelerate/single/fp32/1", "-k", "test_took_effect", "--env", f"PYTHONPATH={tmp_path}")
        assert project.outcomes() == {"accelerate/single/fp32/1": "passed"}, ended.stdout


@pytest.mark.frameworks
def test_a_missing_nvcc_is_named(tmp_path):
    test = """
def test_reason():
    from trainmatrix_kit.frameworks.deepspeed_engine import why_unbuildable

    assert "nvcc" in why_unbuildable("fused_adam", cuda=True)
    assert "nvcc" not in (why_unbuildable("cpu_adam", cuda=False) or "")
"""
    (suite := tmp_path / "compiling").mkdir()
    (suite / "test_reason.py").write_text(test)
    variables = f'[env]\nDS_ACCELERATOR = "cpu"\nCUDA_HOME = "{tmp_path}"'
    (suite / "suite.toml").write_text(f'image = "deepspeed"\n{variables}\n[matrix]\ndevices = [1]\n')
    with Project(tmp_path, "venv") as project:
        ended = run(project, "--suites", str(suite))
        assert ended.returncode == 0, ended.stdout


@pytest.mark.frameworks
def test_a_broken_all_reduce_fails_and_names_a_tensor(tmp_path):
    (tmp_path / "broken_all_reduce.py").write_text(BROKEN_ALL_REDUCE)
    with Project(tmp_path, "venv") as project:
        variables = ["--env", f"PYTHONPATH={tmp_path}", "--env", "PYTEST_PLUGINS=broken_all_reduce"]
        ended = run(project, "torch/ddp/bf16/2", "-k", "test_matches_reference", *variables)
        assert ended.returncode == 1, ended.stdout
        assert re.search(r"update of \w+\.[\w.]+ is off by \d\.\de-?\d \(limit ", ended.stdout)
        assert "again: trainmatrix run torch/ddp/bf16/2" in ended.stdout


@pytest.mark.frameworks
def test_a_planted_fault_is_caught_in_torch(tmp_path):
    with Project(tmp_path, "venv") as project:
        options = ["--runtime", "venv", "--accelerator", "cpu", "--fault", "gradient-five-percent-large"]
        ended = project.command("selftest", "torch/ddp/bf16/2", *options)
        assert ended.returncode == 0, ended.stdout


@pytest.mark.parametrize("suite", find_suites(), ids=lambda suite: suite.name)
def test_every_suite_has_faults_and_each_has_its_function(suite):
    source = ast.parse((suite.directory / "faults.py").read_text())
    defined = {node.name for node in source.body if isinstance(node, ast.FunctionDef) and node.name[0] != "_"}
    assert defined == {name.replace("-", "_") for name in read_faults(suite)} != set()
