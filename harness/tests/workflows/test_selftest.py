import pytest

from support.runs import write_suite
from trainmatrix.base.errors import UsageError
from trainmatrix.config.settings import Settings
from trainmatrix.config.suites import find_suites, load_suite
from trainmatrix.planning.hardware import Hardware
from trainmatrix.planning.nvidia import Gpu
from trainmatrix.planning.plan import make_plan
from trainmatrix.workflows.selftest import choose, left_out


@pytest.mark.parametrize("names", [[], ["large"]])
def test_a_suite_without_faults_is_told_where_they_go(tmp_path, names):
    plan = make_plan(Settings(), [load_suite(write_suite(tmp_path, "[matrix]"))], Hardware(accelerator="cpu"))
    with pytest.raises(UsageError, match=r"lists its faults in faults\.toml"):
        choose(plan, names, all_checks=False)


def on_one_gpu(capability):
    machine = Hardware(accelerator="cuda", gpus=(Gpu(uuid="GPU-0", capability=capability),))
    return choose(make_plan(Settings(), find_suites(), machine), [], all_checks=False)


def test_one_gpu_leaves_out_only_the_faults_that_need_more():
    plantings = on_one_gpu(9.0)
    assert {one.planned.cell.suite for one in plantings if one.planned.runs} == {suite.name for suite in find_suites()}
    assert {name.partition("/")[2] for names in left_out(plantings).values() for name in names} == {
        *("summed-not-averaged", "never-reduced", "sync-stays-off", "ranks-get-the-same-data", "one-bit-flips"),
        *("shards-not-broadcast", "optimizer-state-on-one-rank", "optimizer-state-lost-on-resize"),
        *("fsdp-never-shards", "mixed-precision-policy-ignored", "clipped-by-the-shards-norm", "overflow-stays-local"),
        *("pipeline-loses-a-chunk", "averaged-over-the-whole-mesh", "expert-gradients-summed", "experts-not-averaged"),
        *("ranks-shuffle-apart", "no-sync-never-ends", "prepared-model-never-reduces"),
        *("one-bit-in-transit", "summed-in-bf16", "odd-tail-dropped", "parts-swapped", "one-device-rounds-apart"),
    }


def test_a_gpu_without_bf16_plants_as_many_faults_in_torch_and_names_the_others():
    old, new = on_one_gpu(7.5), on_one_gpu(9.0)
    lost = {(one.planned.cell.suite, one.name) for one in new if one.planned.runs}
    lost -= {(one.planned.cell.suite, one.name) for one in old if one.planned.runs}
    assert "torch" not in {suite for suite, _ in lost}
    named = left_out(old)["needs compute capability 8.0, and this machine has 7.5"]
    assert sorted(named) == sorted(f"{suite}/{name}" for suite, name in lost)
