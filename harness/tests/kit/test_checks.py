"""The common checks and `selftest`, on the real ranks of a suite that needs no framework."""

import shutil
from pathlib import Path

import pytest

from support.runs import Project
from trainmatrix_kit import checks

TOY = Path(__file__).parents[1] / "support" / "toy"
TORCH = Path(__file__).parents[3] / "suites" / "torch"
OTHER_WORKLOAD = """
from functools import partial

from trainmatrix_kit import Workload


@pytest.fixture
def trials(trials):
    workload = Workload(
        vocabulary=47, length=7, width=48, heads=4, hidden=40, blocks=3,
        tied=[("embed.tokens.weight", "head.out.weight")],
        frozen=["embed.positions.weight", "blocks.1.mlp.up.weight"],
    )
    trials.job = partial(trials.job, workload=workload)
    trials.cell.record(tensors=len(trials.job().initial_weights()))
    return trials
"""

# The toy honours these through the workload and the job's schedule. It does nothing about evaluation or the kernel.
OFFER = """
from trainmatrix_kit import Offer, traits

def train(self, job, original=Toy.train):
    if job.has(traits.CALLED_TWICE) and job.has(traits.ADAMW) and os.environ["TOY"] in ("two faults", "a wrong result"):
        job = replace(job, lr_decay=0.0)
    if job.has(traits.FROZEN) and "two faults" in os.environ["TOY"]:
        raise ValueError("nothing may be frozen")
    return original(self, job)

def offer(self, job):
    ignored = {"evaluation": [traits.EVALUATION], "save": [traits.SAVE_FIRST], "kernel": [traits.CHECKPOINTING]}
    honoured = [traits.ADAMW, traits.ACCUMULATION, traits.CLIPPING, traits.TIED, traits.FROZEN, traits.CALLED_TWICE]
    return Offer(traits=honoured + ignored.get(os.environ["TOY"], []))

Toy.train, Toy.offer = train, offer
"""
KNOWN = """
[[rule]]
checks = "test_combinations"
known_issue = "the schedule is lost"
message = "^fails only with AdamW and a module called twice"
"""


@pytest.fixture
def project(tmp_path):
    shutil.copytree(TOY, tmp_path / "suites" / "toy")
    with Project(tmp_path) as project:
        yield project


def test_an_adapter_that_knows_no_traits_passes_and_is_told_what_it_could_add(project):
    assert project.run("toy/ddp/fp16/2").returncode == 0
    results = {check["name"]: check for check in project.cells()["toy/ddp/fp16/2"]["checks"]}
    assert list(results) == checks.__all__
    assert [check["outcome"] for check in results.values()] == ["passed"] * 9 + ["skipped"] * 4
    assert "`offer(job)`" in results["test_combinations"]["message"]
    assert "`offer(job)`" in results["test_recomputation"]["message"]
    assert "`loader_offer(job)`" in results["test_loaders"]["message"]
    measure = results["test_matches_reference"]["measure"]
    assert 0 < measure["error"] < measure["limit"]
    assert results["test_took_effect"]["evidence"]["ranks that answered"] == [0, 1]


@pytest.mark.parametrize(
    ("suite", "runtime"),
    [(TOY, "current"), pytest.param(TORCH, "venv", marks=pytest.mark.frameworks)],
    ids=["toy", "torch"],
)
def test_another_workload_passes_the_checks_of_the_standard_job(tmp_path, suite, runtime):
    folder = shutil.copytree(suite, tmp_path / "suites" / "other")
    with (folder / "conftest.py").open("a") as conftest:
        conftest.write(OTHER_WORKLOAD)
    with Project(tmp_path, runtime) as project:
        ended = project.run("other/ddp/fp16/2", "-k", "not (combinations or recomputation or loaders or wide)")
        assert ended.returncode == 0, ended.stdout
        results = project.cells()["other/ddp/fp16/2"]["checks"]
    assert [(check["outcome"], check["evidence"]["tensors"]) for check in results] == [("passed", 44)] * 9


def combinations(project, behaviour):
    with (project.folder / "suites/toy/toy.py").open("a") as toy:
        toy.write(f"import os\nfrom dataclasses import replace\n{OFFER}")
    ended = project.run("toy/ddp/fp32/2", "-k", "test_combinations", "--env", f"TOY={behaviour}")
    return ended.returncode, project.cells()["toy/ddp/fp32/2"]["checks"]


def test_a_known_issue_in_one_combination_does_not_hide_another_fault(project):
    with (project.folder / "suites/toy/suite.toml").open("a") as suite:
        suite.write(KNOWN)
    code, [known, new] = combinations(project, "two faults")
    assert (code, known["known_issue"], new["known_issue"]) == (1, "the schedule is lost", None)
    assert new["name"] == "test_combinations [frozen weights]"
    assert new["message"] == "raises only with frozen weights: ValueError: nothing may be frozen"
    assert known["evidence"]["traits that never passed"] == ["frozen weights"]


