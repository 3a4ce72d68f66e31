"""Tries every mistake of the catalogue, and the healthy scripts with several seeds: `nox -s scripts`."""

import argparse
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.checking import HEALTHY, MISTAKES, check, programs_of, try_mistake


def mistake(folder, name):
    caught, message = try_mistake(folder / name, name)
    print(f"{'caught' if caught else 'MISSED'} {name}\n{textwrap.indent(message, '    ')}", flush=True)
    return caught


def healthy(folder, name, seed, devices):
    options = ["--devices", devices, "--precision", "fp32,bf16", "--seed", str(seed)]
    ended, record = check(folder / f"{name}-{seed}", HEALTHY[name], *options)
    measures = [one["measure"] for cell in record["cells"] for one in cell["checks"] if one["measure"]]
    share = max(((one["error"] or 0) / one["limit"] for one in measures), default=0)
    passed = all(cell["outcome"] == "passed" for cell in record["cells"])
    print(f"{name}, seed {seed}: " + (f"passed at {share:.2f} of a limit" if passed else ended.stdout), flush=True)
    return passed, share


def main():
    parser = argparse.ArgumentParser(prog="nox -s scripts --", description=__doc__)
    parser.add_argument("names", nargs="*", help="mistakes and healthy scripts, or `mistakes` or `healthy`")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--devices", default="1,2")
    arguments = parser.parse_args()
    groups = {"mistakes": MISTAKES, "healthy": HEALTHY}
    names = [name for given in arguments.names or groups for name in groups.get(given, [given])]
    if unknown := [name for name in names if name not in MISTAKES | HEALTHY]:
        parser.error(f"{unknown[0]} is none of {', '.join(MISTAKES | HEALTHY)}")
    programs_of("torch")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        folder = Path(scratch)
        caught = list(pool.map(lambda name: mistake(folder, name), [name for name in names if name in MISTAKES]))
        runs = [(name, seed) for seed in range(arguments.seeds) for name in names if name in HEALTHY]
        results = list(pool.map(lambda run: healthy(folder, *run, arguments.devices), runs))
    print(f"{sum(caught)} of {len(caught)} mistakes were caught")
    print(f"{sum(passed for passed, _ in results)} of {len(results)} healthy runs passed", end="")
    print(f", at up to {max((share for _, share in results), default=0):.2f} of a limit")
    return 0 if all(caught) and all(passed for passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
