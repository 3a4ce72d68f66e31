import pytest

from support.runs import write_suite
from trainmatrix.errors import UsageError
from trainmatrix.hardware import Hardware
from trainmatrix.plan import make_plan
from trainmatrix.selftest import choose
from trainmatrix.settings import Settings
from trainmatrix.suites import load_suite


@pytest.mark.parametrize("names", [[], ["large"]])
def test_a_suite_without_faults_is_told_where_they_go(tmp_path, names):
    plan = make_plan(Settings(), [load_suite(write_suite(tmp_path, "[matrix]"))], Hardware(accelerator="cpu"))
    with pytest.raises(UsageError, match=r"lists its faults in faults\.toml"):
        choose(plan, names, all_checks=False)
