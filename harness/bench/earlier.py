"""The cells of an earlier commit, run by that commit and by this one."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from figures import spread

from trainmatrix.base.errors import MachineryError
from trainmatrix.results.record import Record

_HERE = Path(__file__).parents[2]
_STACK = ("--runtime", "docker", "--accelerator", "cpu")


def _output(command: Sequence[str | Path], tree: Path, allowed: Sequence[int] = (0,)) -> str:
    environment = os.environ | {"PYTHONPATH": str(tree / "harness")}
    ended = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    if ended.returncode not in allowed:
        words = " ".join(map(str, command[:4]))
        raise MachineryError(f"{words} exited with {ended.returncode} in {tree}:\n{ended.stdout}{ended.stderr}")
    return ended.stdout


def _run(tree: Path, patterns: Sequence[str], results: Path) -> tuple[float, Record]:
    began = time.perf_counter()
    _output([sys.executable, "-m", "trainmatrix", "run", *patterns, *_STACK, "--results", results], tree, (0, 1))
    return time.perf_counter() - began, Record.model_validate_json((results / "latest/results.json").read_bytes())


def _cells_by_suite(tree: Path, patterns: Sequence[str]) -> dict[str, list[str]]:
    plan = _output([sys.executable, "-m", "trainmatrix", "plan", *patterns, "--accelerator", "cpu", "--json"], tree)
    suites: dict[str, list[str]] = {}
    for cell in json.loads(plan)["cells"]:
        if cell["runs"]:
            suites.setdefault(cell["id"].partition("/")[0], []).append(cell["id"])
    return suites


def same_cells(commit: str, patterns: Sequence[str], rounds: int, scratch: Path, results: Path) -> bool:
    """Returns whether every run ended well. This commit's runs are kept under `results`."""
    then = scratch / "earlier"
    _output(["git", "clone", "--quiet", "--no-checkout", _HERE, then], _HERE)
    _output(["git", "checkout", "--quiet", commit], then)
    suites = _cells_by_suite(then, patterns)
    for tree in (then, _HERE):
        _output([sys.executable, "-m", "trainmatrix", "build", *suites, *_STACK], tree)
    totals = {tree: [0.0] * rounds for tree in (then, _HERE)}
    well = True
    for turn, (suite, cells) in enumerate(suites.items()):
        seconds: dict[Path, list[float]] = {then: [], _HERE: []}
        for number in range(rounds):
            # They take turns at going first, so that a machine which slows down favours neither.
            for tree in (then, _HERE) if (turn + number) % 2 else (_HERE, then):
                took, record = _run(tree, cells, (results if tree == _HERE else scratch / "results") / suite)
                seconds[tree].append(took)
                totals[tree][number] += took
                if record.exit_code():
                    print(f"  cells of {suite} went wrong at {'this commit' if tree == _HERE else commit}")
                    well = False
        _report(suite, commit, seconds[then], seconds[_HERE])
    _report("all suites", commit, totals[then], totals[_HERE])
    return well


def _report(name: str, commit: str, then: Sequence[float], now: Sequence[float]) -> None:
    ratios = [later / earlier for earlier, later in zip(then, now, strict=True)]
    print(f"{name}: {spread(then, 0)} s at {commit}, and {spread(ratios, 2)} times that now", flush=True)
