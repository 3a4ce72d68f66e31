import contextlib
import heapq
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from trainmatrix.execution.scheduler import Capacity, Pace, Scheduler, Task
from trainmatrix.execution.sites.leases import open_leases

GPUS = tuple(f"GPU-{index}" for index in range(8))


def simulate(runs, capacity):
    """Runs side by side on one machine. Yields the time and the running placements after each start."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        schedulers = [Scheduler(capacity, stack.enter_context(open_leases(Path(folder)))) for _ in runs]
        for scheduler, tasks in zip(schedulers, runs, strict=True):
            for task in tasks:
                scheduler.add(task)
        now, running = 0.0, []
        while True:
            for number, scheduler in enumerate(schedulers):
                while placement := scheduler.take({"ready"}):
                    heapq.heappush(running, (now + placement.task.seconds, number, placement.task.ticket, placement))
                    yield now, placement, [entry[3] for entry in running]
            if not running:
                return
            now, number, ticket, _ = heapq.heappop(running)
            schedulers[number].finish(ticket)


def tasks(shapes, gpus=GPUS):
    return [
        Task(ticket=ticket, group="ready", devices=devices, seconds=seconds, gpus=gpus[-6:] if picky else gpus)
        for ticket, (devices, seconds, picky) in enumerate(shapes)
    ]


SHAPES = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 50), st.booleans()), max_size=20)


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(st.lists(SHAPES, min_size=1, max_size=3), st.integers(1, 8))
def test_no_gpu_is_leased_twice_and_every_cell_starts_once(runs, jobs):
    runs, started = [tasks(shapes) for shapes in runs], []
    for _, placement, running in simulate(runs, Capacity(cells=jobs)):
        leased = [gpu for one in running for gpu in one.gpus]
        assert len(leased) == len(set(leased))
        assert len(placement.gpus) == placement.task.devices
        assert set(placement.gpus) <= set(placement.task.gpus)
        assert len(running) <= jobs * len(runs)
        started.append(id(placement.task))
    assert sorted(started) == sorted(id(task) for run in runs for task in run)


def test_the_largest_and_longest_go_first_and_small_ones_fill_the_gaps():
    shapes = [(1, 1, False), (1, 5, False), (6, 10, False), (4, 2, False), (4, 3, False)]
    starts = [(now, placement.task.ticket) for now, placement, _ in simulate([tasks(shapes)], Capacity(cells=8))]
    assert starts == [(0, 2), (0, 1), (0, 0), (10, 4), (10, 3)]


def test_cpu_ranks_stay_within_the_budget_and_a_larger_cell_runs_alone():
    shapes = [(8, 1, False), (4, 1, False), (4, 1, False), (2, 1, False)]
    steps = simulate([tasks(shapes, gpus=())], Capacity(cells=9, devices=6))
    assert [sum(one.task.devices for one in running) for _, _, running in steps] == [8, 4, 6, 6]


def test_the_next_worker_starts_as_many_cells_early_as_ended_during_the_longest_import():
    pace = Pace()
    pace.imported_in(10.0)
    pace.imported_in(2.0)
    for now in (5.0, 21.0, 24.0, 29.0):
        pace.cell_ended(now)
    assert [pace.cells_during_an_import(now) for now in (30.0, 33.0, 50.0)] == [3, 2, 0]
