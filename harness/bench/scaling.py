"""What ten times the cells, and ten times the test cases, cost."""

from pathlib import Path

from figures import Cost, trainmatrix, write_empty_suite


def cells(scratch: Path) -> None:
    def run(count: int) -> Cost:
        suite = write_empty_suite(scratch / f"cells{count}", count, 1)
        options = ("--runtime", "current", "--accelerator", "cpu", "--results", scratch / "results")
        return trainmatrix("run", "--suites", suite, *options)

    few, many = run(200), run(2_000)
    print(
        f"2,000 empty cells against 200: {many.seconds / few.seconds:.1f} times the time,"
        f" {many.peak_kib / few.peak_kib:.2f} times the harness's peak memory",
        flush=True,
    )


def merging(scratch: Path) -> None:
    def merge(count: int) -> Cost:
        cases = "".join(f'<testcase classname="c" name="test_{number}" time="0.01"/>' for number in range(1000))
        suites = "".join(f'<testsuite name="suite{number}">{cases}</testsuite>' for number in range(count // 1000))
        file = scratch / f"cases{count}.xml"
        file.write_text(f"<testsuites>{suites}</testsuites>")
        return trainmatrix("merge", file, "--out", scratch / f"merged{count}")

    few, many = merge(20_000), merge(200_000)
    print(f"merging 200,000 test cases against 20,000: {many.seconds / few.seconds:.1f} times the time", flush=True)
