"""A scan: rounds of the collectives suite on groups of a site's nodes, as the search asks for them."""

import platform
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from trainmatrix.analysis.suspects import Device, Group, Search, Trial
from trainmatrix.base.errors import UsageError
from trainmatrix.base.text import first_line, some, suggest
from trainmatrix.config.settings import Settings
from trainmatrix.execution.sites import Site
from trainmatrix.planning.hardware import Hardware
from trainmatrix.planning.plan import PlannedCell, plan_on
from trainmatrix.results.record import CHECK_WENT_WRONG, CellResult, Outcome
from trainmatrix.workflows.run import Round
from trainmatrix_kit.wire.names import STACK, CellName
from trainmatrix_kit.wire.protocol import DEVICES, LINK_SPEED, WRONG_RESULTS

SUITE = "collectives"


def scan_settings(settings: Settings, keyword: str | None) -> Settings:
    """Without what a settings file may say about the matrix. `keyword` is the command line's."""
    unset = dict.fromkeys(("script", "nodes", "shared", "shard", "launches", "max_slowdown"))
    return settings.replace(
        patterns=(SUITE,), suites=(), quick=False, strict=False, retries=0, keyword=keyword, **unset
    )


class Scanner:
    def __init__(self, site: Site, settings: Settings, only: Sequence[str], *, all_links: bool, slow: float) -> None:
        """`only` names the nodes to scan, if it is not all."""
        if len(site.plan.builds) > 1:
            names = some([build.stack.name for build in site.plan.builds.values()])
            raise UsageError(f"A scan runs on one stack, and the settings have {names}. Choose one with --stack.")
        known = [*site.nodes, *site.lost]
        if unknown := next((name for name in only if name not in known), None):
            raise UsageError(f"--on names {unknown!r}, which is no node of this site. {suggest(unknown, known)}")
        (self._build,) = site.plan.builds.values()
        self._site, self._settings, self._only = site, settings, only or known
        kinds = {name: _kind(hardware) for name, hardware in site.nodes.items() if name in self._only}
        self._search = Search(kinds=kinds, here=platform.node(), all_links=all_links, slow=slow)
        self._running: dict[str, Group] = {}

    def __call__(self, results: Sequence[CellResult]) -> Round:
        """Takes the results of the round before, which are none at first."""
        ran = [result for result in results if result.outcome != Outcome.SKIPPED]
        trials = [_trial(result, self._running[result.id]) for result in ran]
        lost = {name: why for name, why in self._site.lost.items() if name in self._only}
        search = self._search = replace(self._search, rounds=[*self._search.rounds, *filter(None, [trials])], lost=lost)
        # Cells that did not run, as when their build failed, would not run in another round either.
        groups = search.next_round() if trials or not self._running else []
        cells = [self._cell(group, len(search.rounds) + 1) for group in groups]
        self._running = {planned.id: planned.on for planned in cells}
        scan = search.coverage()
        tested = Counter(
            node
            for node, _ in {
                (one.node, one.name) for trials in search.rounds for trial in trials for one in trial.devices
            }
        )
        scan.notes += [
            f"{count} of the {has} GPUs of {node} were tested, since its partners have fewer"
            for node, count in tested.items()
            if count < (has := len(self._site.nodes[node].gpus))
        ]
        return Round(scan, search.suspects(), cells)

    def _cell(self, group: Group, number: int) -> PlannedCell:
        machines = [self._site.nodes[name] for name in group]
        # A node's CPUs are one device, and one node alone needs two ranks for a collective.
        per_node = min(len(machine.gpus) for machine in machines) or (1 if len(group) > 1 else 2)
        cell = CellName(SUITE, "default", "all", per_node * len(group)).on_nodes(len(group))
        cell = (
            cell.with_axis("on", ",".join(group))
            .with_axis("round", str(number))
            .with_axis(STACK, self._build.stack.name)
        )
        order = tuple(name for name in self._site.nodes if name in group)
        return replace(plan_on(Counter(machines), cell, self._build, self._settings, ()), on=order)


def _kind(hardware: Hardware) -> Hashable:
    return tuple(sorted(gpu.name for gpu in hardware.gpus))


def _trial(result: CellResult, nodes: Group) -> Trial:
    """A check that raised, as one does when a connection breaks, has not shown a wrong result."""
    failed = [check for check in result.checks if check.outcome in CHECK_WENT_WRONG]
    wrong = [check for check in failed if WRONG_RESULTS in check.evidence]
    raised = [check for check in failed if WRONG_RESULTS not in check.evidence]
    stopped = result.reason if result.outcome in (Outcome.CRASHED, Outcome.TIMED_OUT) else None
    seen: Any = next((check.evidence[DEVICES] for check in result.checks if DEVICES in check.evidence), [])
    order = result.nodes or nodes
    devices = [
        Device(node=order[rank * len(order) // len(seen)], name=result.gpus[rank] if result.gpus else "", **device)
        for rank, device in enumerate(seen)
    ]
    return Trial(
        nodes=nodes,
        cell=result.id,
        hung=stopped or next((f"{check.name}: {first_line(check.message)}" for check in raised), None),
        wrong=next((f"{check.name}: {first_line(check.message)}" for check in wrong), None),
        bandwidth=next((check.speed[LINK_SPEED].value for check in result.checks if LINK_SPEED in check.speed), None),
        devices=devices,
    )
