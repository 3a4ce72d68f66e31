"""Runs a check over combinations of traits, and reports each fault with the smallest set that shows it."""

import os
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

from trainmatrix_kit.cell import FURTHER_FAILURES, IN_STEP, ONLY_RAISED, Cell
from trainmatrix_kit.combining import Combination, Cover
from trainmatrix_kit.exchange import NO_SHARED_FOLDER, EveryRankError
from trainmatrix_kit.job import Job
from trainmatrix_kit.phrases import listed
from trainmatrix_kit.traits import MORE_DEVICES, NEW_PROCESSES, Offer, Trait, with_traits
from trainmatrix_kit.wire.protocol import NOT_TRIED

#: Runs a job, and returns what is wrong with it. Its second argument is the job's traits.
Judge = Callable[[Job, list[Trait]], list[str]]

#: Names traits, separated by semicolons. One job then has exactly those, and no other job runs.
ONLY_VARIABLE = "TRAINMATRIX_TRAITS"
#: The most jobs that a thorough cell runs for the sake of pairs.
_MOST_JOBS = 16
_MOST_FINDINGS = 12
#: The most that a trait's ration is without `--thorough`. What fp16 adds to a checkpoint of bf16 is its loss
#: scale, which `test_resume` follows.
_MOST_RATION = {"bf16": 1, "fp16": 0}
#: The notes in which the report gets an error's size and the losses.
_PLOTTED = ("measure", "losses")


@dataclass(frozen=True)
class _Failure:
    lines: list[str]
    raised: bool
    notes: dict[str, Any]


def explore(cell: Cell, job: Job, offer: Offer, judge: Judge, *, jobs: int = 0) -> None:
    """Judge `job` with combinations of the offered traits, and fail the check once for each fault that is found.

    In fp32 every trait is tried, and in other precisions those that are their own. For the sake of pairs of traits, a
    cell that has the costly ones goes on to `jobs` jobs in all. A thorough cell tries every trait and more pairs, and
    has no rations.
    """
    if repeated := [name for name, count in Counter(trait.name for trait in offer.traits).items() if count > 1]:
        raise ValueError(f"the offer lists {listed(repeated)} more than once")
    asked = [name.strip() for name in os.environ.get(ONLY_VARIABLE, "").split(";") if name.strip()]
    if not (asked or cell.thorough or cell.leading_devices in (0, cell.devices)):
        pytest.skip(f"the cell of {cell.leading_devices} devices tries traits; with --thorough every cell does")
    reasons = {trait: _why_not(cell, offer, trait, asked=bool(asked)) for trait in (*offer.traits, *offer.declined)}
    search = _Search(cell, job, Cover([one for one in offer.traits if not reasons[one]], offer.conflicts), judge)
    if not search.cover.traits:
        pytest.skip("the adapter offers no trait for this check in this cell")
    try:
        if asked:
            search.only(asked)
        else:
            spare = _MOST_JOBS if jobs and cell.thorough else jobs if _has_time(cell) else 0
            search.everything(offer, spare)
    except _InterruptedError:
        pass
    search.record({trait.name: why for trait, why in reasons.items() if why and _means_something(cell, trait)})
    search.report()


def _has_time(cell: Cell) -> bool:
    return cell.thorough or (cell.precision == "fp32" and cell.devices <= 2)


def _means_something(cell: Cell, trait: Trait) -> bool:
    return not trait.precisions or cell.precision in trait.precisions


def _why_not(cell: Cell, offer: Offer, trait: Trait, *, asked: bool) -> str | None:
    if reason := offer.why_not(trait):
        return reason
    if not _means_something(cell, trait):
        return f"it needs {listed(trait.precisions)}"
    if trait.saves and not cell.shares_files:
        return NO_SHARED_FOLDER
    if trait == MORE_DEVICES and cell.devices == 1:
        return "the cell has one device"
    if trait in (NEW_PROCESSES, MORE_DEVICES) and not cell.shares_devices:
        return "the GPUs are in EXCLUSIVE_PROCESS mode"
    if trait.costly and not (asked or _has_time(cell)):
        return "it is slow, so without --thorough only fp32 cells of up to two devices have it"
    lacking = [other.name for other in trait.needs if _why_not(cell, offer, other, asked=asked)]
    return f"it needs {listed(lacking)}" if lacking else None


