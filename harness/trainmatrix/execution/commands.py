"""The results of a suite's own `command`, which reports only through JUnit files and exit codes."""

import re
import signal
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from trainmatrix.base.errors import UsageError
from trainmatrix.results.junit import JUnitSuite, problems_of, read_suites
from trainmatrix.results.record import CHECK_WENT_WRONG, Check
from trainmatrix_kit.wire.names import check_matches
from trainmatrix_kit.wire.protocol import TEARDOWN, RankReport, describe_exit

_FILE = "its JUnit file"
_EXIT_CHECK = "command"
# pytest adds this failure to those of a test's subtests.
_COUNT_OF_SUBTESTS = re.compile(r"contains \d+ failed subtests?")
_SHELL_CODES = {124: "ran out of time", 126: "could not be run", 127: "was not found"}


@dataclass
class CommandResults:
    # Each check's reports, by its name and, for a failure after its first, the part's name.
    checks: dict[tuple[str, str], list[RankReport]] = field(default_factory=lambda: defaultdict(list))
    # The failures after which the runner tried a case again.
    reruns: list[tuple[str, RankReport]] = field(default_factory=list)
    # Why the cell counts as crashed.
    problems: list[str] = field(default_factory=list)


def read_command(
    files: Mapping[str, bytes],
    exit_codes: Sequence[int],
    ranks: int,
    skips: Sequence[tuple[Sequence[str], str]],
    mask: Callable[[str], str] = str,
) -> CommandResults:
    results = CommandResults()
    for rank in range(ranks):
        code = exit_codes[rank] if rank < len(exit_codes) else -1
        who = f"rank {rank}'s command" if ranks > 1 else "its command"
        exited = f"{who} exited with code {code}"
        if (data := files.get(f"rank-{rank}.xml")) is None:
            results.problems.append(f"{exited} and wrote no JUnit file to $TRAINMATRIX_JUNIT")
            continue
        try:
            suites = read_suites(data, _FILE, mask)
        except UsageError as error:
            results.problems.append(f"{exited}, and {error}")
            continue
        if problem := _problem(suites, code):
            results.problems.append(f"{exited}, {problem}")
        _add_cases(results, suites, rank, skips)
    return results


def judge_exits(exit_codes: Sequence[int], last_output: Mapping[int, str]) -> CommandResults:
    """For `verdict = "exit-code"`: one check, which passes if every rank's command exits with 0."""
    results = CommandResults()
    for rank, code in enumerate(exit_codes):
        output = last_output.get(rank, "")
        lines = [
            f"exited with code {code}: {output.rpartition(chr(10))[2] or 'it printed nothing'}",
            *output.splitlines()[:-1],
        ]
        message = "\n".join([lines[0], *(["before that:", *lines[1:]] if lines[1:] else [])]) if code else ""
        check = Check(name=_EXIT_CHECK, outcome="failed" if code else "passed", message=message)
        results.checks[_EXIT_CHECK, ""].append(_report(check, rank))
        if how := _abnormal_exit(code):
            results.problems.append(f"its command exited with code {code}, which means that a program in it {how}")
    return results


def _problem(suites: Sequence[JUnitSuite], code: int) -> str | None:
    checks = [check for suite in suites for check in suite.checks]
    failed = sum(check.outcome in CHECK_WENT_WRONG for check in checks)
    # Some runners exit with the number of their failures.
    if code != failed and (how := _abnormal_exit(code)):
        return f"which means that a program in it {how}"
    if code > 1 and failed and any(suite.name == "pytest" for suite in suites):
        return "which from pytest means that the session did not end as usual"
    if doubts := problems_of(suites, _FILE):
        return f"and {doubts[0]}"
    if not checks:
        return f"and {_FILE} has no test case"
    return "though no test case failed" if code and not failed else None


def _abnormal_exit(code: int) -> str | None:
    """A shell passes a signal on as 128 plus its number, and `sys.exit(child.returncode)` as 256 minus it."""
    for number in (code - 128, 256 - code if code != 255 else 0):
        if number in set(signal.Signals):
            return describe_exit(-number)
    return _SHELL_CODES.get(code)


def _add_cases(
    results: CommandResults, suites: Sequence[JUnitSuite], rank: int, skips: Sequence[tuple[Sequence[str], str]]
) -> None:
    def left_out(check: Check) -> str | None:
        """A command cannot be told to leave checks out, so their results are set aside here."""
        return next((reason for globs, reason in skips if check_matches(check.name, globs)), None)

    uses: Counter[str] = Counter()
    for suite in suites:
        names: dict[tuple[str, str], str] = {}
        for check in suite.checks:
            # pytest writes a case again when its teardown fails too.
            if check.outcome == "error" and (first := names.get((check.classname, check.name))):
                if not left_out(check):
                    results.checks[first, TEARDOWN].append(_report(check, rank))
                continue
            uses[check.name] += 1
            name = check.name if uses[check.name] == 1 else f"{check.name} ({uses[check.name]})"
            names[check.classname, check.name] = name
            report = _report(check, rank)
            if why := left_out(check):
                report["outcome"], report["message"] = "skipped", why
            results.checks[name, ""].append(report)
        failures: Counter[str] = Counter()
        for check in suite.further:
            if not left_out(check) and not _COUNT_OF_SUBTESTS.fullmatch(check.message):
                failures[name := names[check.classname, check.name]] += 1
                results.checks[name, f"[failure {failures[name] + 1}]"].append(_report(check, rank))
        flaky = (check for check in suite.flaky if not left_out(check))
        results.reruns += [(names[check.classname, check.name], _report(check, rank)) for check in flaky]


def _report(check: Check, rank: int) -> RankReport:
    return RankReport(
        rank=rank, outcome=check.outcome, message=check.message, details=check.details, seconds=check.seconds, notes={}
    )
