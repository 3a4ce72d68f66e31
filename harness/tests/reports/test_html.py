"""report.html in a real browser."""

import shutil

import pytest

from support.records import cell, matrix, record
from trainmatrix.analysis.attribution import MOST_CAUSES
from trainmatrix.reports import html as page_writer
from trainmatrix.reports import write_reports
from trainmatrix.results.record import (
    Check,
    Link,
    Losses,
    Measure,
    Outcome,
    Phases,
    Profile,
    Scan,
    StackRecord,
    SuiteStack,
    Suspect,
)
from trainmatrix_kit.wire.names import CellName, CellPattern

playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
expect = playwright.expect
pytestmark = pytest.mark.browser

BROKEN = "torch/ddp/bf16/2"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a record's page, and fails the test if the page logs an error or asks for any other file."""
    page, complaints = browser.new_page(), []
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: "report.html" in request.url or complaints.append(request.url))

    def open_page(run, fragment=""):
        write_reports(run, tmp_path)
        page.goto((tmp_path / "report.html").as_uri() + fragment)
        return page

    yield open_page
    page.close()
    assert not complaints


@pytest.fixture
def run(tmp_path):
    made = matrix(lambda s, t, p, d: p == "bf16" and d > 1)
    (tmp_path / "1.log").write_text("what rank one printed")
    made.cells[4] = cell(BROKEN, "failed", error=0.5, logs={"1": "1.log"})
    made.cells[4].checks[0].losses = Losses(seen=[3.0, 2.9, None], reference=[3.0, 2.8, 2.7])
    made.cells[4].checks[1].evidence = {"matmul dtype": "bfloat16"}
    made.stack = StackRecord(suites={"torch": SuiteStack(packages={"numpy": "2.4.6"})})
    return made


def test_the_verdict_counts_cause_and_stack(visit, run):
    page = visit(run)
    expect(page.locator("h1")).to_have_text("Failed: 8 of 36 cells went wrong")
    expect(page.locator("#counts button")).to_have_count(len(Outcome))
    expect(page.locator("#causes")).to_contain_text("every bf16 cell with 2 or more devices")
    page.get_by_text("1 package").click()
    expect(page.get_by_text("2.4.6")).to_be_visible()


def test_filters_and_search_combine_and_survive_a_reload(visit, run):
    page = visit(run)
    shown = page.locator(".cell:visible")
    page.click("[data-outcome=failed]")
    expect(shown).to_have_count(8)
    page.fill("#search", "*/fsdp2 head.bias")
    expect(shown).to_have_count(4)
    page.reload()
    expect(page.locator("#shown")).to_have_text("4 of 36 cells")
    page.click("#clear")
    expect(shown).to_have_count(36)
    page.click("[data-cause='0']")
    expect(shown).to_have_count(7)


def test_a_cell_shows_where_its_time_went_and_leaves_out_what_was_not_seen(visit, run):
    run.cells[4].phases = Phases(starts=2, start=0.25, process_group=1.5, shutdown=0.0)
    panel = visit(run, f"#cell={BROKEN}").locator("#details")
    expect(panel).to_contain_text("starting the ranks, 2 times0.25 sforming process groups1.50 sshutting down0.00 s")


def test_a_cell_opens_with_its_evidence_plots_log_and_command(visit, run):
    page = visit(run)
    page.get_by_label(f"{BROKEN}: failed").click()
    panel = page.locator("#details")
    for words in (f"trainmatrix run {BROKEN} -k test_matches_reference", "bfloat16", "past the limit of 1.0e-2"):
        expect(panel).to_contain_text(words)
    expect(panel.locator(".loss-plot circle")).to_have_count(2)
    error, limit = panel.locator("circle.past").get_attribute("cx"), panel.locator("line.limit").get_attribute("x1")
    assert float(error) > float(limit)
    panel.get_by_text("rank 1").click()
    expect(panel.get_by_text("what rank one printed")).to_be_visible()
    assert page.url.endswith(f"#cell={BROKEN}")
    page.go_back()
    expect(panel).to_be_hidden()


