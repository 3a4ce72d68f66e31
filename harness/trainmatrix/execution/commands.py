"""The results of a suite's own `command`, which speaks only through JUnit files and exit codes."""

from collections import Counter
from collections.abc import Mapping, Sequence

from trainmatrix.errors import UsageError
from trainmatrix.record import CHECK_WENT_WRONG
from trainmatrix.reports.junit_reader import read_checks
from trainmatrix_kit.names import check_matches
from trainmatrix_kit.protocol import RankReport


def read_command(
    files: Mapping[str, bytes], exit_codes: Sequence[int], ranks: int, skips: Sequence[tuple[Sequence[str], str]]
) -> tuple[dict[str, list[RankReport]], str | None]:
    """Each check's reports, and why the cell counts as crashed, if it does."""
    reports: dict[str, list[RankReport]] = {}
    problems = []
    for rank in range(ranks):
        who = f"rank {rank}'s command" if ranks > 1 else "its command"
        code = exit_codes[rank] if rank < len(exit_codes) else -1
        exited = f"{who} exited with code {code}"
        if (data := files.get(f"rank-{rank}.xml")) is None:
            problems.append(f"{exited} and wrote no JUnit file to $TRAINMATRIX_JUNIT")
            continue
        try:
            checks = read_checks(data, "its JUnit file")
        except UsageError as error:
            problems.append(f"{exited}, and {error}")
            continue
        if not checks:
            problems.append(f"{exited}, and its JUnit file has no test case")
        elif code and not any(check.outcome in CHECK_WENT_WRONG for check in checks):
            problems.append(f"{exited}, though no test case failed")
        uses: Counter[str] = Counter()
        for check in checks:
            uses[check.name] += 1
            name = check.name if uses[check.name] == 1 else f"{check.name} ({uses[check.name]})"
            report = RankReport(
                rank=rank,
                outcome=check.outcome,
                message=check.message,
                details=check.details,
                seconds=check.seconds,
                notes={},
            )
            # A command cannot be told to leave checks out, so their results are set aside here.
            if why := next((reason for globs, reason in skips if check_matches(check.name, globs)), None):
                report["outcome"], report["message"] = "skipped", why
            reports.setdefault(name, []).append(report)
    return reports, next(iter(problems), None)
