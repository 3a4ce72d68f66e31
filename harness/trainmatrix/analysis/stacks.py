"""The stack that a run tested, as flat facts, and how two stacks differ."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from trainmatrix.base.text import some
from trainmatrix.results.record import Record

Facts = dict[tuple[str, str], str]


def facts(record: Record) -> Facts:
    """Every fact except the packages, keyed by its part of the stack (the run, the machine or a suite) and name."""
    machines = record.stack.machines
    gpus = Counter(gpu.name for machine in machines for gpu in machine.gpus)
    found = {
        ("run", "runtime"): record.runtime,
        ("run", "accelerator"): record.accelerator,
        ("run", "seed"): str(record.seed),
        ("run", "trainmatrix"): record.version,
        ("run", "-k"): record.keyword or "",
        **{("run", f"--{key}"): given for key, given in record.own_stack.items()},
        ("run", "--with"): ", ".join(record.overrides),
        **{("run", f"--env {name}"): value or '""' for name, value in record.env.items()},
        ("machine", "name"): _distinct(machine.name for machine in machines),
        ("machine", "platform"): _distinct(machine.platform for machine in machines),
        ("machine", "driver"): _by_machine({machine.name: machine.driver for machine in machines}),
        ("machine", "driver's CUDA"): _by_machine({machine.name: machine.cuda for machine in machines}),
        ("machine", "GPUs"): ", ".join(f"{count} x {name}" for name, count in sorted(gpus.items())),
    }
    for name, suite in record.stack.suites.items():
        found |= {
            (name, "Python"): suite.python,
            (name, "interpreter"): suite.interpreter or "",
            (name, "CUDA"): suite.cuda or "",
            (name, "NCCL"): suite.nccl or "",
            (name, "environment"): suite.environment,
            (name, "base image"): suite.base_image or "",
            (name, "image"): suite.image_digest or "",
            (name, "added"): ", ".join(f"{package} {version}" for package, version in suite.added.items()),
            (name, "test sources"): suite.sources,
        }
    return {key: value for key, value in found.items() if value}


def by_part(record: Record) -> dict[str, dict[str, str]]:
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for (part, name), value in facts(record).items():
        parts[part][name] = value
    return {**parts, **{name: parts[name] for name in record.stack.suites}}


def frameworks(record: Record) -> dict[str, dict[str, str]]:
    """For each suite, the versions of what it tests. A module may be named by the start of its package's name."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for build, suite in record.stack.suites.items():
        for module in map(canonicalize_name, suite.frameworks or [build.partition("+")[0]]):
            if package := min((name for name in suite.packages if name.startswith(module)), key=len, default=None):
                found[build][package] = suite.packages[package]
    return found


def _distinct(values: Iterable[str | None]) -> str:
    return ", ".join(sorted(set(filter(None, values))))


def _by_machine(values: Mapping[str, str | None]) -> str:
    """Where the machines differ, each value with those that have it."""
    if len(distinct := sorted(set(filter(None, values.values())))) < 2:
        return "".join(distinct)
    return "; ".join(f"{value} on {some([name for name in values if values[name] == value], 8)}" for value in distinct)


@dataclass(frozen=True, kw_only=True)
class Difference:
    what: str
    before: str | None
    after: str | None
    where: list[str]
    package: bool


def differences(before: Record, after: Record) -> list[Difference]:
    """Lists packages first. A suite that only one run has is left out, since its cells show as new or missing."""
    shared = before.stack.suites.keys() & after.stack.suites.keys()
    lone = (before.stack.suites.keys() | after.stack.suites.keys()) - shared - {"run", "machine"}
    found: dict[tuple[str, str | None, str | None, bool], list[str]] = defaultdict(list)
    for package, old, new in ((True, _packages(before), _packages(after)), (False, facts(before), facts(after))):
        for key in sorted(old.keys() | new.keys()):
            if key[0] not in lone and old.get(key) != new.get(key):
                found[key[1], old.get(key), new.get(key), package].append(key[0])
    return [
        Difference(what=what, before=was, after=now, where=where, package=package)
        for (what, was, now, package), where in found.items()
    ]


def _packages(record: Record) -> Facts:
    return {
        (name, canonicalize_name(package)): version
        for name, suite in record.stack.suites.items()
        for package, version in suite.packages.items()
    }