def test_evidence_lists_its_texts_and_folds_a_long_list(visit, run):
    traits = [f"trait {number}" for number in range(60)]
    run.cells[4].checks[1].evidence = {"passed": traits, "not tried": ["a, b", "c"], "shapes": [[1, 2], "3,4"]}
    panel = visit(run, f"#cell={BROKEN}").locator("#details")
    expect(panel.locator("dd li:visible")).to_have_text(["a, b", "c"])
    expect(panel).to_contain_text('[ [ 1, 2 ], "3,4" ]')
    panel.get_by_text("all 60").click()
    expect(panel.locator("dd li:visible")).to_have_text([*traits, "a, b", "c"])


def test_links_lead_to_cells(visit, run):
    page = visit(run, f"#cell={BROKEN}")
    expect(page.locator("#details h2")).to_have_text(BROKEN)
    page.get_by_role("link", name="Open first").click()
    expect(page.locator("#details h2")).to_have_text("torch/ddp/bf16/4")
    page.evaluate("location.hash = '#cell=no/such'")
    expect(page.locator("#details h2")).to_have_text("This run has no cell no/such")


def test_the_keyboard_is_enough(visit, run):
    page = visit(run)
    for key in ("/", "Enter", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#details h2")).to_have_text("torch/fsdp2/fp32/2")
    page.keyboard.press("n")
    expect(page.locator("#details h2")).to_have_text("torch/fsdp2/bf16/2")
    page.keyboard.press("Escape")
    expect(page.get_by_label("torch/fsdp2/bf16/2: failed")).to_be_focused()


def test_outcomes_differ_without_colour_and_both_themes_work(visit):
    page = visit(record(*(cell(f"s/{each}/fp32/1", each) for each in Outcome)))
    assert len(set(page.locator(".cell").all_inner_texts())) == len(Outcome)
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.click("#theme")
    assert page.evaluate(background) == light


def test_a_script_in_a_name_or_in_output_stays_text(visit, tmp_path):
    attack = "\"'></script><script>window.ran=1</script><img src=x onerror=window.ran=1><!-- &#+%"
    (tmp_path / "0.log").write_text(attack)
    checks = [Check(name=attack, outcome="failed", message=attack, details=attack, evidence={attack: attack})]
    fields = {"checks": checks, "logs": {attack: "0.log"}, "notes": [attack], "stacks": {"0": attack}}
    names = [attack, "<img src=x>/<script>/<img>/1"]
    page = visit(record(*(cell(name, "failed", **fields) for name in names), problems=[attack], env={attack: attack}))
    page.locator(".others .cell").click()
    page.reload()
    expect(page.locator("#details h2")).to_have_text(attack)
    expect(page.locator("#details .title b")).to_have_text(attack)
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_five_thousand_cells(visit):
    suites, strategies = [f"suite{n}" for n in range(10)], [f"way{n}" for n in range(42)]
    page = visit(matrix(lambda s, t, p, d: p == "bf16", suites, strategies, (1, 2, 4, 8)))
    page.fill("#search", "suite7/way41/bf16/8")
    expect(page.locator("#shown")).to_have_text("1 of 5,040 cells")
    page.click(".cell:not(.out)")
    expect(page.locator("#details h2")).to_have_text("suite7/way41/bf16/8")


def test_passes_that_rest_on_a_shim_are_marked_and_can_be_filtered(visit, run):
    for each in run.cells[:6]:  # Two of them failed.
        each.shims = ["a gate"]
    run.keyword = "test_"
    page = visit(run)
    shown = page.locator(".cell:visible")
    expect(page.locator("h1")).to_contain_text("4 passes rest on a shim; narrowed by -k test_")
    expect(page.locator("#legend")).to_contain_text("* rests on a shim")
    page.get_by_role("button", name="4 on a shim").click()
    page.reload()
    expect(shown).to_have_text(["✓*"] * 4)
    page.get_by_role("button", name="24 without a shim").click()
    expect(shown).to_have_text(["✓"] * 24)
    page.keyboard.press("Escape")
    expect(shown).to_have_count(36)
    page.get_by_label("torch/ddp/fp32/1: passed, rests on a shim").click()
    expect(page.locator("#details")).to_contain_text("a gate")


def test_a_page_without_room_for_every_check_keeps_the_failures(visit, monkeypatch):
    monkeypatch.setattr(page_writer, "MAX_CHECKS_TEXT", 1000)
    checks = [*(Check(name=f"t{n}", outcome="passed") for n in range(50)), Check(name="last", outcome="failed")]
    page = visit(record(cell(BROKEN, "failed", checks=checks)), f"#cell={BROKEN}")
    expect(page.locator("#details .title b")).to_have_text(["last", "t0", "t1"])
    expect(page.locator("#details")).to_contain_text("left out of this page for size: 48")


@pytest.mark.parametrize(
    ("search", "count"),
    [("+attention=sdpa", 2), ("*/ddp+attention=e*", 2), ("s/ddp/fp32/2+attention=sdpa", 1), ("*/*/*/2", 3)],
)
def test_search_takes_patterns_with_further_axes(visit, search, count):
    names = [f"s/ddp/fp32/{devices}+attention={value}" for value in ("eager", "SDPA") for devices in (1, 2)]
    page = visit(record(*map(cell, [*names, "t/ddp/fp32/2"])))
    page.fill("#search", search)
    expect(page.locator(".cell:visible")).to_have_count(count)
    page.locator(".cell:visible").first.click()
    expect(page.get_by_role("heading", name="+attention=")).to_be_visible()


def test_a_scripts_errors_are_plotted_by_step_and_by_module(visit, run):
    points = [Measure(what=name, error=error, limit=1e-3, plain=1e-5) for name, error in (("a", 0), ("b", None))]
    run.cells[4].checks[0].profile = Profile(steps=points[:1], modules=points, step=1)
    page = visit(run, f"#cell={BROKEN}")
    expect(page.locator(".series-plot")).to_have_count(2)
    expect(page.locator(".series-plot").last.locator("circle.past")).to_have_text("b: not finite, limit 1.0e-3")


def test_search_finds_what_the_command_line_finds(visit):
    names = [each.id for each in matrix(lambda *_: False, strategies=("ddp", "ddp-spawn", "a+b=c")).cells]
    names += ["torch/ddp/bf16/16+nodes=2", "torch/ddp/bf16/4+nodes=2+stack=Next", "torch/ddp/bf16/4+stack=next"]
    page = visit(record(*(cell(name, notes=["torch and deepspeed say so"]) for name in names)))
    searches = [
        *(
            "*/*/*/[24]",
            "*/*/*/[!1]",
            "*/*/*/[2-4]",
            "*/*/*/[9-1]",
            "*/*/*/??",
            "torch/ddp/fp??",
            "torch/ddp",
            "Torch/",
        ),
        *("*/*/bfloat16", "*/*/half/1", "*/*/constructor", "t*//32", "*/a+b=c", "*/[", "*/*/*/*/*", "*/ddp*+stack=n*"),
        *("+nodes=2", "*+nodes=*", "torch/ddp/bf16+nodes=1", "+stack=next+nodes=2"),
        *("torch/ddp/bf16 deepspeed/*/*/1", "nothing/* torch/ddp/fp32/2"),
        *("torch", "torch deepspeed", "deepspeed torch/ddp/fp32"),
    ]
    for search in searches:
        patterns = [CellPattern.parse(text) for text in search.split() if text.count("/") < 4]
        expected = {name for name in names if any(pattern.matches(CellName.parse(name)) for pattern in patterns)}
        page.fill("#search", search)
        shown = page.eval_on_selector_all(".cell:not(.out)", "tiles => tiles.map((tile) => tile.dataset.cell)")
        assert set(shown) == expected, search


def test_back_undoes_each_filter_search_and_clear(visit, run):
    run.cells[5].checks[1].outcome = "failed"
    page = visit(run)
    page.click("[data-outcome=failed]")
    page.locator("#search").press_sequentially("torch/ddp")
    page.select_option("#check", "test_ranks_agree")
    page.click("#clear")
    for shown in ("1 of 36 cells", "2 of 36 cells", "8 of 36 cells", "36 cells"):
        page.go_back()
        expect(page.locator("#shown")).to_have_text(shown)


def test_a_check_is_filtered_apart_where_it_failed_and_where_it_has_a_known_issue(visit):
    new = Check(name="test_resume", outcome="failed")
    known = Check(name="test_resume", outcome="failed", known_issue="an old bug")
    cells = [
        cell("s/known/fp32/1", "known-issue", checks=[known]),
        cell("s/passed/fp32/1", checks=[Check(name="test_resume", outcome="passed")]),
    ]
    expect(visit(record(*cells)).locator("#check option")).to_have_count(2)
    page = visit(record(*cells, cell("s/new/fp32/1", "failed", checks=[new])))
    for label, row in ("test_resume failed (1)", "new"), ("test_resume has a known issue (1)", "known"):
        page.select_option("#check", label=label)
        expect(page.locator(".suite tbody th:visible")).to_have_text([row])


def test_one_fault_on_several_ranks_is_one_cause_that_counts_its_further_tests(visit):
    starts = {1: "rank 0", 2: "ranks 0 and 1"}
    cells = [cell(f"s/ddp/bf16/{n}", "failed", message=f"{start}: no autocast") for n, start in starts.items()]
    cells[0].checks[1].outcome = "failed"
    causes = visit(record(*cells)).locator("#causes li")
    expect(causes).to_have_count(1)
    expect(causes).to_contain_text("test_matches_reference and 1 more failed")


def test_the_cells_of_rarer_causes_can_be_reached(visit):
    page = visit(record(*(cell(f"s/w{n}/fp32/1", "failed", message="x" * n) for n in range(1, MOST_CAUSES + 3))))
    page.get_by_text("and 2 rarer causes").click()
    expect(page.locator("#causes details a")).to_have_text([f"s/w{MOST_CAUSES + n}/fp32/1" for n in (1, 2)])
    page.locator("#causes details a").last.click()
    expect(page.locator("#details h2")).to_have_text(f"s/w{MOST_CAUSES + 2}/fp32/1")


def test_an_odd_address_filters_nothing_and_the_theme_survives_a_reload(visit, run):
    page = visit(run, "#cause=length")
    expect(page.locator("#shown")).to_have_text("36 cells")
    page.click("#theme")
    page.reload()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


def test_known_issues_stand_apart_and_every_cell_of_a_remark_can_be_reached(visit):
    issues = ["one thing (https://example.com/1; reproducer: one.py)", "another thing"]
    checks = [Check(name="test_it", outcome="failed", known_issue=issue) for issue in issues]
    page = visit(
        record(*(cell(f"s/w{n}/fp32/1", "known-issue", checks=checks, reason="; ".join(issues)) for n in range(12)))
    )
    page.get_by_text("2 different, in 12 cells").click()
    expect(page.locator("#remarks li")).to_have_count(2)
    expect(page.locator("#remarks .remark a")).to_have_attribute("href", "https://example.com/1")
    page.get_by_text("and 4 more").first.click()
    page.locator("#remarks").get_by_role("link", name="s/w11/fp32/1").click()
    expect(page.locator("#details a")).to_have_attribute("href", "https://example.com/1")


def test_the_stack_leads_with_the_framework_and_a_log_links_to_its_file(visit, run, tmp_path):
    packages = {"numpy": "2.4.6", "paddlepaddle": "3.3.1", "torchdata": "0.11", "torch": "2.16.0"}
    run.stack.suites["torch"] = SuiteStack(packages=packages, frameworks=["torch", "paddle"], base_image="cuda:13")
    page = visit(run, f"#cell={BROKEN}")
    expect(page.locator("#stack dd b")).to_have_text(["2.16.0", "3.3.1"])
    expect(page.locator("#stack")).to_contain_text("base imagecuda:13")
    assert page.locator("#details a").evaluate("link => link.href") == (tmp_path / "1.log").as_uri()
    copy = page.locator("#details .command button").first
    page.clock.install()
    copy.click()
    expect(copy).not_to_have_text("Copy")
    page.clock.fast_forward(3000)
    expect(copy).to_have_text("Copy")


def test_a_phone_shows_what_is_filtered_and_keeps_the_keyboard_in_the_open_cell(visit, run):
    wide = matrix(lambda *_: False, ["wide"], ["ddp+long"], (1, 2, 4, 8, 16, 32))
    page = visit(record(*run.cells, *wide.cells))
    page.set_viewport_size({"width": 390, "height": 800})
    grid = page.locator(".suite").last
    grid.locator(".cell").last.scroll_into_view_if_needed()
    expect(grid.locator("tbody th")).to_be_in_viewport(ratio=1)
    grid.evaluate("node => node.scrollLeft = 0")
    page.fill("#search", "wide/*/fp16/32")
    grid.scroll_into_view_if_needed()
    expect(page.locator(".cell:visible")).to_be_in_viewport(ratio=1)
    expect(grid.locator("thead th:visible")).to_have_text(["wide", "fp16", "devices", "32"])
    page.evaluate(f"location.hash = '#cell={BROKEN}'")
    assert page.locator(".loss-plot text").first.bounding_box()["height"] >= 11
    for key in ["Tab"] * 8 + ["Shift+Tab"] * 8:
        page.keyboard.press(key)
        expect(page.locator("#details :focus")).to_have_count(1)


def test_a_phone_breaks_a_name_only_if_it_would_cover_the_cells(visit):
    page = visit(matrix(lambda *_: False, ["transformers", "x" * 80], ["ddp"], (1, 2, 4, 8)))
    page.set_viewport_size({"width": 390, "height": 800})
    usual, long = (name.bounding_box() for name in page.locator(".suite th.name").all())
    assert usual["height"] < 30 < long["height"]
    assert long["width"] < 390 / 2


def test_a_rows_name_may_break_between_its_axes(visit):
    page = visit(record(cell("torch/ddp/fp32/2+nodes=2+stack=<b>")))
    assert page.locator(".suite tbody th").inner_html() == "ddp<wbr>+nodes=<wbr>2<wbr>+stack=<wbr>&lt;b&gt;"


def test_a_scan_is_drawn_nodes_by_nodes(visit):
    nodes = [f"n{number}" for number in range(100)]
    name = "collectives/default/all/2+nodes=2+on=n98,n99+round=1"
    links = [Link(nodes=("n98", "n99"), result="slow", bandwidth=0.006, cells=[name])]
    suspects = [Suspect(nodes=["n99"], why="it is slow")]
    page = visit(record(cell(name), scan=Scan(nodes=nodes, rounds=1, links=links), suspects=suspects))
    expect(page.locator("h1")).to_have_text("Failed: among 100 nodes, the scan blames n99")
    expect(page.locator("#scan")).to_contain_text("1 of 4,950 links tested in 1 round: n98–n99")
    expect(page.locator("#nodes tbody th.blamed")).to_have_text(["n99"])
    page.get_by_label("n98 and n99: slow, 0.006 GB/s").first.click()
    expect(page.locator("#details h2")).to_have_text(name)
