"""GitHub Actions: annotations for failures, and keeping a test's output from being taken for a command."""

import os
import re

from trainmatrix.analysis.attribution import attribute
from trainmatrix.base.text import first_line, first_lines, plural, some
from trainmatrix.reports.overview import remarks, verdict
from trainmatrix.results.record import Record

MOST_ANNOTATIONS = 10
MOST_CHARACTERS = 4096


def in_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS", "").lower() == "true"


def defuse(text: str) -> str:
    """The runner obeys `::name::` at the start of a line, even an indented one, and `##[name]` anywhere in it."""
    return re.sub(r"(^|[\r\n])([^\S\r\n]*):(?=:)", r"\1\2\\:", text).replace("##[", "##\\[")


def annotations(record: Record) -> list[str]:
    """One error for each cause and problem, as a step shows only ten, and a warning for what is flaky."""
    attribution = attribute(record)
    errors = [(f"suspect {some(one.nodes)}", [one.why]) for one in record.suspects]
    for cause in attribution.causes:
        example = cause.example
        lines = [example.heading, *first_lines(example.message, 20)]
        errors.append((cause.where, [*lines, f"again: {example.again}"] if example.again else lines))
    errors += [("trainmatrix", first_lines(problem, 20)) for problem in record.problems]
    if not errors and record.exit_code():
        errors.append(("trainmatrix", [verdict(record)]))
    if (count := len(errors) + attribution.left_out) > MOST_ANNOTATIONS:
        errors[MOST_ANNOTATIONS - 1 :] = [
            ("trainmatrix", [f"{plural(count - MOST_ANNOTATIONS + 1, 'more failure')}: see the summary"])
        ]
    flaky = list(remarks(record).get("Flaky", {}).items())[:MOST_ANNOTATIONS]
    return [_command("error", title, lines) for title, lines in errors] + [
        _command("warning", f"flaky: {some(cells)}", [reason]) for reason, cells in flaky
    ]


def _command(severity: str, title: str, lines: list[str]) -> str:
    start = f"::{severity} title={_escape(first_line(title, 200)).replace(':', '%3A').replace(',', '%2C')}::"
    *body, last = [_escape(first_line(line, 600).replace("##[", "##\\[")) for line in lines or [""]]
    # The last line is the command that repeats the failure, so the lines before it are dropped to fit.
    while body and len(start + "%0A".join([*body, last])) > MOST_CHARACTERS:
        body.pop()
    return start + "%0A".join([*body, last])


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
