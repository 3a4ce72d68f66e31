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
        assert outcomes == ["passed", "failed", "passed" if runtime == "docker" else "failed"]
        assert project.record()["env"]["INDEX"] == "https://***@index.invalid/simple"
        assert b"***" in written[project.results / project.record()["run"] / "cells/s/x/fp32/1/rank-0.log"]
        for secret in ("s3cr3t", PASSWORD, HOSTS):
            assert [place for place, content in written.items() if secret.encode() in content] == []
