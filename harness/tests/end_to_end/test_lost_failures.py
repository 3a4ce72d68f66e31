"""Ways in which something goes wrong that a run could take for a pass. One run holds a suite for each."""

import signal
import sys

import pytest

from support.packages import write_wheel
from support.runs import Project, matrix, wait_for

KNOWN = '[[rule]]\nknown_issue = "an old bug"\nchecks = "test_known"\n'
RULE = KNOWN + 'message = "old bug"\n'
SECOND_FAILURES = """
    import time
    import pytest

    def fails_in(cell, *strategies):
        assert cell.strategy not in strategies, "NEW"

    @pytest.fixture(scope="session", autouse=True)
    def whole_session(cell):
        yield
        fails_in(cell, "session") if RAN else None

    @pytest.fixture
    def resource(cell):
        yield
        time.sleep(3 if cell.strategy == "slow-teardown" else 0)
        fails_in(cell, "teardown", "slow-teardown")

    RAN = []

    def test_known(cell, subtests, resource):
        RAN.append(True)
        with subtests.test("first"):
            assert False, "old bug"
        time.sleep(3 if cell.strategy == "slow-subtest" else 0)
        with subtests.test("second", size=2):
            fails_in(cell, "subtest", "slow-subtest")
            assert cell.strategy != "one-rank" or cell.rank == 0, "NEW"
            assert cell.strategy != "twice-known", "the same old bug"
        fails_in(cell, "body")
        if cell.strategy == "exit":
            pytest.exit("NEW")

    def test_later(): pass
"""
SLOW_RANK = """
    import time
    def test_known(cell):
        time.sleep(4 * cell.rank)
        assert False, "NEW" if cell.rank else "old bug"
"""
ANY_FAILURE = """
    import pytest
    @pytest.fixture
    def resource():
        yield
        assert False, "NEW"
    def test_known(resource): assert False
"""
EXITS = """
    import atexit, ctypes, os, threading, time
    class Fatal:
        def __del__(self, abort=os.abort): abort()
    def test_it(cell):
        global kept
        libc = ctypes.CDLL(None)
        match cell.strategy if cell.rank == 1 else "healthy":
            case "handler": atexit.register(os.abort)
            case "code": atexit.register(os._exit, 1)
            case "destructor": kept = Fatal()
            case "c": libc["__cxa_atexit"](libc.abort, None, None)
            case "thread": threading.Thread(target=lambda: (threading.main_thread().join(), os.abort())).start()
            case "preload": os.environ["DIE"] = "1"
    def test_folder():
        import library
        assert all(map(os.path.exists, [library.FOLDER.name, library.FILE.name, library.PLAIN]))
"""
LIBRARY = """
    import atexit, os, shutil, tempfile
    FOLDER, FILE, PLAIN = tempfile.TemporaryDirectory(), tempfile.NamedTemporaryFile(), tempfile.mkdtemp()
    atexit.register(shutil.rmtree, PLAIN)
    atexit.register(lambda: os.environ.get("DIE") and os.abort())
"""
DEATHS = ("handler", "code", "destructor", "c", "thread", "preload")
OLD_BUG = "def test_known(): assert False, 'old bug'"
HOOK = """
    import os, pytest
    def pytest_sessionfinish(session):
        match os.environ["TRAINMATRIX_STRATEGY"]:
            case "assigns": session.exitstatus = pytest.ExitCode.TESTS_FAILED
            case "exits": pytest.exit("NEW", 1)
"""
LENIENT = "def pytest_sessionfinish(session, exitstatus): \n    if exitstatus == 5: session.exitstatus = 0"
RUNNER = """
    import os, sys
    excused = '<testcase name="ok"/><testcase name="test_known"><failure message="old bug"/></testcase>'
    cases, code = {
        "excused": (excused, 1),
        "shell": (excused, 128 + 11),
        "python": (excused, -11),
        "absent": (excused, 127),
        "twice": (excused.replace("<failure", '<failure message="old bug"/><failure message="NEW"/><failure'), 1),
        "teardown": (excused + '<testcase name="test_known"><error message="NEW"/></testcase>', 1),
        "aborted": (f'<testsuite name="pytest">{excused}</testsuite>', 3),
        "flaky": ('<testcase name="ok"><flakyFailure message="NEW"/></testcase>', 0),
        "header": ('<testsuite errors="2"><testcase name="ok"/></testsuite>', 0),
    }[os.environ["TRAINMATRIX_STRATEGY"]]
    with open(os.environ["TRAINMATRIX_JUNIT"], "w") as file:
        file.write(f"<testsuite>{cases}</testsuite>")
    sys.exit(code)
"""
RERUNS = """
    import pytest
    tries = []
    @pytest.mark.flaky(reruns=2)
    def test_known(cell, subtests):
        tries.append(True)
        assert cell.strategy != "always", "old bug"
        if cell.strategy == "subtest":
            with subtests.test():
                assert len(tries) > 1, "NEW"
        elif cell.rank == 1 or cell.strategy == "skips":
            assert len(tries) > 1, "NEW"
        if cell.strategy == "skips":
            pytest.skip("not this time")
    def test_later(cell):
        assert cell.gather(cell.rank) == [0, 1]
"""
MARKS = """
    import pytest
    def test_plain(): pass
    @pytest.mark.cells({})
    def test_marked(): assert False, "NEW"
"""
SKIPS = """
    import pytest
    def test_plain(): pass
    def test_subtests(subtests):
        for size in 1, 2:
            with subtests.test(size=size):
                pytest.skip("no such size")
    def test_one_subtest(subtests):
        for size in 1, 2:
            with subtests.test(size=size):
                if size > 1:
                    pytest.skip("no such size")
    def test_package():
        pytest.importorskip("no_such_package")
"""
LAUNCHES = """
    def test_launch(cell):
        assert cell.python_for("torchrun") if cell.strategy == "python" else cell.launcher_environment()
"""
TORCH = "import sys, types; sys.modules['torch'] = types.ModuleType('torch')\ndef test_it(): pass"
FRAMEWORKS = """
    [[rule]]
    cells = "*/cell"
    frameworks = "no_such_package"
    reason = "it shards"
    [[rule]]
    cells = "*/check"
    frameworks = ["json", "no_such_package"]
    checks = "test_other"
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("lost")) as project:
        seconds = ["subtest", "slow-subtest", "one-rank", "body", "teardown", "slow-teardown", "session"]
        project.suite("second", matrix("known", "twice-known", "exit", *seconds, devices=2) + RULE, SECOND_FAILURES)
        project.suite("slow-rank", matrix("x", devices=2) + RULE, SLOW_RANK)
        project.suite("any", matrix("x") + KNOWN, ANY_FAILURE)
        project.suite(
            "only-teardown", matrix("x") + KNOWN, ANY_FAILURE.replace("(resource): assert False", "(resource): pass")
        )
        project.suite("hook", matrix("assigns", "exits", "none") + RULE, OLD_BUG, conftest=HOOK)
        project.suite(
            "no-tests",
            matrix("ddp", "fsdp"),
            MARKS.format('"*/fsdp"').replace("def test_plain", "def plain"),
            conftest=LENIENT,
        )
        project.suite(
            "masked",
            matrix("x") + KNOWN + 'message = "s3cr3t"\n[env]\nAPI_KEY = "s3cr3t"',
            OLD_BUG.replace("old bug", "s3cr3t"),
        )
        project.suite("exits", 'preload = "library"\n' + matrix(*DEATHS, "healthy", devices=2), EXITS, library=LIBRARY)
        commands = matrix("excused", "shell", "python", "absent", "twice", "teardown", "aborted", "flaky", "header")
        project.suite("command", 'command = "python -S runner.py"\n' + commands + RULE, None, runner=RUNNER)
        project.suite("reruns", matrix("once", "subtest", "skips", "always", devices=2) + RULE, RERUNS)
        marks = {"spelt": '"*/DDP/bfloat16"', "typo": '"*/dpp"', "typo-beside": '"*/fsdp", "*/dpp"', "list": '["*"]'}
        marks |= {"spare": '"*/fsdp", "*/ddp/fp16", "*/ddp/*/8"', "never": '"*/ddp/fp16"', "empty": ""}
        marks["stacked"] = '"*/ddp")\n    @pytest.mark.cells("*/fsdp"'
        for name, patterns in marks.items():
            project.suite(f"mark-{name}", matrix("ddp", "fsdp") + 'precision = "bf16"', MARKS.format(patterns))
        project.suite(
            "skips",
            matrix("x"),
            SKIPS,
            test_module="import pytest; pytest.importorskip('no_such_package')",
            test_z="import pytest; pytestmark = pytest.mark.skipif(True, reason='no')\ndef test_marked(): pass",
        )
        optimized = matrix("x") + '[env]\nPYTHONOPTIMIZE = "2"\nPYTEST_ADDOPTS = "-k it"'
        project.suite("optimized", optimized, "from helper import test_it", helper="def test_it(): assert 0, 'NEW'")
        project.suite("alone", matrix("x", devices=[1, 2]), TORCH)
        project.suite("launches", matrix("python", "environment", devices=2), TORCH, test_launch=LAUNCHES)
        project.suite("absent", 'frameworks = "no_such_package"\npreload = "no_such_package"\n' + matrix("x"))
        project.suite("partly", matrix("cell", "check", "all") + FRAMEWORKS, test_other="def test_other(): pass")
        (project.folder / "suites/forgotten").mkdir()
        (project.folder / "suites/forgotten/test_it.py").touch()
        project.env["PYTHONOPTIMIZE"] = "1"
        project.result = project.run("--jobs", "4")
        project.by_name = project.cells()
        yield project


def cell(project, name):
    (found,) = [cell for id_, cell in project.by_name.items() if f"{id_}/".startswith(f"{name}/")]
    return found


def unexplained(attempt):
    wrong = [check for check in attempt["checks"] if check["outcome"] in ("failed", "error")]
    return {check["name"]: check["message"] for check in wrong if not check["known_issue"]}


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("second/subtest", "test_known [second, size=2]"),
        ("second/slow-subtest", "test_known [second, size=2]"),
        ("second/one-rank", "test_known [second, size=2]"),
        ("second/body", "test_known [after its subtests]"),
        ("second/teardown", "test_known (teardown)"),
        ("second/slow-teardown", "test_known (teardown)"),
        ("second/session", "test_known (session teardown)"),
        ("only-teardown", "test_known"),
        ("command/teardown", "test_known (teardown)"),
        ("any", "test_known (teardown)"),
        ("command/twice", "test_known [failure 2]"),
        ("optimized", "test_it"),
        ("mark-spelt/ddp", "test_marked"),
    ],
)
def test_a_failure_that_no_rule_describes_fails_its_cell(project, name, check):
    found = cell(project, name)
    assert found["outcome"] == "failed"
    assert list(unexplained(found)) == [check]
    assert "NEW" in unexplained(found)[check]


@pytest.mark.parametrize(
    "name", ["second/known", "second/twice-known", "command/excused", "reruns/always", "hook/none", "masked"]
)
def test_a_rule_that_describes_every_failure_makes_a_known_issue(project, name):
    assert cell(project, name)["outcome"] == "known-issue"


def test_a_slower_rank_gets_to_fail_in_its_own_way(project):
    found = cell(project, "slow-rank")
    assert found["outcome"] == "failed"
    assert found["reason"].startswith("test_known: rank 1: AssertionError: NEW")


def test_leaving_the_session_after_a_known_failure_is_a_crash(project):
    assert cell(project, "second/exit")["outcome"] == "crashed"


@pytest.mark.parametrize("death", DEATHS)
def test_a_rank_that_dies_as_its_interpreter_shuts_down_crashes_its_cell(project, death):
    found = cell(project, f"exits/{death}")
    assert found["outcome"] == "crashed"
    assert found["reason"].startswith("rank 1 ") and found["reason"].endswith("while its interpreter shut down")


def test_a_ranks_exit_leaves_the_workers_temporary_folders(project):
    assert cell(project, "exits/healthy")["outcome"] == "passed"


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("command/shell", "a program in it was killed by SIGSEGV"),
        ("command/python", "a program in it was killed by SIGSEGV"),
        ("command/absent", "a program in it was not found"),
        ("command/aborted", "the session did not end as usual"),
        ("hook/assigns", "exited with code 1 after its checks"),
        ("hook/exits", "exited with code 1 after its checks"),
        ("mark-stacked/ddp", "No cell matches all of its marks"),
        ("command/header", "counts 2 failed"),
        ("mark-typo/ddp", "There is no strategy 'dpp'"),
        ("mark-typo-beside/ddp", "There is no strategy 'dpp'"),
        ("mark-never/ddp", "There is no precision 'fp16'"),
        ("mark-list/ddp", "one pattern in each argument"),
        ("mark-empty/ddp", "one pattern in each argument"),
    ],
)
def test_a_cell_whose_results_are_in_doubt_crashes(project, name, reason):
    assert cell(project, name)["outcome"] == "crashed"
    assert reason in cell(project, name)["reason"]


def test_a_mark_may_also_name_a_precision_or_a_count_that_the_suite_lacks(project):
    assert [cell(project, f"mark-spare/{name}")["outcome"] for name in ("ddp", "fsdp")] == ["passed", "failed"]


@pytest.mark.parametrize("name", ["command/flaky", "reruns/once", "reruns/subtest"])
def test_a_pass_after_a_rerun_is_flaky_and_keeps_its_failure(project, name):
    found = cell(project, name)
    assert found["outcome"] == "flaky"
    assert all("NEW" in message for message in unexplained(found["earlier"][0]).values()) and "NEW" in found["reason"]
    assert f"flaky       {found['id']}" in project.result.stdout


def test_a_rerun_that_skips_leaves_the_failure_standing(project):
    assert cell(project, "reruns/skips")["outcome"] == "failed"


def test_what_never_ran_is_skipped_and_a_missing_package_is_recorded(project):
    found = cell(project, "skips")
    assert {check["name"]: check["outcome"] for check in found["checks"]} == {
        "test_module.py": "skipped",
        "test_plain": "passed",
        "test_subtests": "skipped",
        "test_one_subtest": "passed",
        "test_package": "skipped",
        "test_marked": "skipped",
    }
    assert found["skipped_modules"] == ["test_module.py", "test_package", "test_marked"]


def test_an_absent_framework_skips_what_needs_it_and_no_more(project):
    assert cell(project, "absent")["reason"] == "no_such_package is not installed"
    assert cell(project, "partly/cell")["reason"] == "no_such_package is not installed: it shards"
    assert [cell(project, name)["outcome"] for name in ("absent", "partly/cell")] == ["skipped"] * 2
    assert cell(project, "partly/check")["skipped_modules"] == ["test_other"]
    assert [check["outcome"] for check in cell(project, "partly/all")["checks"]] == ["passed"] * 2


def test_a_conftest_may_excuse_an_empty_selection(project):
    assert [cell(project, f"no-tests/{name}")["outcome"] for name in ("ddp", "fsdp")] == ["skipped", "failed"]


def test_ranks_that_never_meet_get_a_note(project):
    assert "never formed a process group" in cell(project, "alone/x/fp32/2")["notes"][0]
    assert cell(project, "alone/x/fp32/1")["notes"] == cell(project, "exits/healthy")["notes"] == []


@pytest.mark.parametrize("asks_for", ["python", "environment"])
def test_a_launcher_forms_the_group_for_the_ranks_that_start_it(project, asks_for):
    found = cell(project, f"launches/{asks_for}")
    assert (found["outcome"], [note for note in found["notes"] if "process group" in note]) == ("passed", [])


def test_the_run_says_what_it_left_unused(project):
    notes = "\n".join(project.record()["notes"])
    assert "forgotten holds tests or suites, but has no suite.toml" in notes
    assert "optimized ran with PYTEST_ADDOPTS='-k it'" in notes
    assert "PYTHONOPTIMIZE is not passed on" in notes


def test_strict_objects_to_a_module_that_skipped_unless_a_rule_leaves_it_out(tmp_path):
    module = "import pytest; pytest.importorskip('no_such_package')"
    with Project(tmp_path) as project:
        project.suite(
            "s", matrix("x", "y") + '[[rule]]\ncells = "*/y"\nleave_out = "n/a"\nchecks = "test_b.py"', test_b=module
        )
        assert [project.run(cell, "--strict").returncode for cell in ("s/x", "s/y")] == [1, 0]


@pytest.mark.parametrize("name", ["Suite.toml", "suite.TOML", "suite.toml.txt", "suites.toml"])
def test_a_misnamed_suite_file_is_refused(tmp_path, name):
    project = Project(tmp_path)
    project.suite("good", matrix("x"))
    (other := project.suite("other", matrix("x")) / "suite.toml").rename(other.with_name(name))
    if other.exists():
        pytest.skip("this file system ignores letter case")
    result = project.command("plan", "--suites", "suites", "--accelerator", "cpu")
    assert result.returncode == 2
    assert f"{name!r}, but a suite's file is named suite.toml" in result.stdout


def test_a_failure_outlives_an_interruption_even_in_a_check_that_had_not_ended(tmp_path):
    tests = f"""
        import os, time
        FIRST = not os.path.exists({str(tmp_path / "resumed")!r})
        def test_a(cell):
            assert not FIRST or cell.strategy != "check", "NEW"
        def test_b(cell, subtests):
            with subtests.test():
                assert not FIRST or cell.strategy != "subtest", "NEW"
            time.sleep(600 * FIRST)
    """
    with Project(tmp_path) as project:
        project.suite("s", matrix("check", "subtest", "healthy"), tests)
        run = project.start("--strict", "--jobs", "3")
        project.wait_for_checks(run, "s/check/fp32/1", "s/healthy/fp32/1")
        wait_for(lambda: len(project.events("failure-seen")) == 2, 60, "both failures")
        run.send_signal(signal.SIGTERM)
        assert project.finish(run).returncode == 130
        assert list(project.outcomes().values()) == ["failed", "failed", "not-run"]
        (tmp_path / "resumed").touch()
        assert project.command("run", "--resume").returncode == 1
        assert list(project.outcomes().values()) == ["flaky", "flaky", "passed"]
        assert all("NEW" in cell["reason"] for cell in project.cells().values() if cell["earlier"])


def test_an_override_must_be_the_package_that_the_tests_import(tmp_path):
    wheels = [write_wheel(tmp_path / "wheels", *identity) for identity in [("lib", "1"), ("lib", "2"), ("idle", "1")]]
    tests = "import lib\ndef test_it(): assert lib.VALUE"
    with Project(tmp_path, "venv") as project:
        project.suite("installed", matrix("x"), tests)
        project.suite("beside", matrix("x"), tests, lib="VALUE = 'another'")
        project.suite("equal", matrix("x"), tests, lib="VALUE = '2'\n")
        nested = project.suite("nested", matrix("x"), tests)
        (nested / "src").mkdir()
        (nested / "src/lib.py").write_text("VALUE = 'another'")
        (nested / "pytest.ini").write_text("[pytest]\npythonpath = src")
        given = [wheels[1], *wheels]
        assert project.run(*(word for wheel in given for word in ("--with", str(wheel)))).returncode == 1
        record, cells = project.record(), project.cells()
    assert [cell["outcome"] for cell in cells.values()] == ["crashed", "passed", "passed", "crashed"]
    assert f"the tests import lib from {nested / 'src/lib.py'}" in cells["nested/x/fp32/1"]["reason"]
    assert record["overrides"] == [str(wheels[1]), str(wheels[2])]
    (idle,) = [note for note in record["notes"] if "no rank imported" in note]
    assert str(wheels[2]) in idle


def test_a_library_that_the_reports_lack_is_named_before_any_cell_runs(tmp_path):
    project = Project(tmp_path)
    project.suite("s", matrix("x"))
    hide = "import sys; sys.modules['jinja2'] = None; from trainmatrix.__main__ import main; main()"
    result = project.finish(project.spawn([sys.executable, "-c", hide, "run", *project.arguments()]))
    assert result.returncode == 3
    assert "trainmatrix needs jinja2" in result.stdout
    assert not project.results.exists()


def test_require_keeps_the_ranks_unless_the_test_went_on_after_it(tmp_path):
    tests = """
        import os
        def test_verdict(cell): cell.record(process=os.getpid()); cell.require(["wrong"], "here")
        def test_subtests(cell, subtests):
            cell.record(process=os.getpid())
            with subtests.test(): cell.require(["wrong"])
        def test_later(cell): cell.record(process=os.getpid()); cell.require([])
    """
    with Project(tmp_path) as project:
        project.suite("s", matrix("a", devices=2), tests)
        project.run()
        verdict, subtests, later = project.cells()["s/a/fp32/2"]["checks"]
    assert [check["outcome"] for check in (verdict, subtests, later)] == ["failed", "failed", "passed"]
    assert verdict["message"].endswith("wrong\nhere")
    assert verdict["evidence"]["process"] == subtests["evidence"]["process"] != later["evidence"]["process"]
