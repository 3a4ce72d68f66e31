"""What ten times the cells, and ten times the test cases, cost."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from figures import Cost, spread, trainmatrix, write_empty_suite


def cells(scratch: Path, rounds: int = 1) -> None:
    def run(count: int) -> Cost:
        suite = write_empty_suite(scratch / f"cells{count}", count, 1)
        options = ("--runtime", "current", "--accelerator", "cpu", "--results", scratch / "results")
        return trainmatrix("run", "--suites", suite, *options)

    pairs = [(run(200), run(2_000)) for _ in range(rounds)]
    few, many = (spread([cost.peak_kib / 1024 for cost in side]) for side in zip(*pairs, strict=True))
    print(
        f"2,000 empty cells against 200: {_time_ratio(pairs)} times the time,"
        f" {spread([large.peak_kib / small.peak_kib for small, large in pairs], 2)} times the harness's peak memory,"
        f" {many} MiB against {few}",
        flush=True,
    )


def merging(scratch: Path, rounds: int = 1) -> None:
    def merge(count: int) -> Cost:
        cases = "".join(f'<testcase classname="c" name="test_{number}" time="0.01"/>' for number in range(1000))
        suites = "".join(f'<testsuite name="suite{number}">{cases}</testsuite>' for number in range(count // 1000))
        file = scratch / f"cases{count}.xml"
        file.write_text(f"<testsuites>{suites}</testsuites>")
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            return trainmatrix("merge", file, "--out", Path(folder, "merged"))

    pairs = [(merge(20_000), merge(200_000)) for _ in range(rounds)]
    print(f"merging 200,000 test cases against 20,000: {_time_ratio(pairs)} times the time", flush=True)


def _time_ratio(pairs: Sequence[tuple[Cost, Cost]]) -> str:
    return spread([many.seconds / few.seconds for few, many in pairs])
