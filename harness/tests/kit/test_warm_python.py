"""What a launcher sees of a warm Python is what it sees of a new interpreter, apart from the imports."""

import pytest

from support.runs import ISOLATED_RUNTIMES, Project, matrix

PRELOADED = "import os; IMPORTED_BY = os.getpid()"
SCRIPT = """
    import os, sys
    print(__name__, sys.argv[1:], os.environ.get("GIVEN"), os.environ.get("HOME"), os.getcwd(), input())
    print("to errors", file=sys.stderr)
    sys.exit(7)
"""
LIKE_PYTHON = """
    import multiprocessing, os, signal, subprocess, sys, time
    from multiprocessing import resource_tracker
    import pytest

    @pytest.fixture(params=["warm", "cold"])
    def python(cell, request):
        python = cell.python_for("a test", cold=request.param == "cold")
        asked = "import os, preloaded; print(preloaded.IMPORTED_BY == os.getpid())"
        assert subprocess.check_output([python, "-c", asked], text=True) == f"{request.param == 'cold'}\\n"
        return python

    def run(*command, **options):
        return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)

    @pytest.mark.parametrize("how", [["-u", os.path.abspath("script.py")], ["-B", "-m", "script"]])
    def test_arguments_variables_folder_and_streams(python, how, tmp_path):
        env = {name: value for name, value in os.environ.items() if name != "HOME"}
        env |= {"GIVEN": "a b", "PYTHONPATH": os.getcwd()}
        ended = run(python, *how, "-m", "it's", "", env=env, cwd=tmp_path, input="typed\\n")
        assert ended.stdout == f'''__main__ ['-m', "it's", ''] a b None {tmp_path} typed\\n'''
        assert (ended.returncode, ended.stderr) == (7, "to errors\\n")

    @pytest.mark.parametrize("code, expected, said", [
        ("pass", 0, ""),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("raise SystemExit('why')", 1, "why"),
        ("import os; os.kill(os.getpid(), 9)", -9, ""),
        ("import atexit, os; atexit.register(os.abort); atexit.register(os.write, 2, b'late')", -6, "late"),
    ])
    def test_endings(python, code, expected, said):
        ended = run(python, "-c", code)
        assert ended.returncode == expected and said in ended.stderr

    def test_a_signal_reaches_its_handler(python):
        code = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(3)); print(flush=True); time.sleep(60)"
        with subprocess.Popen([python, "-c", code], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            process.terminate()
            assert process.wait(30) == 3

    def test_killing_it_ends_the_program(python):
        code = "import time; print(flush=True); time.sleep(30); print('still here')"
        with subprocess.Popen([python, "-c", code], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            process.kill()
            assert process.stdout.read() == b""

    def double(pipe):
        import preloaded
        pipe.send((2 * pipe.recv(), preloaded.IMPORTED_BY == os.getpid()))

    def test_multiprocessing_spawns_through_it(python):
        resource_tracker.ensure_running()
        multiprocessing.set_executable(python)
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=double, args=[theirs])
        process.start()
        theirs.close()
        ours.send(21)
        assert ours.recv() == (42, python == sys.executable)
        process.join()
        assert process.exitcode == 0

    def test_an_option_that_only_a_new_interpreter_can_honour_gets_one(python):
        assert run(python, "-O", "-c", "print(__debug__)").stdout == "False\\n"
"""


@pytest.mark.parametrize("runtime", ["current", *ISOLATED_RUNTIMES[1:2]])
def test_a_warm_python_behaves_as_a_new_one_and_the_report_says_which_it_was(tmp_path, runtime):
    with Project(tmp_path, runtime) as project:
        project.suite("s", f'preload = "preloaded"\n{matrix("a")}', LIKE_PYTHON, preloaded=PRELOADED, script=SCRIPT)
        # multiprocessing turns these into options.
        ended = project.run("--env", "PYTHONWARNINGS=default", "--env", "PYTHONUTF8=1")
        cell = project.cells()["s/a/fp32/1"]
        assert [check["outcome"] for check in cell["checks"]] == ["passed"] * 22, ended.stdout
        assert cell["notes"] == [
            "a test started warm ranks, which are forks of the worker",
            "a test started cold ranks, which import everything anew",
        ]
        assert project.leftovers() == []


def test_a_worker_that_cannot_fork_offers_a_new_interpreter(tmp_path):
    threaded = "import threading, time; threading.Thread(target=time.sleep, args=[600], daemon=True).start()"
    test = "import sys\ndef test_it(cell): assert cell.python_for('torchrun') == sys.executable"
    with Project(tmp_path) as project:
        project.suite("s", f'preload = "threaded"\n{matrix("a")}', test, threaded=threaded)
        assert project.run().returncode == 0
        assert project.cells()["s/a/fp32/1"]["notes"] == ["torchrun started cold ranks, which import everything anew"]
