"""Running the cells on one release after another, and judging each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from trainmatrix.bisect.search import Boundary, Judgement, search
from trainmatrix.errors import MachineryError, UsageError
from trainmatrix.plan import Plan
from trainmatrix.record import WENT_WRONG, Outcome, Record
from trainmatrix.reports.text import first_line, first_lines, some
from trainmatrix.settings import Settings

# A rule that knows of the bug does not make the release a good one.
_BROKEN = WENT_WRONG | {Outcome.KNOWN_ISSUE}


@dataclass(frozen=True, kw_only=True)
class Question:
    package: str
    good: Version
    bad: Version


@dataclass(frozen=True, kw_only=True)
class Trial:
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
    if question.good >= question.bad:
        raise UsageError(f"--good {good} must be an earlier release than --bad {bad}.")
    if settings.runtime == "current":
        raise UsageError("bisect installs releases, which --runtime current cannot do. Use venv or docker.")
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
        for release, requirement in releases.items()
        if release in ends or (question.good < release < question.bad and (pre or not release.is_prerelease))
    }


@dataclass(kw_only=True)
class Bisection:
    question: Question
    releases: Mapping[Version, str]
    settings: Settings
    plan: Plan
    execute: Callable[[Version, Settings, Plan], Record]
    tell: Callable[[Trial], None]

    def run(self) -> tuple[Boundary, dict[Version, Trial]]:
        """Checks both ends, then searches with only the cells that pass at one and break at the other."""
        good = self._end(self.question.good, Judgement.GOOD)
        bad = self._end(self.question.bad, Judgement.BAD)
        trials = {good.release: good, bad.release: bad}

        def judge(release: Version) -> Judgement:
            trials[release] = self._try(release, every_cell=True)
            return trials[release].judgement

        return search(list(self.releases), judge), trials

    def _end(self, release: Version, expected: Judgement) -> Trial:
        trial = self._try(release, every_cell=False, excuse_known=expected == Judgement.GOOD)
        named = f"{self.question.package} {release}"
        if trial.judgement == Judgement.UNTESTABLE:
            cause = "\n".join(first_lines("\n".join(trial.record.problems), 30)) or trial.why
            raise MachineryError(f"--{expected} names {named}, which cannot be tested: {cause}")
        if trial.judgement != expected:
            raise UsageError(f"--{expected} names {named}, which is {trial.judgement}: {trial.why}")
        telling = {Outcome.PASSED} if expected == Judgement.GOOD else _BROKEN
        kept = {cell.id for cell in trial.record.cells if cell.outcome in telling}
        self.plan = self.plan.only(lambda planned: planned.id in kept)
        return trial

    def _try(self, release: Version, *, every_cell: bool, excuse_known: bool = False) -> Trial:
        settings = replace(self.settings, overrides=(*self.settings.overrides, self.releases[release]), shard=None)
        record = self.execute(release, settings, self.plan)
        if record.interrupted:
            raise KeyboardInterrupt
        # A full disk or a lost engine says nothing about the release, and will not go away by trying the next.
        if stopped := [problem for problem in record.problems if " could not be built: " not in problem]:
            raise MachineryError(stopped[0])
        self._require_installed(release, record)
        judgement, why = _judge(record, WENT_WRONG if excuse_known else _BROKEN, every_cell)
        trial = Trial(release=release, judgement=judgement, why=why, record=record)
        self.tell(trial)
        return trial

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
