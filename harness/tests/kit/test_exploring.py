"""The search over combinations of traits, with judges that fail for chosen sets."""

from itertools import combinations, permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainmatrix_kit import Cell, Job, Offer, Trait, traits
from trainmatrix_kit.cell import FURTHER_FAILURES
from trainmatrix_kit.exchange import EveryRankError
from trainmatrix_kit.exploring import explore

A, B, C, D, E, F = LETTERS = [Trait(letter) for letter in "abcdef"]


class Explored:
    def __init__(self, folder, offer, wrong=lambda names: False, **cell):
        fields = {"strategy": "ddp", "precision": "fp32", "devices": 2, "accelerator": "cpu"}
        fields |= {name: cell.pop(name) for name in fields.keys() & cell.keys()}
        self.cell = Cell(id="", seed=0, rank=0, processes=1, scratch=folder, **fields, **cell)
        self.jobs, self.messages = [], []

        def judge(job, _):
            self.jobs.append(job)
            return ["it is wrong"] if wrong(set(job.traits)) else []

        try:
            explore(self.cell, Job(**fields), offer, judge, jobs=5)
        except pytest.fail.Exception as failure:
            self.messages = [str(failure), *self.cell.notes[FURTHER_FAILURES].values()]
        self.sets = [set(job.traits) for job in self.jobs]
        self.evidence = self.cell.notes["evidence"]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.sets(st.frozensets(st.sampled_from("abcdef"), min_size=1, max_size=3), max_size=3))
def test_every_fault_of_up_to_two_traits_is_found_whatever_the_others(faults):
    found = Explored(None, Offer(traits=LETTERS), lambda names: any(one <= names for one in faults), thorough=True)
    smallest = {fault for fault in faults if not any(other < fault for other in faults)}
    named = {
        frozenset(filter("abcdef".__contains__, text[16:].partition(":")[0].replace(",", "").split()))
        for text in found.messages
    }
    assert {fault for fault in smallest if len(fault) < 3} <= named <= smallest


def test_the_message_names_the_smallest_set():
    def wrong(names):
        return {"tied weights", "activation checkpointing"} <= names

    found = Explored(None, Offer(traits=traits.COMMON).without(traits.WIDE), wrong)
    assert found.messages == ["fails only with tied weights and activation checkpointing: it is wrong"]
    assert len(found.jobs) < 22
    assert "traits that never passed" not in found.evidence


def test_what_a_trait_needs_goes_without_saying():
    found = Explored(None, Offer(traits=traits.COMMON[:-1]), lambda names: "resuming" in names)
    assert found.messages == ["fails only with resuming: it is wrong"]
    assert all("saves mid-run" in names for names in found.sets if "resuming" in names)
    assert found.evidence["traits that never passed"] == [trait.name for trait in traits.RESUMING]


def test_a_fault_that_another_trait_masks_is_found():
    found = Explored(None, Offer(traits=LETTERS), lambda names: "c" in names and "e" not in names)
    assert found.messages == ["fails only with c: it is wrong"]


@pytest.mark.parametrize(("suspects", "jobs"), [([], 2), ([()], 1)])
def test_a_fault_of_the_plain_job_is_reported_once(suspects, jobs):
    found = Explored(None, Offer(traits=LETTERS, suspects=suspects), lambda _: True)
    assert (found.messages, len(found.jobs)) == (["fails even with no trait: it is wrong"], jobs)


def test_a_thorough_cell_has_each_pair_together_and_apart_unless_it_is_forbidden():
    offer = Offer(traits=[*LETTERS, Trait("g", excludes=[A])], conflicts=[(B, C)])
    found = Explored(None, offer, thorough=True)
    together = {pair for pair in combinations("abcdefg", 2) if any(set(pair) <= names for names in found.sets)}
    assert set(combinations("abcdefg", 2)) - together == {("a", "g"), ("b", "c")}
    for one, other in permutations("abcdefg", 2):
        assert any(one in names and other not in names for names in found.sets)
    assert found.evidence["pairs that passed together"] == "19 of 19"


def test_other_device_counts_have_each_trait_in_as_few_jobs_as_conflicts_allow():
    found = Explored(None, Offer(traits=LETTERS, conflicts=[(A, B)]), devices=4)
    assert found.sets == [set("acdef"), set("bcdef")]


def test_a_costly_trait_is_in_one_job_and_the_report_says_where_it_is_in_none():
    offer = Offer(traits=[A, B, C, Trait("slow", costly=True)], declined={B: "mylib has none"})
    assert sum("slow" in names for names in Explored(None, offer).sets) == 1
    narrow = Explored(None, offer, precision="bf16")
    assert set().union(*narrow.sets) == {"a", "c"}
    assert [line.split(",")[0] for line in narrow.evidence["traits not tried"]] == [
        "b: mylib has none",
        "slow: it is slow",
    ]


