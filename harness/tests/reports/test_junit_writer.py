import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree

from support.records import cell, record
from support.reporting import shared
from trainmatrix.record import Attempt, Check, Outcome
from trainmatrix.reports import junit_writer, write_reports

PASSED = Check(name="test_a", outcome="passed")
NASTY = "\x1b[31mred\x1b[0m \0 \udcff \uffff ]]> <b>&"


def drawn(folder, *cells):
    return etree.fromstring(junit_writer.render(record(*cells), folder))


@pytest.mark.parametrize("checks", [[], [PASSED]], ids=["no checks", "its finished checks passed"])
@pytest.mark.parametrize(
    ("outcome", "tag"),
    [
        ("failed", "failure"),
        *((outcome, "error") for outcome in ("crashed", "timed-out", "not-run")),
        *((outcome, "skipped") for outcome in ("known-issue", "skipped", "unsupported")),
        ("flaky", "flakyFailure"),
    ],
)
def test_a_cells_outcome_is_always_visible(tmp_path, outcome, tag, checks):
    [suite] = drawn(tmp_path, cell("s/ddp/fp32/2", outcome, checks=checks, message="why"))
    assert suite.get("name") == "s/ddp/fp32/2"
    assert [(each.tag, each.get("message")) for each in suite.findall("testcase/*")] == [(tag, "why")]
    for attribute, counted in (("tests", "testcase"), ("failures", "*/failure"), ("errors", "*/error")):
        assert int(suite.get(attribute)) == len(suite.findall(counted))


def test_a_known_issue_is_skipped_beside_a_new_failure(tmp_path):
    checks = [Check(name="old", outcome="failed", known_issue="bug 7"), Check(name="new", outcome="failed")]
    root = drawn(tmp_path, cell("s/ddp/fp32/2", "failed", checks=checks))
    assert root.find(".//testcase[@name='old']/skipped").get("message") == "known issue: bug 7"
    assert "-k new" in root.find(".//testcase[@name='new']/failure").text
    assert (root.get("tests"), root.get("failures")) == ("2", "1")


def test_a_flaky_check_passes_and_keeps_its_failure(tmp_path):
    first = Attempt(outcome="failed", checks=[Check(name="test_a", outcome="failed", message="once")])
    [case] = drawn(tmp_path, cell("s/ddp/fp32/2", "flaky", checks=[PASSED], earlier=[first])).iter("testcase")
    assert [(each.tag, each.get("message")) for each in case] == [("flakyFailure", "once")]


def test_valid_for_jenkins_whatever_a_test_printed(tmp_path):
    schema = etree.XMLSchema(file=shared("junit-schema/junit-10.xsd"))
    (tmp_path / "0.log").write_bytes(bytes(range(256)))
    kinds = ("passed", "failed", "error", "skipped")
    checks = [
        Check(name="n", outcome=kind).model_copy(update=dict.fromkeys(["name", "message", "details"], NASTY))
        for kind in kinds
    ]
    earlier = [Attempt(outcome="failed", checks=checks)]
    fields = {"checks": checks, "earlier": earlier, "logs": {"0": "0.log"}, "seconds": 1e-7}
    cells = [cell(f"s/{outcome}/fp32/1", outcome, **fields) for outcome in Outcome]
    cells = [each.model_copy(update={"reason": NASTY, "stacks": {"0": NASTY}, "node": NASTY}) for each in cells]
    write_reports(record(*cells, seconds=12345.678901), tmp_path)
    tree = etree.parse(tmp_path / "junit.xml")
    schema.assertValid(tree)
    assert tree.find(".//failure").get("message").startswith("red \\x00")


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(), st.floats())
def test_any_text_and_time_give_well_formed_xml(tmp_path_factory, text, seconds):
    checks = [Check(name=text, outcome="failed", message=text, details=text, seconds=seconds)]
    root = drawn(tmp_path_factory.getbasetemp(), cell(text, "failed", checks=checks, seconds=seconds))
    assert float(root.find(".//testcase[failure]").get("time")) >= 0
