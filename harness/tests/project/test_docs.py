import json
import re
import runpy
from pathlib import Path

import pytest

from support.records import cell, record

ROOT = Path(__file__).parents[3]
GENERATE = runpy.run_path(str(ROOT / "docs/generate.py"))


def test_the_generated_pages_are_fresh():
    for path, text in GENERATE["pages"]().items():
        assert path.read_text() == text, f"run `nox -s docs` to write {path.name} again"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert page.name == "README.md" or f"docs/{page.name}" in (ROOT / "README.md").read_text()


@pytest.fixture
def support_page(tmp_path):
    """Adds a run to a table that starts empty, and returns the page."""
    support = tmp_path / "support.json"
    support.write_text(json.dumps({"cells": {}, "shims": {}}))

    def after(run):
        (tmp_path / "results.json").write_text(run.model_dump_json())
        GENERATE["add_runs"]([tmp_path], support)
        return "\n".join(GENERATE["support_page"](support))

    return after


def test_a_partial_run_leaves_other_cells_as_they_were(support_page):
    support_page(record(cell("torch/tp/fp32/2"), cell("torch/tp/fp32/4"), cell("torch/tp/bf16/2")))
    later = (
        cell("torch/tp/fp32/8", "known-issue"),
        cell("torch/tp/fp32/2", "skipped"),
        cell("torch/tp/bf16/2", "failed"),
    )
    assert "| `tp` | CPU 2 4 (8) | written | written | written |" in support_page(record(*later))


def test_a_result_is_marked_for_as_long_as_it_rests_on_a_shim(support_page):
    page = support_page(record(cell("torch/tp/fp32/2", shims=["a gate is opened"]), cell("torch/tp/fp32/4")))
    assert "| `tp` | CPU 2† 4 |" in page and "- a gate is opened" in page
    page = support_page(record(cell("torch/tp/fp32/2")))
    assert "| `tp` | CPU 2 4 |" in page and "a gate is opened" not in page


def test_the_page_counts_the_cells_that_ran_on_a_gpu(support_page):
    assert re.search(r"None of the \d+ cells has run on a GPU", support_page(record(cell("torch/tp/fp32/2"))))
    page = support_page(on_a_gpu("2.11.0", cell("torch/tp/fp32/4")))
    assert re.search(r"\n1 of the \d+ cells have a result from a GPU", page)
    assert "| `tp` | CPU 2, GPU 4 |" in page


def test_each_result_from_a_gpu_is_counted_under_the_stack_that_it_came_from(support_page):
    support_page(on_a_gpu("2.11.0", *(cell(f"torch/ddp/{precision}/1") for precision in ("fp32", "bf16", "fp16"))))
    page = support_page(on_a_gpu("2.16.0", cell("torch/ddp/bf16/1"), cell("torch/ddp/fp16/1", "failed")))
    assert "| torch | 1 | H100 | 580.1 | torch 2.11.0 |\n| torch | 1 | H100 | 580.1 | torch 2.16.0 |" in page


def on_a_gpu(version, *cells):
    gpu = {"uuid": "GPU-1", "name": "H100", "capability": "9.0", "memory_mib": 80_000}
    stack = {
        "machines": [{"name": "one", "driver": "580.1", "gpus": [gpu]}],
        "suites": {"torch": {"packages": {"torch": version, "numpy": "2.5.2"}}},
    }
    return record(*cells, accelerator="cuda", runtime="current", stack=stack)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"keyword": "test_data"}, "-k"),
        ({"overrides": ["torch==2.8"]}, "--with"),
        ({"runtime": "current"}, "current"),
        ({"own_stack": {"image": "prod"}}, "--image"),
    ],
)
def test_a_narrowed_or_changed_run_is_refused(support_page, change, named):
    with pytest.raises(SystemExit, match=named):
        support_page(record(cell("torch/tp/fp32/2"), **change))
