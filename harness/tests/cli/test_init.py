import importlib.util

import pytest

from support.runs import Project
from trainmatrix_kit import checks


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        yield project


def test_the_new_suite_plans_under_its_folders_name(project):
    made = project.command("init", "suites/my lib")
    assert made.returncode == 0
    assert "trainmatrix run --suites 'suites/my lib'" in made.stdout
    planned = project.command("plan", *project.arguments())
    assert "my lib/ddp/fp16/2\n" in planned.stdout
    assert "4 to run, 0 skipped" in planned.stdout


def test_it_writes_nothing_if_any_file_is_there(project):
    (project.folder / "conftest.py").write_text("mine")
    refused = project.command("init", ".")
    assert (refused.returncode, "already has conftest.py" in refused.stdout) == (2, True)
    assert {path.name: path.read_text() for path in project.folder.iterdir()} == {"conftest.py": "mine"}


def test_a_file_in_the_folders_place_is_an_error(project):
    (project.folder / "taken").write_text("mine")
    refused = project.command("init", "taken")
    assert (refused.returncode, "Cannot write a suite to taken" in refused.stdout) == (2, True)


@pytest.mark.frameworks
def test_the_new_suite_passes_the_common_checks_and_its_own_tests(project):
    project.runtime = "current" if importlib.util.find_spec("torch") else "venv"
    project.command("init", "suites/new")

    run = project.run("new/ddp/fp16/2", "new/ddp/fp32/1")

    assert run.returncode == 0, run.stdout
    passed = {
        name: {check["name"] for check in cell["checks"] if check["outcome"] == "passed"}
        for name, cell in project.cells().items()
    }
    common = set(checks.__all__) - {"test_recomputation", "test_loaders", "test_wide"}
    assert passed["new/ddp/fp16/2"] == {*common, "test_all_reduce_adds_up_every_rank"}
    assert "test_learning_rate_follows_the_schedule" in passed["new/ddp/fp32/1"]