CLAIMS_TO_RECOMPUTE = """
def claiming(self, job, original=Toy.train):
    trained = original(self, replace(job, dropout=0.0))
    return replace(trained, evidence=replace(trained.evidence, observed=frozenset([traits.CHECKPOINTING.name])))

Toy.train = claiming
"""


@pytest.mark.parametrize(
    ("more", "message"),
    [("", "no rank saw activation checkpointing take effect"), (CLAIMS_TO_RECOMPUTE, "the same without dropout")],
    ids=["nothing recomputed", "nothing dropped"],
)
def test_recomputation_needs_a_second_pass_and_dropout(project, more, message):
    with (project.folder / "suites/toy/toy.py").open("a") as toy:
        toy.write(f"import os\nfrom dataclasses import replace\n{OFFER}{more}")
    assert project.run("toy/ddp/fp32/2", "-k", "test_recomputation", "--env", "TOY=kernel").returncode == 1
    assert message in project.cells()["toy/ddp/fp32/2"]["checks"][0]["message"]


NAMES_ITS_PROCESS = """
import os

@pytest.fixture(autouse=True)
def process(cell):
    cell.record(process=os.getpid())
"""


@pytest.mark.parametrize(("behaviour", "kept"), [("a wrong result", True), ("two faults", False)])
def test_a_failed_search_keeps_its_ranks_unless_a_job_raised(project, behaviour, kept):
    suite = project.folder / "suites/toy"
    (suite / "toy.py").write_text(
        f"{(suite / 'toy.py').read_text()}import os\nfrom dataclasses import replace\n{OFFER}"
    )
    (suite / "conftest.py").write_text((suite / "conftest.py").read_text() + NAMES_ITS_PROCESS)
    (suite / "test_later.py").write_text("def test_later(cell):\n    assert cell.gather(cell.rank) == [0, 1]\n")
    project.run("toy/ddp/fp32/2", "-k", "test_combinations or test_later", "--env", f"TOY={behaviour}")
    cell = project.cells()["toy/ddp/fp32/2"]
    first, *_, later = cell["checks"]
    assert (cell["outcome"], first["outcome"], later["outcome"]) == ("failed", "failed", "passed")
    assert (first["evidence"]["process"] == later["evidence"]["process"]) == kept


@pytest.mark.parametrize(("fault", "kept"), [("job = replace(job, lr_decay=0.0)", True), ("1 / 0", False)])
def test_a_wrong_result_of_the_standard_job_keeps_its_ranks_and_an_error_does_not(project, fault, kept):
    suite, start = project.folder / "suites/toy", "def train(self, job):\n"
    source = (suite / "toy.py").read_text().replace(start, f"{start}        {fault}\n")
    (suite / "toy.py").write_text(f"{source}from dataclasses import replace\n")
    (suite / "conftest.py").write_text((suite / "conftest.py").read_text() + NAMES_ITS_PROCESS)
    project.run("toy/ddp/fp32/2", "-k", "test_matches_reference or test_accumulation")
    first, later = project.cells()["toy/ddp/fp32/2"]["checks"]
    assert (first["outcome"], later["outcome"]) == ("failed", "failed")
    assert (first["evidence"]["process"] == later["evidence"]["process"]) == kept


def test_the_cell_with_the_fewest_devices_above_one_that_the_rules_allow_tries_the_traits(project):
    with (project.folder / "suites/toy/suite.toml").open("a") as suite:
        suite.write('[[rule]]\ncells = "*/*/bf16/2"\nunsupported = "never"\n')
    with (project.folder / "suites/toy/toy.py").open("a") as toy:
        toy.write(f"import os\nfrom dataclasses import replace\n{OFFER}")
    words = ["toy/ddp/fp32/1", "toy/ddp/bf16/1", "-k", "test_combinations", "--env", "TOY=healthy"]
    project.run(*words)
    messages = [cell["checks"][0]["message"].split(" devices")[0] for cell in project.cells().values()]
    assert messages == ["the cell of 2", "the cell of 4"]
    assert project.run(*words, "--thorough").returncode == 0


@pytest.mark.parametrize(
    ("ignored", "message"),
    [
        ("evaluation", "fails only with evaluation: the adapter returned 0 evaluations, and the job has 2"),
        ("save", "fails only with a save before the first step: the save before step 1 wrote no file"),
        ("kernel", "fails only with activation checkpointing: no rank saw activation checkpointing take effect"),
    ],
)
def test_a_trait_that_is_offered_and_ignored_is_no_pass(project, ignored, message):
    code, [check] = combinations(project, ignored)
    assert (code, check["message"]) == (1, message)


