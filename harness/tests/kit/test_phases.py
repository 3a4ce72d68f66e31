"""Where a cell's time went. The stopwatches are tried on a stand-in for torch, whose calls advance a clock."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from support.runs import Project, matrix
from trainmatrix_kit.worker import phases


@pytest.fixture
def torch(monkeypatch):
    calls = []

    def taking(seconds):
        return lambda *_: calls.append(seconds) or seconds

    class ProcessGroup:
        allreduce = taking(100)

    def rendezvous(url):
        yield taking(10)()

    def helper(kind=ProcessGroup):
        taking(20)()
        return kind(), None

    native, distributed, c10d = map(ModuleType, ["torch._C", "torch.distributed", "torch.distributed.distributed_c10d"])
    native._cuda_init = taking(1)
    native._cuda_setDevice = lambda device: native._cuda_init() + taking(2)()
    distributed.ProcessGroup, distributed._verify_params_across_processes = ProcessGroup, taking(200)
    c10d.rendezvous, c10d._new_process_group_helper = rendezvous, helper
    for module in native, distributed, c10d:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(phases, "time", SimpleNamespace(perf_counter=lambda: sum(calls)))
    return SimpleNamespace(native=native, distributed=distributed, c10d=c10d, calls=calls)


def watched():
    stopwatches = phases.Stopwatches()
    stopwatches.watch()
    stopwatches.watch()
    return stopwatches


def test_cuda_is_timed_once_and_only_when_the_code_starts_it(torch):
    before, stopwatches = dict(vars(torch.native)), watched()
    assert (stopwatches.seconds, torch.calls) == ({}, [])
    assert [torch.native._cuda_setDevice(0) for _ in range(2)] == [3, 3]
    assert stopwatches.seconds == {"cuda": 3}
    assert vars(torch.native) == before


def test_each_group_counts_with_its_first_collective_and_no_later_one(torch):
    before, stopwatches = dict(vars(torch.distributed.ProcessGroup)), watched()
    assert next(torch.c10d.rendezvous("env://")) == 10
    one, other = (torch.c10d._new_process_group_helper()[0] for _ in range(2))
    assert [one.allreduce(), one.allreduce()] == [100, 100]
    torch.distributed._verify_params_across_processes(other)
    other.allreduce()
    assert torch.calls == [10, 20, 20, 100, 100, 200, 100]
    assert stopwatches.seconds == {"process_group": 350}
    assert vars(torch.distributed.ProcessGroup) == before


def test_a_group_of_another_class_finds_torchs_own_methods(torch):
    before, _ = dict(vars(torch.distributed.ProcessGroup)), watched()
    torch.c10d._new_process_group_helper()
    torch.c10d._new_process_group_helper(type("Threaded", (torch.distributed.ProcessGroup,), {}))
    assert vars(torch.distributed.ProcessGroup) == before


def test_an_error_passes_through_and_a_later_patch_stays(torch):
    torch.native._cuda_init = lambda: 1 / 0
    watched()
    wrapped = torch.native._cuda_init
    torch.native._cuda_init = patch = lambda: wrapped()
    with pytest.raises(ZeroDivisionError):
        torch.native._cuda_init()
    assert torch.native._cuda_init is patch


def test_a_release_without_these_functions_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._C", native := ModuleType("torch._C"))
    assert (watched().seconds, hasattr(native, "_cuda_init")) == ({}, False)


def test_without_torch_a_cell_records_its_starts_and_its_shutdown(tmp_path):
    with Project(tmp_path) as project:
        project.suite("s", matrix("plain", devices=2), "def test_fails(): raise OSError\ndef test_passes(): pass")
        project.run()
        found = project.cells()["s/plain/fp32/2"]["phases"]
    assert (found["starts"], found["cuda"], found["process_group"]) == (2, None, None)
    assert found["start"] > 0 and found["shutdown"] > 0
