"""shell and clean, as a user runs them."""

import os
import subprocess

import pytest

from support.runs import COMMAND, Project, matrix


@pytest.fixture
def project(tmp_path):
    """With no engine and a cache of its own, so that `clean` can reach nothing but what the test made."""
    with Project(tmp_path) as project:
        project.env |= {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock", "TRAINMATRIX_CACHE": str(tmp_path / "cache")}
        # Podman is found on the PATH.
        project.env["PATH"] = str(tmp_path)
        yield project


@pytest.mark.parametrize("runtime", ["current", pytest.param("docker", marks=pytest.mark.docker)])
def test_a_shell_has_the_cells_variables_runs_its_checks_and_passes_its_exit_code_on(tmp_path, runtime):
    with Project(tmp_path, runtime) as project:
        suite = project.suite("tiny", matrix("a", "b"), "def test_it(cell): assert cell.strategy == 'b'")
        done = subprocess.run(
            [*COMMAND, "shell", "tiny/b", *project.arguments("--env", "GIVEN=yes")],
            input='echo "$TRAINMATRIX_CELL $GIVEN"; python -m pytest -q && exit 7\n',
            env=project.env | {"SHELL": "sh"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )
        assert (done.returncode, done.stdout.splitlines()[:1]) == (7, ["tiny/b/fp32/1 yes"]), done.stdout + done.stderr
        assert {path.name for path in suite.iterdir()} == {"suite.toml", "test_it.py"}


def test_a_shell_is_for_one_cell(project):
    project.suite("tiny", matrix("a", "b"))
    done = project.command("shell", "tiny", *project.arguments())
    assert (done.returncode, "matches 2 cells. Name one, such as tiny/a/fp32/1" in done.stdout) == (2, True)


def test_clean_takes_old_runs_and_nothing_else(project):
    old, latest, recent = "20200101-000000-aaaaaa", "20200102-000000-bbbbbb", "20200103-000000-cccccc"
    for name in old, latest, recent, "baseline":
        (project.results / name).mkdir(parents=True)
        (project.results / name / "journal.jsonl").touch()
        if name != recent:
            os.utime(project.results / name / "journal.jsonl", (0, 0))
    (project.results / "latest").symlink_to(latest)

    def left(*options):
        assert project.command("clean", *options).returncode == 0
        return set(os.listdir(project.results))

    assert old in left("--all", "--dry-run")
    assert left() == {latest, recent, "baseline", "latest"}
    assert left("--all") == {"baseline"}
