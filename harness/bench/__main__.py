"""The benchmark. Every figure is a ratio between two things measured in the same run."""

import argparse
import sys
import tempfile
from pathlib import Path

import earlier
import launches
import probing
import scaling
import simulation
import stack

from trainmatrix.base.errors import TrainmatrixError

PARTS = ("launches", "overhead", "scaling", "stack", "simulation", "earlier", "probe")


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="the cells of `launches` (default: two ranks) and `earlier` (all)")
    parser.add_argument("--only", action="append", choices=PARTS, help="repeatable; default: every part")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, help="cells at once, for every way of launching; default: cores + 1")
    parser.add_argument("--durations", type=Path, default=Path("results/latest"), help="the run that is simulated")
    parser.add_argument("--commit", default="f286f58", help="the commit that `earlier` compares with")
    parser.add_argument("--results", type=Path, default=Path("results/bench"), help="where `earlier` keeps its runs")
    arguments = parser.parse_args()
    wanted, agreed = arguments.only or PARTS, True
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if "launches" in wanted:
            agreed &= launches.real_cells(arguments.patterns or ["*/*/*/2"], arguments.rounds, arguments.jobs, scratch)
        if "overhead" in wanted:
            agreed &= launches.empty_cells(arguments.rounds, scratch)
        if "scaling" in wanted:
            scaling.cells(scratch)
            scaling.merging(scratch)
        if "stack" in wanted:
            stack.planning(arguments.rounds)
            stack.disk()
            agreed &= stack.rebuilds(scratch)
        if "simulation" in wanted:
            simulation.eight_gpus(arguments.durations)
        if "earlier" in wanted:
            results = arguments.results.resolve()
            agreed &= earlier.same_cells(arguments.commit, arguments.patterns, arguments.rounds, scratch, results)
        if "probe" in wanted:
            agreed &= probing.large_model(arguments.rounds, scratch)
    return 0 if agreed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TrainmatrixError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
