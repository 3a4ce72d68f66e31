"""An earlier commit: its cells and checks, and its whole matrix against this commit's."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from figures import spread

from trainmatrix.base.errors import MachineryError, UsageError
from trainmatrix.base.text import plural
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


def _trainmatrix(tree: Path, *words: str | Path, allowed: Sequence[int] = (0,)) -> str:
    return _output([sys.executable, "-m", "trainmatrix", *words], tree, allowed)


def checkout(commit: str, scratch: Path) -> Path:
    if not (tree := scratch / "earlier").exists():
        _output(["git", "clone", "--quiet", "--no-checkout", _HERE, tree], _HERE)
        _output(["git", "checkout", "--quiet", commit], tree)
    return tree


def cells_of(tree: Path, patterns: Sequence[str]) -> list[str]:
    plan = _trainmatrix(tree, "plan", *patterns, "--accelerator", "cpu", "--json")
    return [cell["id"] for cell in json.loads(plan)["cells"] if cell["runs"]]


def _checks_of(tree: Path) -> set[str]:
    files = [*tree.glob("suites/*/test_*.py"), tree / "harness/trainmatrix_kit/checks.py"]
    return {name for file in files for name in re.findall(r"^def (test_\w+)", file.read_text(), re.MULTILINE)}


def checks_added_since(tree: Path) -> list[str]:
    """They are left out with pytest's -k, which matches parts of names, so none may be part of an earlier check's."""
    then = _checks_of(tree)
    added = sorted(_checks_of(_HERE) - then)
    names = [*then, *(file.name for file in tree.glob("suites/*/test_*.py"))]
    if clashes := [(new, old) for new in added for old in names if new in old]:
        raise UsageError("leaving out {} would also leave out {}.".format(*clashes[0]))
    return added


def whole_matrix(then: Path, patterns: Sequence[str], rounds: int, results: Path) -> bool:
    """Returns whether every run ended well. The runs are kept under `results`."""
    ways = {"earlier": (then, []), "default": (_HERE, []), "quick": (_HERE, ["--quick"])}
    for tree in (then, _HERE):
        _trainmatrix(tree, "build", *patterns, *_STACK)
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    well = True
    for number in range(rounds):
        # The order turns round, so that a machine which slows down favours none.
        for way in ways if number % 2 else reversed(ways):
            tree, options = ways[way]
            began = time.perf_counter()
            _trainmatrix(tree, "run", *patterns, *options, *_STACK, "--results", results / way, allowed=(0, 1))
            seconds[way].append(time.perf_counter() - began)
            record = Record.model_validate_json((results / way / "latest/results.json").read_bytes())
            ran = plural(sum(cell.seconds > 0 for cell in record.cells), "cell")
            print(f"  {way}: {ran} in {seconds[way][-1]:.0f} s, exit code {record.exit_code()}", flush=True)
            well &= not record.exit_code()
    for way in ("default", "quick"):
        ratios = [now / before for now, before in zip(seconds[way], seconds["earlier"], strict=True)]
        print(f"the {way} matrix takes {spread(ratios, 2)} times as long as the earlier commit's whole one", flush=True)
    return well
