import base64
import functools
import http.server
import subprocess
import sys
import threading
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from support.reporting import command
from support.runs import write_suite
from trainmatrix.base.errors import MachineryError
from trainmatrix.stacks.releases import list_releases
from trainmatrix.workflows.bisect import Judgement, search

SUITE = 'requirements = ["tiny-sum"]\n[matrix]\nstrategy = ["one"]\nprecision = ["fp32", "bf16"]\ndevices = [1]\n'
TEST = "import tiny_sum\ndef test_sum(cell): assert cell.precision == 'fp32' or tiny_sum.SUM == 4"


def wheel(folder, version, total=4, python=">=3"):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"tiny_sum-{version}.dist-info"
    with zipfile.ZipFile(folder / f"tiny_sum-{version}-py3-none-any.whl", "w") as file:
        file.writestr("tiny_sum.py", f"SUM = {total}")
        file.writestr(
            f"{info}/METADATA",
            f"Metadata-Version: 2.1\nName: tiny-sum\nVersion: {version}\nRequires-Python: {python}\n",
        )
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        file.writestr(f"{info}/RECORD", "")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 40), st.integers(0, 40), st.sets(st.integers(1, 80)))
def test_the_search_brackets_the_first_bad_release(first_bad, later, broken):
    last = first_bad + later
    broken -= {last}
    asked = []

    def judge(release):
        asked.append(number := release.major)
        return Judgement.UNTESTABLE if number in broken else Judgement.BAD if number >= first_bad else Judgement.GOOD

    found = search([Version(str(number)) for number in range(last + 1)], judge)
    assert found.last_good.major == max(set(range(first_bad)) - broken)
    assert found.first_bad.major == min(set(range(first_bad, last + 1)) - broken)
    assert [each.major for each in found.untestable] == list(range(found.last_good.major + 1, found.first_bad.major))
    assert len(set(asked)) == len(asked) <= last.bit_length() + len(broken.intersection(asked))


