"""Telling the stacks of merged runs apart, so that one cell on two stacks stays two cells."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from trainmatrix.analysis.merge_inputs import Input
from trainmatrix.analysis.stacks import differences
from trainmatrix.base.text import some
from trainmatrix.results.record import Record
from trainmatrix_kit.wire.names import STACK, CellName


def kept_apart(sources: Sequence[Input]) -> tuple[list[Input], list[str]]:
    """The inputs, with a stack in their cells' names if two have one cell on different stacks; and notes on that."""
    groups: list[list[Input]] = []
    for source in (source for source in sources if source.record.stack.suites):
        fitting = (group for group in groups if all(_same_stack(source.record, other.record) for other in group))
        if group := next(fitting, None):
            group.append(source)
        else:
            groups.append([source])
    uses = Counter(name for group in groups for name in {cell.id for source in group for cell in source.record.cells})
    if max(uses.values(), default=0) < 2:
        return list(sources), []
    labels = _labels([group[0].record for group in groups])
    comparable = len({source.record.seed for group in groups for source in group}) == 1
    renamed = {
        id(source): replace(source, record=_renamed(source.record, label, labels[0] if comparable else None))
        for group, label in zip(groups, labels, strict=True)
        for source in group
    }
    notes = [
        f"the stack {label} is that of {some([source.name for source in group])}"
        for group, label in zip(groups, labels, strict=True)
    ]
    return [renamed.get(id(source), source) for source in sources], notes


def _same_stack(one: Record, other: Record) -> bool:
    pairs = [
        (stack, other.stack.suites[name]) for name, stack in one.stack.suites.items() if name in other.stack.suites
    ]
    # A shard that ran none of a suite's cells never saw its packages.
    seen = [(ours, theirs) for ours, theirs in pairs if ours.python and theirs.python]
    same = all(
        (ours.python, ours.packages, ours.own_image) == (theirs.python, theirs.packages, theirs.own_image)
        for ours, theirs in seen
    )
    same &= len(seen) == len(pairs) or bool(one.shard and other.shard) or one.own_stack == other.own_stack
    # Shards are spread over machines, whose drivers may differ.
    placed_alike = bool(one.shard and other.shard) or _drivers(one) == _drivers(other)
    return same and placed_alike and (one.overrides, one.env) == (other.overrides, other.env)


def _drivers(record: Record) -> object:
    return {machine.driver for machine in record.stack.machines}


def _labels(records: Sequence[Record]) -> list[str]:
    """Named after the first fact that tells them all apart: a package of --with, a framework, or what was used."""
    asked = " ".join(text for record in records for text in record.overrides).lower()
    frameworks = {"torch", *(name.partition("+")[0] for record in records for name in record.stack.suites)}
    imported = {name for record in records for stack in record.stack.suites.values() for name in stack.imported}
    moved = [differences(records[0], record) for record in records[1:]]
    facts = [
        each
        for found in moved
        for each in found
        if each.package or each.what.startswith(("--env", "--image", "--requirements", "--python", "Python", "driver"))
    ]
    for fact in sorted(
        facts,
        key=lambda each: (
            each.what not in asked,
            each.what not in frameworks,
            each.package and each.what not in imported,
        ),
    ):
        later = [next((each.after for each in found if each.what == fact.what), fact.before) for found in moved]
        labels = [
            f"{fact.what.removeprefix('--env ').lstrip('-')}-{value or 'absent'}" for value in (fact.before, *later)
        ]
        labels = [re.sub(r"[^\w.-]+", "-", label, flags=re.ASCII)[:60] for label in labels]
        if len(set(map(str.lower, labels))) == len(labels):
            return labels
    return [f"run-{number}" for number in range(1, len(records) + 1)]


def _renamed(record: Record, label: str, first: str | None) -> Record:
    def stack(given: str | None) -> str:
        return f"{given}.{label}" if given else label

    def cell_id(text: str) -> str:
        return name.with_axis(STACK, stack(name.axes.get(STACK))).id if (name := CellName.parse(text)) else text

    def build(text: str) -> str:
        suite, _, given = text.partition(f"+{STACK}=")
        return f"{suite}+{STACK}={stack(given)}"

    cells = [
        cell.model_copy(update={"id": cell_id(cell.id), "axes": cell.axes | {STACK: stack(cell.axes.get(STACK))}})
        if cell.name
        else cell
        for cell in record.cells
    ]
    shard = record.shard and record.shard.model_copy(
        update={"plan": f"{record.shard.plan} on {label}", "cells": [*map(cell_id, record.shard.cells)]}
    )
    suites = {build(name): found for name, found in record.stack.suites.items()}
    update = {
        "cells": cells,
        "shard": shard,
        "stack": record.stack.model_copy(update={"suites": suites}),
        "baseline": stack(record.baseline) if record.baseline else first,
        "baselines": {suite: stack(name) for suite, name in record.baselines.items()},
    }
    return record.model_copy(update=update)
