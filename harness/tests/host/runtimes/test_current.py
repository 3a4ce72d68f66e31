"""The current interpreter as a runtime."""

import os
import subprocess
import sys


def test_the_users_own_pytest_options_do_not_deselect_a_failing_check(tmp_path):
    (suite := tmp_path / "s").mkdir()
    (suite / "suite.toml").write_text('[matrix]\nstrategy = "a"\nprecision = "fp32"\ndevices = 1')
    (suite / "test_it.py").write_text("def test_good(): pass\ndef test_bad(): assert False")
    command = [sys.executable, "-m", "trainmatrix", "run", "--suites", "s", "--runtime", "current"]
    variables = {**os.environ, "PYTEST_ADDOPTS": "-k good", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    ended = subprocess.run(
        [*command, "--accelerator", "cpu"], cwd=tmp_path, env=variables, capture_output=True, text=True, check=False
    )
    assert ended.returncode == 1
    assert "test_bad" in ended.stdout
