"""A test whose `cells` mark fits no cell would vanish from every run, and leave the run green."""

import ast
import re
from pathlib import Path

import pytest

from trainmatrix.cells import Pattern
from trainmatrix.hardware import detect
from trainmatrix.plan import make_plan
from trainmatrix.settings import Settings
from trainmatrix.suites import find_suites
from trainmatrix_kit import checks
from trainmatrix_kit.names import check_matches

SCENARIOS = Path(__file__).parents[4] / "shared" / "SCENARIOS.md"
each_suite = pytest.mark.parametrize("suite", find_suites(), ids=lambda suite: suite.name)


def nodes_of(suite):
    return [node for file in suite.directory.glob("test_*.py") for node in ast.walk(ast.parse(file.read_text()))]


def checks_of(suite):
    functions = {node.name for node in nodes_of(suite) if isinstance(node, ast.FunctionDef)}
    return {name for name in functions if name.startswith("test_")} | set(checks.__all__)


@each_suite
def test_every_pattern_in_a_test_fits_a_cell(suite):
    cells = [one.cell for one in make_plan(Settings(), [suite], detect("cpu")).cells if one.outcome != "unsupported"]
    texts = {node.value for node in nodes_of(suite) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    patterns = [Pattern.parse(text) for text in texts if text.startswith("*/")]
    assert [pattern.text for pattern in patterns if not any(map(pattern.matches, cells))] == []


@each_suite
def test_every_rule_names_checks_that_exist(suite):
    globs = {re.split(r"[\[?]", glob)[0] for rule in suite.rules for glob in rule.checks}
    assert [glob for glob in globs if not any(check_matches(name, [glob]) for name in checks_of(suite))] == []


@each_suite
def test_every_known_issue_has_versions_and_a_reproducer(suite):
    assert [
        rule.known_issue for rule in suite.rules if rule.known_issue and not (rule.versions and rule.reproducer)
    ] == []


@pytest.mark.skipif(not SCENARIOS.is_file(), reason="SCENARIOS.md is not beside this checkout")
def test_every_named_scenario_is_a_test():
    named = set(re.findall(r"^\| `(test_\w+)`", SCENARIOS.read_text(), re.MULTILINE))
    assert named
    assert named - set().union(*map(checks_of, find_suites())) == set()
