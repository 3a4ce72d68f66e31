"""The real search of a scan, on simulated nodes."""

from itertools import combinations, permutations

import pytest

from support.scans import FAULTS, Simulated, with_bad_nodes


def named(search):
    return [tuple(suspect.nodes) for suspect in search.suspects()]


def undecided(search):
    return {node for each in search.coverage().undecided for node in each.nodes}


@pytest.mark.parametrize("count", range(1, 11))
def test_simulated_1024_nodes_are_sorted_out_in_four_rounds(count):
    for seed in range(3):
        site = with_bad_nodes(1024, count, 100 * count + seed)
        search = site.scan()
        assert (set(named(search)), undecided(search)) == ({(node,) for node in site.faults}, set())
        assert len(search.rounds) <= 4


@pytest.mark.parametrize(
    ("size", "rounds", "links"), [(1, 1, 0), (2, 1, 1), (3, 3, 3), (4, 3, 6), (6, 1, 3), (7, 2, 4)]
)
def test_healthy_nodes_are_all_tested_and_none_is_named(size, rounds, links):
    search = Simulated(size).scan()
    assert (named(search), undecided(search), len(search.rounds)) == ([], set(), rounds)
    assert len(search.coverage().links) == links
    assert {node for trials in search.rounds for trial in trials for node in trial.nodes} == set(search.kinds)


@pytest.mark.parametrize("size", [3, 4, 5])
@pytest.mark.parametrize("fault", FAULTS)
def test_one_bad_node_is_named_wherever_it_is(size, fault):
    for node in (f"n{number}" for number in range(size)):
        search = Simulated(size, {node: fault}).scan()
        assert (named(search), undecided(search)) == ([(node,)], set())


@pytest.mark.parametrize("wrong", ["wrong", "bits"])
def test_three_of_four_nodes_with_three_different_faults_are_told_apart(wrong):
    for nodes in permutations(["n0", "n1", "n2", "n3"], 3):
        search = Simulated(4, dict(zip(nodes, [wrong, "slow", "cut off"], strict=True))).scan()
        assert named(search) == sorted((node,) for node in nodes)


def test_two_of_four_nodes_that_are_wrong_are_named():
    for nodes in combinations(["n0", "n1", "n2", "n3"], 2):
        assert named(Simulated(4, dict.fromkeys(nodes, "wrong")).scan()) == [(node,) for node in nodes]


@pytest.mark.parametrize("fault", ["bits", "slow device"])
def test_the_device_is_named(fault):
    (suspect,) = Simulated(6, {"n3": fault}, gpus=8).scan().suspects()
    assert (suspect.nodes, suspect.devices) == (["n3"], ["GPU-n3-7"])


def test_neighbours_that_are_wrong_alike_do_not_clear_each_other():
    assert named(Simulated(8, {"n0": "bits", "n1": "bits"}, gpus=1).scan()) == [("n0",), ("n1",)]


@pytest.mark.parametrize("fault", ["wrong", "slow", "hangs"])
def test_a_link_is_named_and_neither_of_its_nodes(fault):
    assert named(Simulated(6, {("n2", "n3"): fault}).scan()) == [("n2", "n3")]
    hidden = Simulated(6, {("n1", "n4"): fault})
    assert named(hidden.scan()) == []
    search = hidden.scan(all_links=True)
    assert (named(search), len(search.coverage().links), len(search.rounds)) == ([("n1", "n4")], 15, 6)


def test_what_went_wrong_once_is_undecided_and_what_was_slow_once_is_nothing():
    search = Simulated(4, {("n0", "n1"): "wrong"}, once=True).scan()
    assert (named(search), undecided(search)) == ([], {"n0", "n1"})
    search = Simulated(4, {("n0", "n1"): "slow"}, once=True).scan()
    assert (named(search), undecided(search)) == ([], set())


def test_without_a_sound_partner_nobody_is_blamed():
    search = Simulated(2, {"n0": "wrong"}).scan()
    assert (named(search), undecided(search), len(search.rounds)) == ([], {"n0", "n1"}, 2)
    search = Simulated(16, {f"n{number}": "hangs" for number in range(16)}).scan()
    assert (named(search), len(undecided(search)), len(search.rounds)) == ([], 16, 3)
    assert "or the software" in search.coverage().undecided[0].why


def test_a_machine_that_reaches_no_other_does_not_blame_them():
    search = Simulated(4, dict.fromkeys(["n1", "n2", "n3"], "cut off")).scan(here="n0")
    assert (named(search), undecided(search) >= {"n1", "n2", "n3"}) == ([], True)


def test_two_nodes_say_that_their_link_had_nothing_to_be_held_against():
    search = Simulated(2, {"n0": "slow"}).scan()
    assert (search.coverage().speed_unjudged, undecided(search)) == (["n0", "n1"], set())


def test_two_slow_nodes_of_four_do_not_pass_for_the_usual():
    for nodes in combinations(["n0", "n1", "n2", "n3"], 2):
        assert named(Simulated(4, dict.fromkeys(nodes, "slow")).scan()) == [(node,) for node in nodes]


def test_nodes_of_a_rare_kind_are_given_partners_that_make_a_comparison():
    search = Simulated(8, {"n7": "slow"}, kinds={"n6": "rare", "n7": "rare"}).scan()
    assert named(search) == [("n7",)]
    search = Simulated(8, kinds={"n7": "rare"}).scan()
    assert (named(search), undecided(search), search.coverage().speed_unjudged) == ([], set(), ["n7"])


def test_like_devices_that_are_evenly_split_are_undecided():
    search = Simulated(4, {"n0": "bits", "n1": "bits"}, gpus=1).scan()
    assert (named(search), undecided(search)) == ([], {"n0", "n1", "n2", "n3"})
