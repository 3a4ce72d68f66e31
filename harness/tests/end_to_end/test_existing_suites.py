"""Test suites that were written for plain pytest or another runner, and are not changed."""

import pytest

from support.runs import ISOLATED_RUNTIMES, Project, matrix
from trainmatrix.base.errors import UsageError
from trainmatrix.config.suites import load_suite
from trainmatrix_kit.launcher import expanded

REPOSITORY = {
    "pyproject.toml": "[tool.pytest.ini_options]\nmarkers = ['slow']\naddopts = '--strict-markers'",
    "mylib.py": "VALUE = 4",
    "tests/conftest.py": "import pytest\n@pytest.fixture\ndef given(): return int(open('tests/data.txt').read())",
    "tests/data.txt": "4",
    "tests/test_elsewhere.py": "def test_not_named(): assert False",
    "tests/test_single.py": "def test_named(): pass\ndef test_beside_it(): assert False",
    "tests/distributed/test_it.py": """
import os, mylib, pytest
def test_value(given): assert mylib.VALUE == given
def test_variables(cell):
    assert os.environ["DTYPE"] == {"fp32": "float32", "bf16": "bfloat16"}[cell.precision]
    assert os.environ["GIVEN"] == "by the run"
@pytest.mark.slow
def test_slow(): assert False
def test_broken_value(): assert False
""",
}
SUITE = """
tests = ["../../tests/distributed", "../../tests/test_single.py::test_named"]
pytest_args = '-m "not slow" -k "not broken"'
[env]
DTYPE = "float32"
[env.precision.bfloat16]
DTYPE = "bfloat16"
GIVEN = "by the suite"
[matrix]
precision = ["fp32", "bf16"]
devices = 2
"""


@pytest.mark.parametrize("runtime", ISOLATED_RUNTIMES)
def test_tests_outside_the_suite_run_as_in_their_project(tmp_path, runtime):
    for name, text in REPOSITORY.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with Project(tmp_path, runtime) as project:
        project.suite("mine", SUITE, None)

        def checks(*options):
            done = project.run("--env", "GIVEN=by the run", *options)
            assert done.returncode == 0, done.stdout
            return [
                [check["name"].rpartition("::")[2] for check in cell["checks"]] for cell in project.cells().values()
            ]

        assert checks() == [["test_value", "test_variables", "test_named"]] * 2
        sources = project.record()["stack"]["suites"]["mine"]["sources"]
        (tmp_path / "tests/test_single.py").write_text("def test_named(): 1")
        assert checks("-k", "value") == [["test_value"]] * 2
        assert project.record()["stack"]["suites"]["mine"]["sources"] != sources


def test_an_exit_code_is_a_verdict(tmp_path):
    with Project(tmp_path) as project:
        toml = 'command = ["sh", "run.sh", "${TRAINMATRIX_STRATEGY}:$RANK"]\nverdict = "exit-code"\n'
        suite = project.suite("mine", toml + matrix("good", "bad", "killed", "absent", devices=2), None)
        cases = "good:[01] | bad:0) ;; bad:1) echo first; echo loss is nan; exit 3;; killed:*) kill -9 $$;;"
        (suite / "run.sh").write_text(f"case $1 in {cases} *) no-such-program;; esac")
        assert project.run().returncode == 1
        assert [*project.outcomes().values()] == ["passed", "failed", "crashed", "crashed"]
        assert project.cells()["mine/bad/fp32/2"]["reason"] == "command: rank 1: exited with code 3: loss is nan"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["run", "--n=$A", "${A}x", "$UNSET", "$"], ["run", "--n=1 2", "1 2x", "$UNSET", "$"]),
        (["/bin/bash", "-ec", "A=3; echo $A", "$A"], ["/bin/bash", "-ec", "A=3; echo $A", "1 2"]),
        (["bash", "-ce", "--", "echo $A"], ["bash", "-ce", "--", "echo $A"]),
        (["bash", "-e", "$A"], ["bash", "-e", "1 2"]),
        (["perl", "-e", "print $A", "$$A"], ["perl", "-e", "print $A", "$$A"]),
        (["python3", "-c", "print('$A')"], ["python3", "-c", "print('$A')"]),
        (["python", "-m", "pytest", "-c", "$A"], ["python", "-m", "pytest", "-c", "1 2"]),
    ],
)
def test_variables_are_filled_in_except_in_a_programs_text(command, words):
    assert expanded(command, {"A": "1 2"}) == words


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ('tests = "../absent"', "tests names ../absent, but there is no"),
        ('verdict = "exit-code"', "verdict is for a command"),
        ('command = "x"\npytest_args = "-x"', "pytest_args has no meaning beside command"),
        ("[env.precision.fp16]\nA = 1", "env.precision.fp16 is not a value of precision"),
        ("[env.precison.fp32]\nA = 1", "Did you mean precision"),
        ("[env.fp32]\nA = 1", r"write \[env.AXIS.fp32\]"),
        ("[env.devices.1]\nPATH = 1", "cannot set PATH"),
        ("[stack.a]\npython = 3.10", "stack.a.python must be in quotes"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, toml, words):
    (tmp_path / "suite.toml").write_text(f"{toml}\n[matrix]")
    with pytest.raises(UsageError, match=words):
        load_suite(tmp_path)
