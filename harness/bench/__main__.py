"""The benchmark. Every figure is a ratio between two things measured in the same run."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import earlier
import launches
import probing
import scaling
import simulation
import stack

from trainmatrix.base.errors import TrainmatrixError

# Ray's suite starts its own workers in every cell, whoever launches it, and collectives is no framework's.
SIX_SUITES = [f"{suite}/*/*/2" for suite in ("accelerate", "deepspeed", "lightning", "paddle", "torch", "transformers")]
PARTS = ("released", "launches", "overhead", "scaling", "stack", "simulation", "earlier", "probe")


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="the cells of `released`, `launches` and `earlier`")
    parser.add_argument("--only", action="append", choices=PARTS, help="repeatable; default: every part")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-isolate", action="store_true", help="`launches` leaves out its run with --isolate")
    parser.add_argument("--jobs", type=int, help="cells at once, for every way of launching; default: cores + 1")
    parser.add_argument("--durations", type=Path, default=Path("results/latest"), help="the run that is simulated")
    parser.add_argument("--commit", default="f286f58", help="the commit of `released` and `earlier`")
    parser.add_argument("--results", type=Path, default=Path("results/bench"), help="where `earlier` keeps its runs")
    arguments = parser.parse_args()
    wanted, agreed = arguments.only or PARTS, True
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        compare = partial(launches.real_cells, rounds=arguments.rounds, jobs=arguments.jobs, scratch=scratch)
        if "released" in wanted:
            print(f"the cells and checks of {arguments.commit}:")
            then = earlier.checkout(arguments.commit, scratch)
            cells = earlier.cells_of(then, arguments.patterns or SIX_SUITES)
            agreed &= compare(cells, earlier.checks_added_since(then), isolate=False)
        if "launches" in wanted:
            print("all checks:")
            agreed &= compare(arguments.patterns or SIX_SUITES, [], isolate=not arguments.no_isolate)
        if "overhead" in wanted:
            agreed &= launches.empty_cells(arguments.rounds, scratch)
        if "scaling" in wanted:
            scaling.cells(scratch, arguments.rounds)
            scaling.merging(scratch, arguments.rounds)
        if "stack" in wanted:
            stack.planning(arguments.rounds)
            stack.disk()
            agreed &= stack.rebuilds(scratch)
        if "simulation" in wanted:
            simulation.eight_gpus(arguments.durations)
        if "earlier" in wanted:
            then = earlier.checkout(arguments.commit, scratch)
            agreed &= earlier.whole_matrix(then, arguments.patterns, arguments.rounds, arguments.results.resolve())
        if "probe" in wanted:
            agreed &= probing.large_model(arguments.rounds, scratch)
    return 0 if agreed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TrainmatrixError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
