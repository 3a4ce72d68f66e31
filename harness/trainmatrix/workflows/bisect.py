"""Finding the first release of a package that breaks some cells, or that fixes them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from trainmatrix.base.errors import MachineryError, UsageError
from trainmatrix.base.text import first_line, first_lines, some
from trainmatrix.config.settings import Settings
from trainmatrix.planning.plan import Build, Plan
from trainmatrix.results.drift import Drift, drifts
from trainmatrix.results.record import WENT_WRONG, CellResult, Outcome, Record

# A release is bad even if a known-issue rule explains its failure.
_BROKEN = WENT_WRONG | {Outcome.KNOWN_ISSUE}


class Judgement(StrEnum):
    GOOD = "good"
    BAD = "bad"
    UNTESTABLE = "untestable"


@dataclass(frozen=True, kw_only=True)
class Boundary:
    # "Last" and "first" are in the order from the good end to the bad one, which runs backwards for a fix.
    last_good: Version
    first_bad: Version
    untestable: list[Version]
    """The releases between the two, any of which may be the true first bad one."""


def search(releases: Sequence[Version], judge: Callable[[Version], Judgement]) -> Boundary:
    """The first of `releases` is known to be good, and the last to be bad."""
    good, bad = 0, len(releases) - 1
    untestable: set[int] = set()
    while untried := [place for place in range(good + 1, bad) if place not in untestable]:
        place = untried[len(untried) // 2]
        match judge(releases[place]):
            case Judgement.GOOD:
                good = place
            case Judgement.BAD:
                bad = place
            case Judgement.UNTESTABLE:
                untestable.add(place)
    return Boundary(last_good=releases[good], first_bad=releases[bad], untestable=list(releases[good + 1 : bad]))


@dataclass(frozen=True, kw_only=True)
class Question:
    package: str
    good: Version
    bad: Version


@dataclass(frozen=True, kw_only=True)
class ReleaseResult:
    release: Version
    judgement: Judgement
    why: str
    record: Record


def ask(package: str, good: str, bad: str, settings: Settings) -> Question:
    try:
        name = canonicalize_name(package, validate=True)
    except InvalidName:
        raise UsageError(f"--package takes a package's name, such as torch, not {package!r}.") from None
    question = Question(package=name, good=_version("--good", good), bad=_version("--bad", bad))
    if question.good == question.bad:
        raise UsageError(f"--good {good} and --bad {bad} are the same release.")
    if settings.runtime == "current" or settings.export:
        given = "--from" if settings.export else "--runtime current"
        raise UsageError(f"bisect installs releases, which {given} cannot do. Use venv or docker, with an index.")
    if name in map(_named, settings.overrides):
        raise UsageError(f"--with also names {package}, whose version bisect chooses. Leave it out.")
    return question


def _version(flag: str, text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise UsageError(f"{flag} takes a version, such as 2.4.1, not {text!r}.") from None


def _named(requirement: str) -> str | None:
    try:
        return canonicalize_name(Requirement(requirement).name)
    except InvalidRequirement:
        return None


def between(question: Question, releases: Mapping[Version, str], *, pre: bool) -> dict[Version, str]:
    """The releases from the good one to the bad one."""
    if not releases:
        raise UsageError(f"No index that uv or pip is configured with has a release of {question.package}.")
    ends = (question.good, question.bad)
    for end in ends:
        if end not in releases:
            near = [each for each in releases if each < end][-2:] + [each for each in releases if each > end][:2]
            raise UsageError(f"{question.package} has no release {end}. The nearest: {', '.join(map(str, near))}.")
    return {
        release: requirement
        for release, requirement in sorted(releases.items(), reverse=question.good > question.bad)
        if release in ends or (min(ends) < release < max(ends) and (pre or not release.is_prerelease))
    }


@dataclass(kw_only=True)
class Bisection:
    question: Question
    releases: Mapping[Version, str]
    settings: Settings
    plan: Plan
    execute: Callable[[Version, Settings, Plan], Record]
    report: Callable[[ReleaseResult], None]
    # The cells at the good end. A release from whose numbers they have drifted is bad too.
    _baseline: dict[str, CellResult] = field(default_factory=dict, init=False)

    def run(self) -> tuple[Boundary, dict[Version, ReleaseResult]]:
        """Checks both ends, then searches with only the cells that pass at one and break at the other."""
        good = self._end(self.question.good, Judgement.GOOD)
        self._baseline = {cell.id: cell for cell in good.record.cells}
        bad = self._end(self.question.bad, Judgement.BAD)
        results = {good.release: good, bad.release: bad}

        def judge(release: Version) -> Judgement:
            results[release] = self._try(release, every_cell=True)
            return results[release].judgement

        return search(list(self.releases), judge), results

    def _end(self, release: Version, expected: Judgement) -> ReleaseResult:
        result = self._try(release, every_cell=False, excuse_known=expected == Judgement.GOOD)
        named = f"{self.question.package} {release}"
        if result.judgement == Judgement.UNTESTABLE:
            cause = "\n".join(first_lines("\n".join(result.record.problems), 30)) or result.why
            raise MachineryError(f"--{expected} names {named}, which cannot be tested: {cause}")
        if result.judgement != expected:
            raise UsageError(f"--{expected} names {named}, which is {result.judgement}: {result.why}")
        informative = {Outcome.PASSED} if expected == Judgement.GOOD else _BROKEN
        kept = {cell.id for cell in result.record.cells if cell.outcome in informative}
        kept |= {name for name, drift in self._drifts(result.record) if drift.comparable}
        self.plan = self.plan.only(lambda planned: planned.id in kept)
        return result

    def _try(self, release: Version, *, every_cell: bool, excuse_known: bool = False) -> ReleaseResult:
        settings = self.settings.replace(overrides=(*self.settings.overrides, self.releases[release]), shard=None)
        builds = {
            name: Build(build.suite, replace(build.stack, overrides=(*build.stack.overrides, self.releases[release])))
            for name, build in self.plan.builds.items()
        }
        record = self.execute(release, settings, replace(self.plan, builds=builds))
        if record.interrupted:
            raise KeyboardInterrupt
        # A full disk or a lost engine says nothing about the release, and will not go away by trying the next.
        if record.stopped_by:
            raise MachineryError(record.stopped_by)
        self._require_installed(release, record)
        judgement, why = _judge(record, WENT_WRONG if excuse_known else _BROKEN, every_cell)
        if judgement == Judgement.GOOD and (moved := self._drifts(record)):
            name, drift = max(moved, key=lambda found: found[1].comparable)
            judgement = Judgement.BAD if drift.comparable else Judgement.UNTESTABLE
            why = f"{name}: against {self.question.good}, {drift.detail}"
        result = ReleaseResult(release=release, judgement=judgement, why=why, record=record)
        self.report(result)
        return result

    def _drifts(self, record: Record) -> list[tuple[str, Drift]]:
        known = [cell for cell in record.cells if cell.id in self._baseline]
        return [(cell.id, drift) for cell in known for drift in drifts(self._baseline[cell.id], cell)]

    def _require_installed(self, release: Version, record: Record) -> None:
        for suite, stack in record.stack.suites.items():
            packages = {str(canonicalize_name(name)): version for name, version in stack.packages.items()}
            found = packages.get(self.question.package)
            if found and Version(found).public != release.public:
                raise MachineryError(
                    f"{suite} ran on {self.question.package} {found}, although {release} was asked for"
                )


def _judge(record: Record, broken: frozenset[Outcome], every_cell: bool) -> tuple[Judgement, str]:
    if wrong := [cell for cell in record.cells if cell.outcome in broken]:
        return Judgement.BAD, f"{some([cell.id for cell in wrong], 2)}: {first_line(wrong[0].reason)}"
    if record.problems:
        return Judgement.UNTESTABLE, "it does not install: " + first_line(" ".join(record.problems[0].split()), 300)
    passed = [cell.id for cell in record.cells if cell.outcome == Outcome.PASSED]
    others = [cell for cell in record.cells if cell.outcome != Outcome.PASSED]
    if others and (every_cell or not passed):
        return Judgement.UNTESTABLE, f"{others[0].id} is {others[0].outcome}: {first_line(others[0].reason)}"
    return (Judgement.GOOD, f"{some(passed, 2)} passed") if passed else (Judgement.UNTESTABLE, "no cell ran")