class _InterruptedError(Exception):
    """The search cannot go on, and has a finding that says why."""


class _Search:
    def __init__(self, cell: Cell, job: Job, cover: Cover, judge: Judge) -> None:
        self.cover = cover
        self._cell, self._job, self._judge = cell, job, judge
        self._tried: dict[Combination, _Failure | None] = {}
        self._spared: Combination = frozenset()
        #: By the names of the traits.
        self._findings: dict[str, _Failure] = {}

    def only(self, names: list[str]) -> None:
        known = {trait.name: trait for trait in self.cover.traits}
        if unknown := [name for name in names if name not in known]:
            pytest.skip(f"{ONLY_VARIABLE} names {listed(unknown)}, and this check has {'; '.join(known)}")
        chosen = self.cover.closed(self.cover.of(known[name] for name in names))
        if not self.cover.allows(chosen):
            pytest.skip(f"the traits of {ONLY_VARIABLE} do not go together")
        self._try(chosen)

    def everything(self, offer: Offer, spare_jobs: int) -> None:
        cover = self.cover
        suspects = [cover.closed(cover.of(group)) for group in offer.suspects if set(group) <= set(cover.traits)]
        confirmed = []
        for suspect in suspects:
            if cover.allows(suspect) and self._fails(suspect):
                cover.forbid(suspect)
                confirmed.append(suspect)
        try:
            self._cover(spare_jobs)
            # By now their parts have passed in other jobs, so shrinking them seldom takes one.
            while confirmed:
                self._shrink_suspect(confirmed[0])
                del confirmed[0]
        finally:
            for suspect in confirmed:
                self._find(suspect, "with", self._failure(suspect))

    def _cover(self, spare_jobs: int) -> None:
        cover, cell = self.cover, self._cell
        has_all = cell.thorough or cell.precision == "fp32"
        required = cover.of(trait for trait in cover.traits if has_all or trait.precisions)
        if not cell.thorough:
            most = _MOST_RATION.get(cell.precision, _MOST_JOBS)
            rations = {one: min(trait.ration, most) for one, trait in enumerate(cover.traits) if trait.ration}
            cover.ration(rations, required)
        passes = 0
        while (chosen := cover.for_untried()) and (not passes or required & self._reachable()):
            passes += self._try(chosen)
        self._spared = self._reachable() - required
        spare_jobs -= passes
        while spare_jobs > 0 and (chosen := cover.for_pairs()):
            spare_jobs -= self._try(chosen)

    def _reachable(self) -> Combination:
        """The untried traits that no fault or conflict keeps out."""
        return frozenset(one for one in self.cover.untried if self.cover.allows(self.cover.closed([one])))

    def _try(self, chosen: Combination) -> bool:
        """Returns whether it passed."""
        if not self._fails(chosen):
            self.cover.spend(chosen)
            return True
        self._shrink(chosen)
        if len(self._findings) >= _MOST_FINDINGS:
            stopped = f"the search stopped after {_MOST_FINDINGS} faults, so there may be more"
            self._findings["and more"] = _Failure([stopped], raised=True, notes={})
            raise _InterruptedError
        return False

    def _shrink(self, chosen: Combination) -> None:
        smallest = self.cover.shrink(chosen, self._fails)
        self.cover.forbid(smallest)
        self._find_smallest(smallest)

    def _find_smallest(self, smallest: Combination) -> None:
        self._find(smallest, "only with" if smallest else "even with", self._failure(smallest))

    def _shrink_suspect(self, suspect: Combination) -> None:
        if any(map(self._fails_unless_part_of_a_pass, self.cover.parts(suspect))):
            # The fault is not the suspected one, and may have been masked in a job that passed.
            self._shrink(suspect)
        else:
            self._find_smallest(suspect)

    def _failure(self, chosen: Combination) -> _Failure:
        failure = self._tried[chosen]
        assert failure is not None
        return failure

    def _fails_unless_part_of_a_pass(self, chosen: Combination) -> bool:
        passes = (other for other, failure in self._tried.items() if not failure)
        return (chosen in self._tried or not any(chosen <= other for other in passes)) and self._fails(chosen)

    def _find(self, chosen: Combination, how: str, failure: _Failure) -> None:
        names = self._names(chosen)
        first, *rest = failure.lines
        lines = [f"{'raises' if failure.raised else 'fails'} {how} {names}: {first}", *rest]
        print(*lines, sep="\n")
        self._findings[names] = _Failure(lines, failure.raised, failure.notes)

    def _names(self, chosen: Combination) -> str:
        return listed(self.cover.named(chosen), most=len(chosen)) if chosen else "no trait"

    def _fails(self, chosen: Combination) -> bool:
        if chosen not in self._tried:
            began = time.monotonic()
            self._tried[chosen] = self._run(chosen)
            print(f"it {'failed' if self._tried[chosen] else 'passed'} in {time.monotonic() - began:.1f} s")
            if not self._tried[chosen]:
                self.cover.passed(chosen)
        return self._tried[chosen] is not None

    def _run(self, chosen: Combination) -> _Failure | None:
        traits, notes = [self.cover.traits[one] for one in sorted(chosen)], self._cell.notes
        healthy = {key: notes[key] for key in _PLOTTED if key in notes}
        # If the job hangs or crashes, the log is all that tells of its traits.
        print(f"trying {ONLY_VARIABLE}='{'; '.join(self.cover.named(chosen))}'", flush=True)
        try:
            lines, raised = self._judge(with_traits(self._job, traits), traits), False
        except EveryRankError as error:
            traceback.print_exc()
            lines, raised = str(error).splitlines(), True
        except Exception as error:
            traceback.print_exc()
            lines = [f"{type(error).__name__}: {error}", "the ranks are out of step, so the search stopped here"]
            self._find(chosen, "with", _Failure(lines, raised=True, notes={}))
            raise _InterruptedError from error
        if not lines:
            return None
        failure = _Failure(lines, raised, {key: notes.pop(key) for key in _PLOTTED if key in notes})
        notes.update(healthy)
        return failure

    def record(self, not_offered: dict[str, str]) -> None:
        cover = self.cover
        names = [trait.name for trait in cover.traits]
        not_offered |= {
            names[one]: "without --thorough only fp32 has every trait" for one in sorted(self._spared & cover.untried)
        }
        measure = self._cell.notes.get("measure")
        facts = {
            "jobs": len(self._tried),
            "traits that passed": [name for one, name in enumerate(names) if one not in cover.untried],
            "traits that never passed": [names[one] for one in sorted(cover.untried - self._spared)],
            NOT_TRIED: [f"{name}: {reason}" for name, reason in not_offered.items()],
            "sets that the adapter keeps out": cover.conflicts,
            "pairs that passed together": "{} of {}".format(*cover.pairs),
            "largest share of a limit that passed": measure and round(measure["error"] / measure["limit"], 2),
        }
        self._cell.record(**{name: value for name, value in facts.items() if value})

    def report(self) -> None:
        if not self._findings:
            return
        (_, first), *further = sorted(self._findings.items(), key=lambda named: named[1].raised)
        others = {names: "\n".join(failure.lines) for names, failure in further}
        raised = any(failure and failure.raised for failure in (*self._tried.values(), *self._findings.values()))
        self._cell.notes.update(
            first.notes | {FURTHER_FAILURES: others, ONLY_RAISED: first.raised, IN_STEP: not raised}
        )
        pytest.fail("\n".join(first.lines), pytrace=False)
