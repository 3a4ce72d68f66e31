"""Which cells a run covers, and why any of them will not run. `make_plan` is a pure function."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Literal

from trainmatrix.base.errors import UsageError
from trainmatrix.base.text import plural, suggest
from trainmatrix.config.rules import Rule
from trainmatrix.config.scripts import known_values, suites_of
from trainmatrix.config.settings import Settings
from trainmatrix.config.stacks import Stack
from trainmatrix.config.suites import MAX_CELLS, Suite
from trainmatrix.planning.cuda import card_problem, cuda_release, least_capability, remedy
from trainmatrix.planning.hardware import Hardware, detect
from trainmatrix.planning.selection import covering, names_devices, parse_pattern, select, share
from trainmatrix_kit.wire.names import STACK, CellName, CellPattern
from trainmatrix_kit.wire.placeholders import fill

MAX_CPU_DEVICES = 4
# Set for a cell whose GPUs admit one process each, so that checks which start more ranks on them can skip.
EXCLUSIVE_VARIABLE = "TRAINMATRIX_EXCLUSIVE_GPUS"
_LEAST_CAPABILITY = {"bf16": 8.0, "tf32": 8.0}


@dataclass(frozen=True, kw_only=True, slots=True)
class PlannedCell:
    cell: CellName
    # The outcome of a cell that will not run.
    outcome: Literal["skipped", "unsupported"] | None = None
    reason: str = ""
    launch: str = "ranks"
    timeout: float = 0.0
    capability: float = 0.0
    # Checks that are left out: their globs, and why.
    skips: tuple[tuple[tuple[str, ...], str], ...] = ()
    known_issues: tuple[Rule, ...] = ()
    # Variables for this cell alone, set after the worker's imports.
    env: Mapping[str, str] = field(default_factory=dict)
    # In place of the run's -k.
    keyword: str | None = None
    # If true, it tries traits whatever its number of devices.
    leads: bool = False
    # Whether it is checked as with `--thorough`, whatever the settings say.
    thorough: bool = False
    # The names of the nodes that it must run on, if it may not run on any.
    on: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return self.cell.id

    @property
    def ranks(self) -> int:
        """How many processes report on each check."""
        return self.cell.devices if self.launch == "ranks" else self.cell.nodes

    @property
    def per_node(self) -> int:
        return self.cell.devices // self.cell.nodes

    @property
    def runs(self) -> bool:
        return self.outcome is None


@dataclass(frozen=True)
class Build:
    """A suite on a stack. Each has its own image or environment, its own worker and its own entry in the record."""

    suite: Suite
    stack: Stack

    def cells(self, nodes: Sequence[int] = (1,)) -> Iterator[CellName]:
        return (cell.with_axis(STACK, self.stack.name) for count in nodes for cell in self.suite.cells(count))

    def env_on(self, accelerator: str) -> dict[str, str]:
        """The variables that its worker is given."""
        return {**self.suite.env_on(accelerator), **self.stack.env}


@dataclass(frozen=True, kw_only=True)
class Plan:
    hardware: Hardware
    # By `CellName.build`.
    builds: Mapping[str, Build]
    cells: tuple[PlannedCell, ...]
    # The names of the cells of all shards together.
    whole: tuple[str, ...] = ()
    # Whether it holds fewer cells than its settings select.
    partial: bool = False

    @property
    def suites(self) -> dict[str, Suite]:
        return {build.suite.name: build.suite for build in self.builds.values()}

    @property
    def digest(self) -> str:
        return hashlib.sha256("\n".join(sorted(self.whole)).encode(errors="replace")).hexdigest()[:16]

    def only(self, keep: Callable[[PlannedCell], bool]) -> "Plan":
        cells = tuple(filter(keep, self.cells))
        builds = {planned.cell.build: self.builds[planned.cell.build] for planned in cells}
        return replace(self, cells=cells, builds=builds, partial=True)


def plan_here(settings: Settings) -> Plan:
    """The plan for this machine and the suites on its disk."""
    return make_plan(settings, suites_of(settings), detect(settings.accelerator))


def make_plan(settings: Settings, suites: Sequence[Suite], hardware: Hardware, *others: Hardware) -> Plan:
    """With `others`, as in a cluster, each cell is planned for the machines that run the most of it."""
    builds, nodes = _builds(settings, suites), sorted(settings.nodes or [1])
    if (size := sum(build.suite.matrix.size for build in builds) * len(nodes)) > MAX_CELLS:
        raise UsageError(f"The suites have {size:,} cells together, and the limit is {MAX_CELLS:,}. Give fewer.")
    build_of = {cell: build for build in builds for cell in build.cells(nodes)}
    patterns = [parse_pattern(text) for text in settings.patterns]
    machines = Counter((hardware, *others))
    cells = [plan_on(machines, cell, build_of[cell], settings, patterns) for cell in select(list(build_of), patterns)]
    for planned in cells:
        _require_placeholders(planned, build_of[planned.cell].suite, settings)
    if settings.quick:
        kept = covering([(planned.cell, planned.outcome) for planned in cells])
        cells = [planned for planned in cells if planned.cell in kept]
    whole = tuple(planned.id for planned in cells)
    if settings.shard:
        kept = share([(planned.cell, planned.outcome != "unsupported") for planned in cells], *settings.shard)
        cells = [planned for planned in cells if planned.cell in kept]
    used = {planned.cell.build: build_of[planned.cell] for planned in cells}
    return Plan(hardware=hardware, builds=used, cells=tuple(cells), whole=whole)


def plan_on(
    machines: Mapping[Hardware, int], cell: CellName, build: Build, settings: Settings, patterns: Sequence[CellPattern]
) -> PlannedCell:
    """`machines` says how many there are of each. A cell that needs N of them gets what the N-th best allows."""
    plans = [(_plan_cell(cell, build, hardware, settings, patterns), count) for hardware, count in machines.items()]
    plans.sort(key=lambda pair: _left_out(pair[0]))
    best, able, total = plans[0][0], sum(count for one, count in plans if one.runs), sum(machines.values())
    if cell.nodes == 1 or best.outcome == "unsupported":
        return best
    if total < cell.nodes:
        has = f"the site has {total}" if total > 1 else "this is one machine; --slurm and --ray reach others"
        return PlannedCell(cell=cell, outcome="skipped", reason=f"needs {cell.nodes} nodes, and {has}")
    reached = accumulate(count for _, count in plans)
    planned = next(one for (one, _), count in zip(plans, reached, strict=True) if count >= cell.nodes)
    if planned.runs or not able:
        return planned
    others = planned.reason.replace("this machine", "the next")
    return replace(planned, reason=f"only {able} of the nodes can take a part of it: it {others}")


def _builds(settings: Settings, suites: Sequence[Suite]) -> list[Build]:
    builds = [Build(suite, stack) for suite in suites for stack in settings.stacks_for(suite)]
    known = list(dict.fromkeys(build.stack.name for build in builds if build.stack.name))
    for name in settings.stack_names:
        if name.lower() not in map(str.lower, known):
            advice = (
                suggest(name, known)
                if known
                else "There is no [stack.NAME] table, or --image, --python or --requirements replaced them."
            )
            raise UsageError(f"--stack names {name!r}, which is no stack. {advice}")
    return [build for build in builds if settings.selects(build.stack)]


def _require_placeholders(planned: PlannedCell, suite: Suite, settings: Settings) -> None:
    if suite.script and planned.outcome != "unsupported":
        values = planned.cell.values | {"seed": str(settings.seed), "scratch": "scratch"}
        try:
            fill(suite.script, values, known_values(suite, settings))
        except ValueError as error:
            raise UsageError(settings.masker([suite]).text(f"In the arguments of {suite.name}: {error}")) from None


def runs_on(hardware: Hardware, planned: PlannedCell, build: Build, settings: Settings) -> bool:
    """Whether this machine can run all that was planned for the cell."""
    there = _plan_cell(planned.cell, build, hardware, settings, [parse_pattern(text) for text in settings.patterns])
    return there.runs and _left_out(there) <= _left_out(planned)


def _left_out(planned: PlannedCell) -> tuple[bool, int]:
    return not planned.runs, len(planned.skips)


def _plan_cell(
    cell: CellName, build: Build, hardware: Hardware, settings: Settings, patterns: Sequence[CellPattern]
) -> PlannedCell:
    suite = build.suite
    rules = [rule for rule in suite.rules if rule.holds(cell, hardware.accelerator)]
    for rule in rules:
        if rule.unsupported:
            return PlannedCell(cell=cell, outcome="unsupported", reason=rule.unsupported)
    launch = next((rule.launch for rule in reversed(rules) if rule.launch), suite.launch)
    if reason := _cannot_span(cell, suite, launch):
        return PlannedCell(cell=cell, outcome="unsupported", reason=reason)
    capability = _LEAST_CAPABILITY.get(cell.precision, 0.0)
    for rule in rules:
        if rule.needs and not rule.checks:
            best = max((gpu.capability for gpu in hardware.gpus), default=0.0)
            if reason := _unmet(rule, hardware.accelerator, best):
                return PlannedCell(cell=cell, outcome="skipped", reason=reason)
            capability = max(capability, rule.capability or 0.0)
    if reason := _lacking(cell, hardware, capability, patterns):
        return PlannedCell(cell=cell, outcome="skipped", reason=reason)
    if cuda := _locked_cuda(build, hardware, settings):
        capability = max(capability, least_capability(cuda))
        if reason := _lacking_gpus(cell, hardware, capability):
            reason = f"a stack for CUDA {cuda} {reason}; {remedy(hardware)}"
            return PlannedCell(cell=cell, outcome="skipped", reason=reason)

    eligible = hardware.eligible(cell.devices, capability)
    weakest = min((gpu.capability for gpu in eligible), default=0.0)
    skips = [(rule.checks, rule.leave_out or _unmet(rule, hardware.accelerator, weakest)) for rule in rules]
    return PlannedCell(
        cell=cell,
        launch=launch,
        timeout=settings.timeout or next((rule.timeout for rule in reversed(rules) if rule.timeout), suite.timeout),
        capability=capability,
        skips=tuple((checks, reason) for checks, reason in skips if checks and reason),
        known_issues=tuple(rule for rule in rules if rule.known_issue),
        env={name: value for name, value in suite.env_of(cell).items() if name not in build.stack.env}
        | ({EXCLUSIVE_VARIABLE: "1"} if any(gpu.exclusive for gpu in eligible) else {}),
    )


def _cannot_span(cell: CellName, suite: Suite, launch: str) -> str | None:
    if cell.devices % cell.nodes:
        return f"{plural(cell.devices, 'device')} cannot be spread evenly over {cell.nodes} nodes"
    if cell.nodes > 1 and launch != "ranks" and not suite.script:
        return "it starts its own ranks, all on one machine"
    return None


def _locked_cuda(build: Build, hardware: Hardware, settings: Settings) -> str | None:
    """The CUDA of a framework's locked image.

    Other packages may bring an older one, which is known only once they are resolved. Where no card is new enough for
    the locked one, that is likely their purpose, and the build decides.
    """
    if not hardware.gpus or build.suite.image in (None, "base") or not settings.installs or build.stack.brings_packages:
        return None
    cuda = cuda_release(settings.cuda)
    return None if (build.stack.overrides or build.suite.requirements) and card_problem(hardware.gpus, cuda) else cuda


def _unmet(rule: Rule, accelerator: str, capability: float) -> str | None:
    if rule.needs and rule.needs != accelerator:
        need = f"needs {rule.needs.upper()}"
    elif rule.capability and capability < rule.capability:
        need = f"needs compute capability {rule.capability:.1f}, and this machine has {capability:.1f}"
    else:
        return None
    return f"{need}: {rule.reason}" if rule.reason else need


def _lacking(cell: CellName, hardware: Hardware, capability: float, patterns: Sequence[CellPattern]) -> str | None:
    if hardware.accelerator == "cuda":
        return _lacking_gpus(cell, hardware, capability)
    if cell.precision == "tf32":
        return "tf32 needs CUDA"
    if hardware.accelerator == "mps":
        return f"needs {cell.devices} devices, and mps has one" if cell.devices > 1 else None
    if cell.devices > MAX_CPU_DEVICES * cell.nodes and not any(names_devices(pattern, cell) for pattern in patterns):
        many = f"over {MAX_CPU_DEVICES} CPU ranks{_each(cell)}"
        return f"{many} run only when a pattern names the count, as in */*/*/{cell.devices}"
    return None


def _each(cell: CellName) -> str:
    return " on each node" if cell.nodes > 1 else ""


def _lacking_gpus(cell: CellName, hardware: Hardware, capability: float) -> str | None:
    count = cell.devices // cell.nodes
    if len(hardware.gpus) < count:
        return f"needs {count} GPUs{_each(cell)}, and this machine has {len(hardware.gpus)}"
    if (whole := len(hardware.eligible(cell.devices))) < count:
        return f"needs {count} whole GPUs{_each(cell)}, and this machine has {whole}: NCCL cannot join MIG instances"
    if (able := len(hardware.eligible(cell.devices, capability))) < count:
        weakest = min(gpu.capability for gpu in hardware.gpus)
        has = f"only {able} of this machine's GPUs reach it" if able else f"this machine has {weakest:.1f}"
        return f"needs compute capability {capability:.1f}, and {has}"
    return None
