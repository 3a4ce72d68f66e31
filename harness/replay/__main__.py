"""Shows that each released bug fails its check on the bad release, and passes it on the good one."""

import argparse
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from replay.judging import claims
from replay.runs import finished, group
from replay.table import TABLE, read_bugs, select
from trainmatrix.base.errors import MachineryError, TrainmatrixError
from trainmatrix.base.processes import catch_interruptions
from trainmatrix.base.text import plural, some


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="nox -s replay --", description=__doc__)
    parser.add_argument("words", nargs="*", help="only bugs with one of these in the name, description, cell or check")
    parser.add_argument("-j", "--jobs", type=int, default=2, help="runs at once; default: 2")
    parser.add_argument("--table", type=Path, default=TABLE, help=f"default: {TABLE.name}")
    parser.add_argument("--results", type=Path, default=Path("results/replay"), help="default: results/replay")
    arguments = parser.parse_intermixed_args(words)
    if arguments.jobs < 1:
        parser.error("--jobs must be 1 or more")
    return arguments


def _new_folder(results: Path) -> Path:
    """Never an earlier replay's, whose results could be taken for those of a run that wrote none."""
    try:
        results.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=results))
    except OSError as error:
        raise MachineryError(f"Cannot write to {results}: {error.strerror}.") from error


def main(words: Sequence[str]) -> int:
    arguments = _parse(words)
    bugs = select(read_bugs(arguments.table), arguments.words)
    folder = _new_folder(arguments.results)
    runs = group((claim for bug in bugs for claim in claims(bug)), folder)
    print(f"{plural(len(bugs), 'bug')} in {plural(len(runs), 'run')}, kept in {folder}", flush=True)
    wrong: set[str] = set()
    with catch_interruptions() as interruption:
        for run in finished(runs, arguments.jobs, interruption):
            for claim, (holds, seen) in run.verdicts():
                lines = [f"{'ok   ' if holds else 'WRONG'} {claim}", seen]
                if not holds:
                    wrong.add(claim.bug.name)
                    lines += [shlex.join(["trainmatrix", *run.arguments()]), str(run.log)]
                print("\n      ".join(filter(None, lines)), flush=True)
    if interruption.requested:
        print("The replay was interrupted.")
        return 130
    others = f" Wrong: {some(sorted(wrong), len(wrong))}." if wrong else ""
    print(f"As the table says: {len(bugs) - len(wrong)} of {plural(len(bugs), 'bug')}.{others}")
    return 1 if wrong else 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except TrainmatrixError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
