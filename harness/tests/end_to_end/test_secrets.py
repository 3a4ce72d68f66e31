"""Secrets reach the cells and nothing else."""

import pytest

from support.runs import ISOLATED_RUNTIMES, Project, engine, matrix

TOKEN, PASSWORD, HOSTS = "hf_<s3cr3t>&'token'", "hunter2hunter2", "only-on-the-host-1234"
TESTS = f"""
    import os
    def test_receives_them():
        assert len(os.environ["HF_TOKEN"]) == {len(TOKEN)} and "***" not in os.environ["INDEX"]
    def test_leaks_them(cell):
        print(dict(os.environ))
        cell.record(token=os.environ["HF_TOKEN"])
        raise RuntimeError(os.environ["HF_TOKEN"], os.environ["INDEX"], os.environ.get("CLOUD_SECRET"))
    def test_sees_nothing_of_the_host():
        assert not {{"CLOUD_SECRET", "UNRELATED"}} & set(os.environ)
"""


@pytest.mark.parametrize("runtime", ISOLATED_RUNTIMES)
def test_secrets_reach_no_report_record_log_or_image(tmp_path, runtime):
    with Project(tmp_path, runtime) as project:
        project.suite("s", matrix("x"), TESTS)
        project.env |= {"CLOUD_SECRET": HOSTS, "UNRELATED": "1"}
        index = f"INDEX=https://me:{PASSWORD}@index.invalid/simple"
        written = {"the terminal": project.run("--env", f"HF_TOKEN={TOKEN}", "--env", index).stdout.encode()}
        written |= {path: path.read_bytes() for path in project.results.rglob("*") if path.is_file()}
        if runtime == "docker":
            image = engine().images.get(project.record()["stack"]["suites"]["s"]["image_digest"])
            written["the image"] = repr([image.attrs, image.history()]).encode()

        outcomes = [check["outcome"] for check in project.cells()["s/x/fp32/1"]["checks"]]
        assert outcomes == ["passed", "failed", "failed" if runtime == "venv" else "passed"]
        assert project.record()["env"]["INDEX"] == "https://***@index.invalid/simple"
        assert b"***" in written[project.results / project.record()["run"] / "cells/s/x/fp32/1/rank-0.log"]
        for secret in ("s3cr3t", PASSWORD, HOSTS):
            assert [place for place, content in written.items() if secret.encode() in content] == []


CUTS = """
    import os
    SECRET = os.environ["WANDB_API_KEY"]
    def test_message(): raise RuntimeError("x" * 1960 + SECRET + "y" * 5000 + SECRET + "z" * 1985)
    def test_log(): os.write(1, (SECRET + " ").encode() * 60_000)
"""
LONG_CASE = """
    import os
    message = "x" * 31_980 + os.environ["WANDB_API_KEY"] + "y" * 64_000
    with open(os.environ["TRAINMATRIX_JUNIT"], "w") as file:
        file.write(f'<testsuite><testcase name="a"><failure message="{message}"/></testcase></testsuite>')
"""
DIES = "import os; print('x' * 470 + os.environ['WANDB_API_KEY'] * 30, flush=True); os._exit(1)"


def test_a_suites_own_secret_is_masked_before_any_text_is_cut(tmp_path):
    secret = "QwErTyUiOpAsDfGhJkLzXcVbNm0918273645qW"
    env = matrix("x") + f'[env.cpu]\nWANDB_API_KEY = "{secret}"'
    with Project(tmp_path) as project:
        project.suite("cuts", env, CUTS)
        project.suite("command", 'command = "python runner.py"\n' + env, None, runner=LONG_CASE)
        project.suite("rank", env, conftest=DIES)
        project.suite("worker", 'preload = "dies"\n' + env, dies=DIES)
        written = {"the terminal": project.run().stdout.encode()}
        written |= {path: path.read_bytes() for path in project.results.rglob("*") if path.is_file()}
        assert list(project.outcomes().values()) == ["failed", "failed", "crashed", "crashed"]
    pieces = [secret[start : start + 6].encode() for start in range(len(secret) - 5)]
    assert [place for place, content in written.items() if any(piece in content for piece in pieces)] == []
