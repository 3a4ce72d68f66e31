import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainmatrix.errors import UsageError
from trainmatrix.reports import junit_reader
from trainmatrix.reports.junit_reader import read_checks

FILE = """<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="99"><testsuite name="s" tests="99" failures="0">
  <testcase name="größe" classname="pkg.Sizes" time="0.25"/>
  <testcase name="b"><failure message="too big">trace</failure><system-out>printed</system-out></testcase>
  <testsuite name="inner"><testcase name="c"><skipped/><error/></testcase></testsuite>
  <testcase name="d"><skipped>no GPU</skipped></testcase>
</testsuite></testsuites>"""


def one(case):
    [check] = read_checks(f"<testsuite>{case}</testsuite>".encode(), "f.xml")
    return check


def test_cases_are_read_whatever_the_header_says():
    checks = {check.name: check for check in read_checks(FILE.encode(), "f.xml")}
    outcomes = {name: check.outcome for name, check in checks.items()}
    assert outcomes == {"größe": "passed", "b": "failed", "c": "error", "d": "skipped"}
    assert (checks["größe"].classname, checks["größe"].seconds) == ("pkg.Sizes", 0.25)
    assert (checks["b"].message, checks["b"].details, checks["d"].message) == ("too big", "trace\nprinted", "no GPU")


@pytest.mark.parametrize(
    "data",
    [
        *(FILE.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        FILE.replace("UTF-8", "UTF-16").encode(),
        FILE.replace("UTF-8", "ISO-8859-1").encode("latin-1"),
        FILE.replace("\n", "\r\n").encode(),
        f"\n\n  {FILE}".encode(),
        FILE.replace("<testsuites ", '<!-- by CI --><!DOCTYPE testsuites><testsuites xmlns="urn:junit" ').encode(),
    ],
    ids=lambda data: repr(data[:12]),
)
def test_other_spellings_read_the_same(data):
    assert read_checks(data, "f.xml") == read_checks(FILE.encode(), "f.xml")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0,160", 0.16), ("1,234.5", 1234.5), ("1.234,5", 1234.5), ("1 234,5", 1234.5), ("2.5s", 2.5), ("1e-3", 0.001)]
    + [(text, 0) for text in ("", "NaN", "inf", "-1", "soon")],
)
def test_times(text, seconds):
    assert one(f'<testcase name="a" time="{text}"/>').seconds == seconds


@pytest.mark.parametrize(
    ("attribute", "outcome"),
    [('status="notrun"', "skipped"), ('status="fail"', "failed"), ('status="run" result="skipped"', "skipped")],
)
def test_an_outcome_given_only_as_an_attribute_is_no_pass(attribute, outcome):
    assert one(f'<testcase name="a" {attribute}/>').outcome == outcome


def test_an_error_outside_any_case_is_kept():
    assert one('<error message="no database"/>').message == "no database"


def test_raw_output_that_xml_forbids_is_tolerated():
    data = b"<testsuite><testcase name='a'><failure>\x1b[31mred\x1b[0m \0 \xff &#0;</failure></testcase></testsuite>"
    assert read_checks(data, "f.xml")[0].message == "red \ufffd \ufffd \ufffd"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \n", "is empty"),
        (b"Segmentation fault", "is not XML"),
        (b"<html><body/></html>", "its root is <html>"),
        (FILE.encode()[:200], "truncated"),
        (b"<testsuite><a></b></testsuite>", "not well-formed"),
        (b"<testsuite>" * 101 + b"</testsuite>" * 101, "deeper than the limit of 100"),
        (b"<testsuite>" * 100_000, "deeper than the limit of 100"),
        (b'<testsuite name="s" failures="1"/>', "counts 1 failed in s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_are_named(data, words):
    with pytest.raises(UsageError, match=rf"^f\.xml .*{words}"):
        read_checks(data, "f.xml")


def test_a_file_cut_anywhere_is_refused():
    data = FILE.encode()
    for length in range(len(data)):
        with pytest.raises(UsageError, match=r"f\.xml"):
            read_checks(data[:length], "f.xml")


def test_a_file_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(junit_reader, "MAX_BYTES", 1 << 20)
    with pytest.raises(UsageError, match="limit of 1 MiB"):
        read_checks(FILE.encode() + b" " * (1 << 20), "f.xml")


@pytest.mark.parametrize("before", ["", "<!-- <a> -->", "<!--> <a> -->", "<?note <a> ?>"])
@pytest.mark.parametrize("value", ['"inner"', 'SYSTEM "{path}"'])
def test_entities_are_refused(tmp_path, before, value):
    (tmp_path / "private").write_text("inner")
    declaration = f"<!ENTITY e {value.format(path=tmp_path / 'private')}>"
    text = f'{before}<!DOCTYPE t [{declaration}]><testsuite><testcase name="&e;"/></testsuite>'
    with pytest.raises(UsageError, match="declares entities"):
        read_checks(text.encode("utf-16"), "f.xml")


def test_an_external_dtd_is_not_loaded(tmp_path):
    (dtd := tmp_path / "outside.dtd").write_text('<!ENTITY e "from outside">')
    text = f'<!DOCTYPE t SYSTEM "{dtd}"><testsuite><testcase name="a"><error>&e;</error></testcase></testsuite>'
    assert "from outside" not in read_checks(text.encode(), "f.xml")[0].details


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, len(FILE)), st.integers(0, 8), st.binary(max_size=4))
def test_damage_gives_checks_or_a_message(place, removed, added):
    data = FILE.encode()
    try:
        assert len(read_checks(data[:place] + added + data[place + removed :], "f.xml")) <= 4
    except UsageError as error:
        assert "f.xml" in str(error)
