"""Merging several runs into one record, without losing a failure, a log or a planned cell."""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

from trainmatrix import __version__
from trainmatrix.analysis.merge_inputs import Input, Inputs, read_inputs
from trainmatrix.analysis.merge_stacks import kept_apart
from trainmatrix.base.errors import MachineryError, UsageError
from trainmatrix.base.files import inside
from trainmatrix.base.text import plural, some
from trainmatrix.results import journal
from trainmatrix.results.drift import against_baseline, undecided
from trainmatrix.results.junit_record import UNKNOWN
from trainmatrix.results.outcomes import unproved_stacks
from trainmatrix.results.record import (
    Attempt,
    CellResult,
    Machine,
    Outcome,
    Record,
    Scan,
    Shard,
    StackRecord,
    SuiteStack,
)
from trainmatrix.results.speed import against_baseline_speed
from trainmatrix.results.store import RECORD

# Of two results for one cell, the earlier in this order is kept: a failure before a pass, any result before none.
_PRECEDENCE = (
    *(Outcome.CRASHED, Outcome.TIMED_OUT, Outcome.FAILED, Outcome.KNOWN_ISSUE, Outcome.FLAKY, Outcome.PASSED),
    *(Outcome.NOT_RUN, Outcome.SKIPPED, Outcome.UNSUPPORTED),
)

# A record may claim any number of shards, so the search for missing ones is bounded.
_MOST_SHARDS = 100_000

_CELLS = "cells"


def merge(paths: Sequence[Path], out: Path, *, strict: bool = False) -> Record:
    """Copies the runs' logs into `out`. What cannot be read becomes one of the record's problems."""
    require_separate(paths, out)
    inputs = read_inputs(paths, out)
    carry_files(inputs.sources, out)
    return combine(inputs, strict=strict)


def combine(inputs: Inputs, *, strict: bool = False) -> Record:
    sources, apart = kept_apart(inputs.sources)
    runs = [source.record for source in sources if source.folder is not None]
    records = [source.record for source in sources]
    cells = _cells(sources)
    of_shards, not_run = account_for_shards(records, cells)
    cells |= {cell.id: cell for cell in not_run}
    problems = inputs.problems + of_shards
    problems += [f"the run in {source.name} was interrupted" for source in sources if source.record.interrupted]
    stack, notes = _stack(sources)
    planned = dict.fromkeys(name for run in runs if run.shard for name in run.shard.cells if name in cells)
    baseline = next((run.baseline for run in runs if run.baseline), None)
    baselines = {suite: name for run in reversed(runs) for suite, name in run.baselines.items()}
    judged = against_baseline(
        [cells[name] for name in planned | dict.fromkeys(cells)], lambda suite: baselines.get(suite, baseline)
    )
    bound = min((run.max_slowdown for run in runs if run.max_slowdown), default=None)
    judged, unbounded = against_baseline_speed(judged, lambda suite: baselines.get(suite, baseline), bound)
    problems += [*undecided(judged), *unproved_stacks(judged), *unbounded]
    seeds = sorted({run.seed for run in runs})
    if len(seeds) > 1:
        notes.append(f"the runs used different seeds: {some([str(seed) for seed in seeds], 10)}")
    return Record(
        runtime=_joined(name for run in runs for name in run.runtime.split("+")) or UNKNOWN,
        accelerator=_joined(run.accelerator for run in runs) or UNKNOWN,
        run=f"merge of {plural(len(sources), 'input')}",
        version=__version__,
        started=min((run.started for run in runs if run.started), key=lambda time: time.timestamp(), default=None),
        seconds=sum(source.record.seconds for source in sources),
        seed=seeds[0] if seeds else 0,
        keyword=_joined(run.keyword for run in records if run.keyword) or None,
        strict=strict or any(run.strict for run in records),
        own_stack={
            key: _joined(each.own_stack[key] for each in runs if key in each.own_stack)
            for run in runs
            for key in run.own_stack
        },
        overrides=list(dict.fromkeys(requirement for run in runs for requirement in run.overrides)),
        env={name: _joined(each.env[name] for each in runs if name in each.env) for run in runs for name in run.env},
        problems=list(dict.fromkeys([*problems, *(problem for run in records for problem in run.problems)])),
        notes=list(dict.fromkeys([*inputs.notes, *apart, *notes, *(note for run in runs for note in run.notes)])),
        max_slowdown=bound,
        suspects=[suspect for run in runs for suspect in run.suspects],
        scan=_scan([run.scan for run in runs if run.scan]),
        stack=stack,
        baseline=baseline,
        baselines=baselines,
        cells=judged,
    )