@pytest.mark.parametrize(
    ("cell", "jobs"),
    [({}, 2), ({"precision": "bf16"}, 1), ({"precision": "fp16"}, 0)],
)
def test_a_rationed_trait_is_in_few_jobs_unless_the_cell_is_thorough(cell, jobs):
    rivals = [Trait(name, precisions=["fp32", "bf16", "fp16"]) for name in "wxyz"]
    offer = Offer(traits=[Trait("saving", ration=2), *rivals], conflicts=list(combinations(rivals, 2)))
    found = Explored(None, offer, **cell)
    assert sum("saving" in names for names in found.sets) == jobs
    assert set().union(*found.sets) >= set("wxyz")
    untried = [] if jobs else ["saving: without --thorough only fp32 has every trait"]
    assert found.evidence.get("traits not tried", []) == untried
    assert "traits that never passed" not in found.evidence
    assert sum("saving" in names for names in Explored(None, offer, thorough=True, **cell).sets) >= 4


def test_a_ration_never_keeps_out_a_trait_that_needs_it_or_a_suspect():
    saving = Trait("saving", ration=1)
    formats = [Trait(name, needs=[saving]) for name in "xyz"]
    offered = [A, saving, Trait("loading", needs=[saving]), *formats]
    offer = Offer(traits=offered, conflicts=list(combinations(formats, 2)), suspects=[(A, saving)])
    assert Explored(None, offer).sets[1:4] == [{"a", "saving", "loading", name} for name in "xyz"]
    found = Explored(None, offer, lambda names: {"a", "saving"} <= names, precision="fp16")
    assert found.messages == ["fails only with a and saving: it is wrong"]


def test_a_suspect_saves_the_search_and_is_still_shrunk():
    found = Explored(None, Offer(traits=LETTERS, suspects=[(D, E)]), lambda names: "e" in names, devices=4)
    assert found.messages == ["fails only with e: it is wrong"]
    assert found.sets[0] == {"d", "e"}


def test_a_suspect_that_is_the_smallest_set_costs_one_job():
    found = Explored(None, Offer(traits=LETTERS, suspects=[(D, E)]), lambda names: {"d", "e"} <= names, devices=4)
    assert found.messages == ["fails only with d and e: it is wrong"]
    assert found.sets == [{"d", "e"}, set("abcdf"), set("abcef")]


def test_only_the_largest_parts_of_a_suspect_take_a_job():
    offer = Offer(traits=LETTERS, suspects=[(A, B, C)])
    found = Explored(None, offer, lambda names: set("abc") <= names, precision="bf16")
    assert found.messages == ["fails only with a, b and c: it is wrong"]
    assert found.sets == [set("abc"), set("abdef"), set("bc"), set("ac")]


def test_a_suspect_that_fails_for_another_reason_is_shrunk_by_jobs_and_not_by_inference():
    def wrong(names):
        return "e" in names and "f" not in names

    offer = Offer(traits=[F, A, C, D, E], suspects=[(C, D, E)], conflicts=[(D, F)])
    found = Explored(None, offer, wrong, devices=4)
    assert set("face") in found.sets
    assert found.messages == ["fails only with e: it is wrong"]


def test_only_the_leading_device_count_tries_traits_unless_the_run_is_thorough():
    with pytest.raises(pytest.skip.Exception, match="the cell of 2 devices tries traits"):
        Explored(None, Offer(traits=LETTERS), devices=4, leading_devices=2)
    assert Explored(None, Offer(traits=LETTERS), devices=4, leading_devices=2, thorough=True).jobs


def test_another_precision_stops_once_its_own_traits_have_passed_and_names_the_rest():
    own = Trait("own", precisions=["bf16"])
    offer = Offer(traits=[A, own, B], conflicts=list(combinations([A, own, B], 2)))
    found = Explored(None, offer, precision="bf16")
    assert found.sets == [{"a"}, {"own"}]
    assert found.evidence["traits not tried"] == ["b: without --thorough only fp32 has every trait"]
    assert "traits that never passed" not in found.evidence
    assert {"b"} in Explored(None, offer, precision="bf16", thorough=True).sets


def test_an_error_on_every_rank_is_shrunk_and_comes_after_wrong_results():
    def wrong(names):
        if "a" in names:
            raise EveryRankError("ValueError: no")
        return "f" in names

    found = Explored(None, Offer(traits=LETTERS), wrong)
    assert found.messages == ["fails only with f: it is wrong", "raises only with a: ValueError: no"]


def test_an_error_on_one_rank_ends_the_search():
    found = Explored(None, Offer(traits=[A, B]), lambda _: 1 / 0)
    assert found.messages[0].startswith("raises with a and b: ZeroDivisionError")
    assert len(found.jobs) == 1


def test_the_variable_chooses_one_job(monkeypatch):
    monkeypatch.setenv("TRAINMATRIX_TRAITS", "a shorter last window; buffers")
    assert Explored(None, Offer(traits=traits.COMMON)).sets == [{"accumulation", "a shorter last window", "buffers"}]


def test_options_are_merged_and_never_shared_with_their_trait():
    first, second = Trait("one", options={"zero": {"a": 1}}), Trait("two", options={"zero": {"b": 2}, "c": 3})
    [job] = Explored(None, Offer(traits=[first, second]), devices=4).jobs
    assert job.options == {"zero": {"a": 1, "b": 2}, "c": 3}
    job.options["zero"].clear()
    assert first.options == {"zero": {"a": 1}}


def test_two_traits_of_one_name_are_refused():
    with pytest.raises(ValueError, match="lists a more than once"):
        Explored(None, Offer(traits=[A, Trait("a")]))