@pytest.mark.parametrize(
    ("ignored", "message"), [("dropout=0", "the same without dropout"), ("shuffle=False", "the samples came in order")]
)
def test_resuming_is_no_pass_for_an_adapter_that_ignores_dropout_or_shuffling(project, ignored, message):
    toy, start = project.folder / "suites/toy/toy.py", "def train(self, job):\n"
    ignoring = f"{start}        job = __import__('dataclasses').replace(job, {ignored})\n"
    toy.write_text(toy.read_text().replace(start, ignoring))
    ended = project.run("toy/ddp/fp32/2", "-k", "test_resume")
    assert ended.returncode == 1
    assert message in ended.stdout


def test_resuming_is_no_pass_for_an_adapter_that_shuffles_only_once(project):
    with (project.folder / "suites/toy/toy.py").open("a") as toy:
        toy.write("from trainmatrix_kit import Job\n")
        toy.write("Job.window = lambda job, step, own=Job.window: own(job, step % job.steps_per_epoch)\n")
    ended = project.run("toy/ddp/fp32/2", "-k", "test_resume")
    assert ended.returncode == 1
    assert "the second epoch had the order of the first" in ended.stdout


@pytest.mark.parametrize(
    ("call", "outcome", "message"),
    [
        ("1 / 0", "failed", "ZeroDivisionError: division by zero"),
        ("pytest.fail('wrong')", "failed", "wrong"),
        ("pytest.skip('absent')", "skipped", "absent"),
    ],
)
def test_what_ends_a_check_on_rank_0_alone_ends_it_on_every_rank(project, call, outcome, message):
    test = f"import pytest\ndef test_once(cell):\n    cell.once(lambda: {call})\n"
    (project.folder / "suites/toy/test_own.py").write_text(test)
    project.run("toy/ddp/fp32/2", "-k", "test_once")
    [check] = project.cells()["toy/ddp/fp32/2"]["checks"]
    assert (check["outcome"], check["message"]) == (outcome, message)


def test_selftest_passes_when_every_fault_is_caught(project):
    ended = project.command("selftest", *project.arguments("--fault", "large", "--fault", "forgets-on-resize"))
    assert ended.returncode == 0, ended.stdout
    for precision in ("fp32", "bf16", "fp16"):
        assert f"toy/ddp/{precision}/2: caught by test_matches_reference" in ended.stdout
    assert "toy/ddp/fp32/2: caught by test_reshard" in ended.stdout
    assert "first wrong at step 1" in ended.stdout
    assert not (project.results / "latest").exists()


@pytest.mark.parametrize(
    ("fault", "verdict"), [("harmless", "GOT THROUGH"), ("idle", "NEVER TOOK EFFECT"), ("loud", "PROVES NOTHING")]
)
def test_selftest_fails_unless_a_check_judged_the_fault(project, fault, verdict):
    ended = project.command("selftest", *project.arguments("--fault", fault))
    assert ended.returncode == 1
    assert f"toy/ddp/fp32/2: {verdict}" in ended.stdout


def test_a_check_cannot_catch_a_fault_by_the_name_of_its_cell(project):
    test = "def test_name(cell): assert cell.id.endswith('/2') and not cell.axes"
    (project.folder / "suites/toy/test_own.py").write_text(test)
    ended = project.command("selftest", *project.arguments("--fault", "harmless", "--all-checks"))
    assert "toy/ddp/fp32/2+fault=harmless" in ended.stdout
    assert (ended.returncode, "toy/ddp/fp32/2: GOT THROUGH" in ended.stdout) == (1, True), ended.stdout


def test_a_check_that_fails_without_the_fault_catches_nothing(project):
    toy = project.folder / "suites/toy/toy.py"
    toy.write_text(toy.read_text().replace("value * share", "value"))
    ended = project.command("selftest", "*/*/fp32", *project.arguments("--fault", "large"))
    assert ended.returncode == 1
    assert "the cell does not pass without it" in ended.stdout


def test_an_unknown_fault_gets_a_suggestion(project):
    ended = project.command("selftest", *project.arguments("--fault", "larg"))
    assert ended.returncode == 2
    assert "large" in ended.stdout


def test_a_check_whose_body_never_ran_is_no_pass(project):
    (project.folder / "suites/toy/pytest.ini").write_text("[pytest]\naddopts = --setup-only\n")
    assert project.run("toy/ddp/fp32/1").returncode == 3
    assert project.cells()["toy/ddp/fp32/1"]["reason"] == "every check skipped: its body never ran"