@pytest.fixture
def index(tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            place = self.path.split("/")[1]
            admitted = self.headers.get("Authorization") == f"Basic {base64.b64encode(b'me:p@ss/word').decode()}"
            status = {"down": 503, "401": 401, "403": 403, "private": None if admitted else 401}.get(place)
            return self.send_error(status) if status else super().do_GET()

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("variable", ["UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"])
def test_releases_come_from_the_configured_index_in_order(tmp_path, index, variable):
    for version in ("1.10", "1.9", "1.10rc1"):
        wheel(tmp_path / "simple/tiny-sum", version)
    environ = {"HOME": str(tmp_path), "PIP_CONFIG_FILE": "/dev/null", "UV_INDEX": f"other={index}/lacks-it"}
    found = list_releases("tiny-sum", environ | {variable: f"{index}/simple"})
    assert list(found.values()) == ["tiny-sum==1.9", "tiny-sum==1.10rc1", "tiny-sum==1.10"]


def test_an_index_that_fails_is_an_error_without_its_password(tmp_path, index):
    url = index.replace("://", "://me:hunter2@") + "/down"
    with pytest.raises(MachineryError, match="503") as raised:
        list_releases("tiny-sum", {"HOME": str(tmp_path), "PIP_CONFIG_FILE": "/dev/null", "UV_DEFAULT_INDEX": url})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("variable", ["UV_DEFAULT_INDEX", "UV_INDEX", "UV_CONFIG_FILE"])
def test_a_named_index_gets_the_credentials_of_its_name(tmp_path, index, variable):
    wheel(tmp_path / "private/tiny-sum", "2.0")
    (tmp_path / "uv.toml").write_text(f'[[index]]\nname = "our-own.1"\nurl = "{index}/private"')
    environ = {"HOME": str(tmp_path), "PIP_CONFIG_FILE": "/dev/null", "UV_DEFAULT_INDEX": f"{index}/simple"}
    environ |= {"UV_INDEX_OUR_OWN_1_USERNAME": "me", "UV_INDEX_OUR_OWN_1_PASSWORD": "p@ss/word"}
    environ[variable] = str(tmp_path / "uv.toml") if variable == "UV_CONFIG_FILE" else f"our-own.1={index}/private"
    assert list(list_releases("tiny-sum", environ).values()) == ["tiny-sum==2.0"]


@pytest.mark.parametrize("status", ["401", "403"])
def test_only_an_extra_index_that_refuses_is_passed_over(tmp_path, index, status):
    wheel(tmp_path / "simple/tiny-sum", "1.0")
    environ = {"HOME": str(tmp_path), "PIP_CONFIG_FILE": "/dev/null", "PIP_INDEX_URL": f"{index}/simple"}
    warnings = []
    found = list_releases("tiny-sum", environ | {"PIP_EXTRA_INDEX_URL": f"{index}/{status}"}, warnings.append)
    assert list(found.values()) == ["tiny-sum==1.0"]
    assert warnings == [f"{index}/{status} answered {status}, so its releases, if any, are left out."]
    with pytest.raises(MachineryError, match=status):
        list_releases("tiny-sum", environ | {"PIP_INDEX_URL": f"{index}/{status}"})
    with pytest.raises(MachineryError, match="503"):
        list_releases("tiny-sum", environ | {"PIP_EXTRA_INDEX_URL": f"{index}/down"})


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("bisect")
    for version, total in (("1.0", 4), ("1.1", 4), ("1.3rc1", 5), ("1.3", 5), ("1.4", 5), ("1.6", 4), ("1.7", 4)):
        wheel(root / "wheels", version, total)
    wheel(root / "wheels", "1.2", python=">=4")
    write_suite(root / "sums", SUITE, TEST)
    write_suite(root / "not-asked-for", "[matrix]", "def test_it(): assert False")
    return root


@pytest.fixture
def bisect(project, monkeypatch):
    """Real releases, installed into real environments."""
    monkeypatch.chdir(project)
    monkeypatch.setenv("UV_FIND_LINKS", str(project / "wheels"))
    monkeypatch.setenv("TRAINMATRIX_CACHE", str(project / "cache"))
    # The made-up name is looked for in the folder alone; uv still gets pytest and NumPy from its index.
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    start = ("bisect", "sums", "--suites", ".", "--runtime", "venv", "--accelerator", "cpu", "--package", "Tiny_Sum")
    return lambda good, bad, *more: command(*start, "--good", good, "--bad", bad, *more)


def test_bisect_steps_past_a_release_that_does_not_install(bisect, project):
    ended = bisect("1.0", "1.3")
    assert ended.code == 0, ended.output
    assert "1.2 is untestable: it does not install" in ended.output and "rc1" not in ended.output
    assert "last good release: Tiny_Sum 1.1\nfirst bad release: Tiny_Sum 1.3\n1.2 could not be tested" in ended.output
    assert ended.output.count("] passed      sums/one/fp32/1") == 2, "only the ends run cells that never break"
    assert not (project / "results/latest").exists()


def test_bisect_finds_the_release_that_fixed_it(bisect):
    ended = bisect("1.7", "1.3")
    assert ended.code == 0, ended.output
    assert "last bad release: Tiny_Sum 1.4\nfirst good release: Tiny_Sum 1.6, which fixed it" in ended.output
    assert "tiny-sum: 1.4 -> 1.6" in ended.output


def test_bisect_installs_past_an_extra_index_of_pips_that_refuses(bisect, index, tmp_path, monkeypatch):
    for version, total in (("2.0", 4), ("2.1", 5)):
        wheel(tmp_path / "simple/tiny-sum", version, total)
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{index}/403 {index}/401 {index}/simple")
    ended = bisect("2.0", "2.1")
    assert (ended.code, "first bad release: Tiny_Sum 2.1" in ended.output) == (0, True), ended.output


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (("1.0", "1.1"), 2, "--bad names tiny-sum 1.1, which is good"),
        (("1.3", "1.4"), 2, "--good names tiny-sum 1.3, which is bad"),
        (("1.2", "1.3"), 3, "--good names tiny-sum 1.2, which cannot be tested"),
        (("1.0", "1.5"), 2, "no release 1.5. The nearest: 1.3, 1.4, 1.6"),
        (("1.3", "1.0"), 2, "--good names tiny-sum 1.3, which is bad"),
        (("1.0", "1.0.0"), 2, "are the same release"),
        (("main", "1.0"), 2, "--good takes a version"),
        (("1.0", "1.3", "--with", "tiny.sum>1"), 2, "Leave it out"),
        (("1.0", "1.3", "--runtime", "current"), 2, "Use venv or docker"),
    ],
)
def test_both_ends_are_checked_first(bisect, arguments, code, words):
    ended = bisect(*arguments)
    assert (ended.code, words in ended.output) == (code, True), ended.output
    assert "first bad" not in ended.output


def test_a_page_that_is_absent_prints_no_token(index, tmp_path):
    code = "import os; from trainmatrix.stacks.releases import list_releases; list_releases('absent', os.environ)"
    env = {"UV_NO_INDEX": "1", "UV_FIND_LINKS": f"{index}/absent/?token=hunter2", "HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True)
    assert done.stderr == ""


def test_a_release_whose_numbers_drift_is_bad(bisect, project):
    tracking = "import tiny_sum\ndef test_sum(cell): cell.track('sum', tiny_sum.SUM, tolerance=0.1)"
    (project / "sums/test_it.py").write_text(tracking)
    try:
        ended = bisect("1.1", "1.4")
    finally:
        (project / "sums/test_it.py").write_text(TEST)
    assert (ended.code, "first bad release: Tiny_Sum 1.3" in ended.output) == (0, True), ended.output
    assert "against 1.1, sum went from 4 to 5" in ended.output