def _scan(scans: Sequence[Scan]) -> Scan | None:
    if not scans:
        return None
    return Scan(
        nodes=list(dict.fromkeys(node for scan in scans for node in scan.nodes)),
        rounds=sum(scan.rounds for scan in scans),
        links=[link for scan in scans for link in scan.links],
        undecided=[each for scan in scans for each in scan.undecided],
        speed_unjudged=list(dict.fromkeys(node for scan in scans for node in scan.speed_unjudged)),
        notes=list(dict.fromkeys(note for scan in scans for note in scan.notes)),
    )


def _joined(values: Iterable[str]) -> str:
    return "+".join(sorted(set(values)))


def _cells(sources: Sequence[Input]) -> dict[str, CellResult]:
    uses = Counter(cell.id for source in sources for cell in source.record.cells)
    results: dict[str, list[tuple[Input, CellResult]]] = defaultdict(list)
    for source in sources:
        for cell in source.record.cells:
            if source.foreign and uses[cell.id] > 1:
                cell = cell.model_copy(update={"id": f"{cell.id} ({source.name})"})
            results[cell.id].append((source, cell))
    return {name: _combined_result(found) for name, found in results.items()}


def _combined_result(results: list[tuple[Input, CellResult]]) -> CellResult:
    if len(results) == 1:
        return results[0][1]
    (source, cell), *rest = sorted(results, key=lambda result: _PRECEDENCE.index(result[1].outcome))
    others = [attempt for _, other in rest for attempt in (*other.earlier, _attempt(other))]
    elsewhere = some([f"{other.outcome} in {its.name}" for its, other in rest])
    note = f"this result is from {source.name}; it was also {elsewhere}"
    # A module that either run skipped still fails --strict.
    modules = list(dict.fromkeys(module for _, each in results for module in each.skipped_modules))
    update = {"earlier": [*others, *cell.earlier], "notes": [*cell.notes, note], "skipped_modules": modules}
    return cell.model_copy(update=update)


def _attempt(cell: CellResult) -> Attempt:
    return Attempt(**{name: getattr(cell, name) for name in Attempt.model_fields})


def _stack(sources: Sequence[Input]) -> tuple[StackRecord, list[str]]:
    machines: list[Machine] = []
    suites: dict[str, SuiteStack] = {}
    notes = []
    for source in sources:
        machines += [machine for machine in source.record.stack.machines if machine not in machines]
        for name, stack in source.record.stack.suites.items():
            first = suites.setdefault(name, stack)
            if not first.python and not first.packages:
                suites[name] = stack  # A shard that ran none of the suite's cells never saw its stack.
            elif (stack.python or stack.packages) and _comparable(stack) != _comparable(first):
                suites[f"{name} ({source.name})"] = stack
                notes.append(f"{name} ran on other packages or tests in {source.name} than in the first run")
            else:
                suites[name] = first.model_copy(update={"imported": sorted({*first.imported, *stack.imported})})
    return StackRecord(machines=machines, suites=suites), notes


def _comparable(stack: SuiteStack) -> tuple[object, ...]:
    # Two machines that build one image get different digests.
    return stack.python, stack.packages, stack.sources


def account_for_shards(records: Iterable[Record], merged: Container[str]) -> tuple[list[str], list[CellResult]]:
    """The shards' problems, and the planned cells that are not among the `merged` ones."""
    plans: dict[tuple[str, int], list[tuple[Shard, Record]]] = defaultdict(list)
    for record in records:
        if shard := record.shard:
            plans[shard.plan, shard.count].append((shard, record))
    problems, not_run = [], []
    for (plan, _), runs in plans.items():
        shards = [shard for shard, _ in runs]
        # A shard that was read from its junit.xml has neither the plan's cells nor the run's conditions.
        lost = [name for name in max((shard.cells for shard in shards), key=len) if name not in merged]
        if gap := _gap(shards, lost):
            problems.append(gap + (f" from plan {plan}; the shards are of different plans" if len(plans) > 1 else ""))
            not_run += [CellResult(id=name, outcome=Outcome.NOT_RUN, reason=gap) for name in lost]
        problems += _disagreements([(shard, record) for shard, record in runs if record.runtime != UNKNOWN])
    return problems, not_run


