"""From a failure to a folder that shows it without trainmatrix, and to the commands that repeat it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.packages import write_project, write_wheel
from support.runs import Project, matrix

TESTS = """
import os, core
def test_other(): assert False
def test_sum(cell): assert cell.gather(core.VALUE + os.environ["GIVEN"]) == ["1.0x"] * 2
def test_dies(): os._exit(9)
"""


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path / "project", "venv") as project:
        suite = project.suite("mine", matrix("plain", devices=2) + "[env]\nHF_TOKEN = 'hunter2-of-the-suite'", TESTS)
        (suite / "notes.txt").write_text("hunter2-of-the-suite")
        (suite / ".env").write_text("private")
        yield project


def test_the_folder_shows_the_failure_in_a_fresh_environment_and_passes_on_the_fix(project, tmp_path):
    bad, good = (write_wheel(tmp_path / "wheels", "core", version) for version in ("2.0", "1.0"))
    options = project.arguments("--with", str(bad), "--env", "GIVEN=x", "--env", "API_TOKEN=hunter2hunter2")
    done = project.command("repro", "mine", "-k", "sum", "--out", "out", *options)
    assert done.returncode == 0, done.stdout
    out = (project.folder / "out").rename(tmp_path / "elsewhere")
    shutil.rmtree(project.folder)
    bad.unlink()
    issue = (out / "ISSUE.md").read_text()
    assert issue.startswith("# core 2.0, plain in fp32 on 2 devices: ") and "`test_sum` fails" in issue
    texts = [path.read_bytes() for path in out.rglob("*") if path.is_file()]
    assert not [text for text in texts if b"hunter2" in text or text == b"private" or bytes(tmp_path) in text]

    def fresh(*command):
        variables = {"PATH": f"{tmp_path}/fresh/bin:/usr/bin:/bin"}
        return subprocess.run(command, cwd=out, env=variables, capture_output=True, text=True, check=False)

    def install(*what):
        command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", tmp_path / "fresh", *what]
        subprocess.run(command, cwd=out, check=True)

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "fresh"], check=True)
    install("-r", "requirements.txt")
    assert fresh("python", "-c", "import trainmatrix").returncode == 1
    shown, plain = fresh("python", "repro.py"), fresh("sh", "launch.sh")
    assert (shown.returncode, plain.returncode) == (1, 1)
    assert "FAILED test_sum" in shown.stdout and "2.0x" in shown.stdout and "2.0x" in plain.stdout
    install(good)
    shown, plain = fresh("python", "repro.py"), fresh("sh", "launch.sh")
    assert (shown.returncode, plain.returncode) == (0, 0), shown.stdout + plain.stdout
    assert "core is 1.0 here, and was 2.0" in shown.stdout
    (out / "suite/test_it.py").write_text("import pytest\ndef test_sum(): pytest.skip()")
    assert fresh("python", "repro.py").returncode == 2


def test_a_checkouts_other_files_and_mounted_data_stay_behind(project):
    library = write_project(project.folder / "lib", "core", "2.0")
    for name in (".env", "data/people.csv", "id_rsa", "secrets.yaml"):
        (library / name).parent.mkdir(exist_ok=True)
        (library / name).write_text("private")
    (library / "test_lib.py").write_text("import core\ndef test_it(): assert False")
    project.suite("own", 'requirements = "../../lib"\ntests = "../../lib/test_lib.py"\n' + matrix("plain"), None)
    done = project.command("repro", "own", "--mount", "lib/data", *project.arguments())
    assert done.returncode == 0, done.stdout
    out = project.folder / "repro"
    assert [path for path in out.rglob("*") if path.is_file() and path.read_bytes() == b"private"] == []
    (wheel,) = (line for line in (out / "requirements.txt").read_text().splitlines() if "core" in line)
    assert wheel.endswith(".whl") and (out / wheel).is_file() and (out / "suite/test_lib.py").is_file()


@pytest.mark.parametrize(("inside", "code"), [("<failure/>", 1), ("<skipped/>", 2), ("", 0)])
def test_a_commands_junit_file_decides_although_it_exits_with_0(project, inside, code):
    project.runtime = "current"
    suite = project.suite("own", 'command = ["cp", "result.xml", "$TRAINMATRIX_JUNIT"]\n' + matrix("plain"), None)
    junit = '<testsuite><testcase name="a">{}</testcase></testsuite>'
    (suite / "result.xml").write_text(junit.format("<failure/>"))
    assert project.command("repro", "own", *project.arguments()).returncode == 0
    (project.folder / "repro/suite/result.xml").write_text(junit.format(inside))
    assert project.finish(project.spawn([sys.executable, "repro/repro.py"])).returncode == code


def test_it_lists_the_jobs_of_a_check(project):
    project.runtime = "current"
    shutil.copytree(Path(__file__).parents[1] / "support/toy", project.folder / "suites/toy")
    cell = json.loads(project.command("plan", "toy", "--suites=suites", "--json").stdout)["cells"][0]["id"]
    done = project.command("repro", cell, "-k", "test_resume", *project.arguments())
    assert "so the folder shows no failure" in done.stdout
    jobs = json.loads((project.folder / "repro/settings.json").read_text())["jobs"]
    assert any("SCRATCH" in job["resume_from"] for job in jobs)
    assert "`optimizer=" in (project.folder / "repro/ISSUE.md").read_text()


def test_nothing_is_overwritten_or_written_for_a_cell_that_did_not_run(project):
    assert "Nothing is overwritten" in project.command("repro", "mine", "--out", "suites").stdout
    project.suite("empty", matrix("plain"))
    done = project.command("repro", "empty", "-k", "absent", *project.arguments())
    assert (done.returncode, (project.folder / "repro").exists()) == (3, False)


def test_again_keeps_the_keyword_of_a_crashed_cell_and_narrows_that_of_a_check(project, tmp_path):
    done = project.run("--with", str(write_wheel(tmp_path, "core", "1.0")), "-k", "dies or other")
    ends = [line.partition(" -k ")[2] for line in done.stdout.splitlines() if "again:" in line]
    assert ends[:2] == ["'dies or other'", "test_other"]


def test_the_line_that_shell_prints_runs_the_cell_on_its_ranks(project, tmp_path):
    options = project.arguments("--with", str(write_wheel(tmp_path, "core", "1.0")), "--env", "GIVEN=x")
    command = [sys.executable, "-m", "trainmatrix", "shell", "mine", "-k", "sum", *options]
    line = project.finish(project.spawn(command)).stdout.partition("Run its checks with: ")[2].splitlines()[0]
    (tmp_path / "typed").write_text(line)
    with (tmp_path / "typed").open() as typed:
        done = project.finish(project.spawn(command, stdin=typed))
    assert (done.returncode, done.stdout.count("1 passed")) == (0, 2), done.stdout