def _gap(shards: Sequence[Shard], lost: Sequence[str]) -> str | None:
    count, present = shards[0].count, {shard.index for shard in shards}
    missing = [f"{index}/{count}" for index in range(1, min(count, _MOST_SHARDS) + 1) if index not in present]
    if missing:
        return f"shard {missing[0]} is missing" if len(missing) == 1 else f"shards {some(missing, 20)} are missing"
    return f"no shard holds {some(lost)}" if lost else None


def _disagreements(runs: Sequence[tuple[Shard, Record]]) -> Iterator[str]:
    # Runs of the same shard are pooled, so that two whole sets of shards, one for each seed, agree.
    pooled: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for shard, record in sorted(runs, key=lambda run: run[0].index):
        for what, values in _conditions(record).items():
            pooled[what][f"{shard.index}/{shard.count}"].update(values)
    for what, by_shard in pooled.items():
        common = set.intersection(*by_shard.values())
        holders = defaultdict(list)
        for name, found in by_shard.items():
            holders[some(sorted(found - common)) or "absent"].append(name)
        if any(found != common for found in by_shard.values()):
            sides = "; ".join(f"{value} in {some(names)}" for value, names in holders.items())
            yield f"the shards are not of one run, as they differ in {what}: {sides}"


def _conditions(record: Record) -> dict[str, list[str]]:
    """What a shard tested. Its machine is left out: spreading a plan over machines is what shards are for."""
    found = {
        "trainmatrix's version": [record.version],
        "--runtime": [record.runtime],
        "--accelerator": [record.accelerator],
        "--seed": [str(record.seed)],
        "-k": [record.keyword] if record.keyword else [],
        "--with": record.overrides,
        "--env": [f"{name}={value}" for name, value in record.env.items()],
    }
    for name, suite in record.stack.suites.items():
        if suite.sources:
            found[f"the test sources of {name}"] = [suite.sources]
        if suite.own_image:
            found[f"the image of {name}"] = [suite.own_image]
        # A shard that ran none of the suite's cells never saw its packages.
        if suite.packages:
            found[f"the packages of {name}"] = [f"{package}=={version}" for package, version in suite.packages.items()]
    return found


def require_separate(paths: Sequence[Path], out: Path) -> None:
    written = {os.path.realpath(path) for path in (out, out / RECORD, out / "junit.xml")}
    for path in paths:
        if os.path.realpath(path) in written:
            raise UsageError(f"--out {out} would overwrite {path}, which is being merged. Choose another folder.")
    if os.path.exists(out / journal.FILE):
        raise UsageError(f"--out {out} is the folder of a run, whose results would be lost. Choose another folder.")
    if os.path.exists(out) and not os.path.isdir(out):
        raise UsageError(f"--out {out} is a file. Name a folder.")


def carry_files(sources: Sequence[Input], out: Path) -> None:
    """Copy each run's files into `out`, and make its record name them there."""
    taken: set[Path] = set()
    for number, source in enumerate(sources, 1):
        if source.folder is None:
            continue
        folder = source.folder.resolve()
        attempts = [attempt for cell in source.record.cells for attempt in (cell, *cell.earlier)]
        logs = {name: inside(folder, name) for attempt in attempts for name in attempt.logs.values()}
        copies = {}
        for file in dict.fromkeys([*filter(None, logs.values()), *_cell_files(folder)]):
            copy = file.relative_to(folder)
            while copy in taken or copy.parts[0] != _CELLS:
                copy = Path(_CELLS, f"input-{number}", copy)
            taken.add(copy)
            _copy(file, out / copy)
            copies[file] = copy.as_posix()
        for attempt in attempts:
            attempt.logs = {rank: copies[log] for rank, name in attempt.logs.items() if (log := logs[name])}


def _cell_files(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder / _CELLS):
        yield from filter(None, (inside(folder, os.path.join(parent, name)) for name in sorted(names)))


def _copy(file: Path, copy: Path) -> None:
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    except OSError as error:
        raise MachineryError(f"cannot copy {file} to {copy}: {error.strerror or error}") from error
