"""The search of a scan: which nodes to run together next, and what the trials so far say. It runs nothing itself.

A pair that goes wrong says nothing about which of the two is at fault, or whether the link between them is. So, for
each symptom apart: a node that is free of it in one pair is cleared. A node is blamed once it has had the symptom
with two cleared partners. A link is blamed if both its ends are cleared, and it has the symptom twice.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from trainmatrix.base.text import plural, some
from trainmatrix.results.record import Link, Scan, Suspect

#: How many times slower than its like a link or a device must be, by default, to be slow.
SLOW = 2.0
# Rounds that follow those which cover the nodes or the links.
_MOST_RERUNS = 5
# Without one good pair after this many rounds, it is more likely the software than the nodes.
_HOPELESS = 3
# So many nodes have all their links tested unasked.
_FEW = 4
# How often a device must be odd before it is blamed. Time is noisier than bits.
_TIMES_WRONG, _TIMES_SLOW = 2, 3

Group = tuple[str, ...]
Symptom = Literal["hung", "wrong", "slow"]
_SYMPTOMS: tuple[Symptom, ...] = ("hung", "wrong", "slow")
_SAID: dict[Symptom, str] = {"hung": "hangs or crashes", "wrong": "computes wrongly", "slow": "is slow"}


@dataclass(frozen=True, kw_only=True)
class Device:
    """What one device made of the training that all repeat."""

    node: str
    # A GPU's UUID, and empty for a CPU.
    name: str = ""
    # Devices of one kind must give the same bits.
    kind: str
    bits: str
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One group's cell. `hung` and `wrong` say what was seen, if anything was."""

    nodes: Group
    cell: str = ""
    hung: str | None = None
    wrong: str | None = None
    bandwidth: float | None = None
    devices: Sequence[Device] = ()


@dataclass
class _Evidence:
    """About one symptom."""

    # For each group, what was seen in each trial that could show the symptom: its description, or None.
    seen: dict[Group, list[str | None]] = field(default_factory=lambda: defaultdict(list))
    cleared: set[str] = field(default_factory=set)
    # For each node that is not cleared, the other nodes of its groups that had the symptom.
    failed_with: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    example: dict[str, str] = field(default_factory=dict)
    blamed: set[str] = field(default_factory=set)


@dataclass(frozen=True, kw_only=True)
class Search:
    """The state after some rounds. `kinds` has every node, and like nodes have equal values there."""

    kinds: Mapping[str, Hashable]
    rounds: Sequence[Sequence[Trial]] = ()
    # Why a node does not answer, or cannot be used.
    lost: Mapping[str, str] = field(default_factory=dict)
    # The machine that conducts the scan.
    here: str = ""
    all_links: bool = False
    slow: float = SLOW

    def next_round(self) -> list[Group]:
        """Disjoint groups, or none once there is no more to learn."""
        done = len(self.rounds)
        if done == 0 and len(self._alive) == 1:
            return [tuple(self._alive)]
        for groups in self._covering:
            if groups := [group for group in groups if group not in self._tried and self._unusable.isdisjoint(group)]:
                return groups
        is_hopeless = done >= _HOPELESS and any(one.seen and not one.cleared for one in self._evidence.values())
        return [] if is_hopeless or done >= len(self._covering) + _MOST_RERUNS else self._reruns()

    def suspects(self) -> list[Suspect]:
        reasons: dict[Group, list[str]] = defaultdict(list)
        for node, why in self.lost.items() if self._reaches_others else ():
            reasons[node,].append(f"it cannot be used: {why}")
        for symptom, evidence in self._evidence.items():
            for node in evidence.blamed & evidence.example.keys():
                partners = [other for other in evidence.failed_with[node] if other in evidence.cleared]
                if len(partners) > 1:
                    reasons[node,].append(
                        f"it {_SAID[symptom]} with {some(partners)}, which are sound with others: "
                        f"{evidence.example[node]}"
                    )
            for group, seen in self._odd_links(evidence):
                if len(seen) > 1 and all(seen):
                    said = "corrupts data" if symptom == "wrong" else _SAID[symptom].removesuffix(" or crashes")
                    reasons[group].append(f"the link between them {said}, and each is sound with others: {seen[-1]}")
        devices: dict[str, list[str]] = defaultdict(list)
        for device, why, is_settled in self._odd_devices:
            if is_settled:
                reasons[device.node,].insert(0, why)
                devices[device.node] += [device.name] if device.name not in ("", *devices[device.node]) else []
        return [
            Suspect(nodes=list(group), why="; ".join(own), devices=devices[group[0]] if len(group) == 1 else [])
            for group, own in sorted(reasons.items())
        ]

    def coverage(self) -> Scan:
        links = [self._link(group) for group in self._tried if len(group) == 2]
        nodes = list(dict.fromkeys([*self.kinds, *self.lost]))
        return Scan(
            nodes=nodes,
            rounds=len(self.rounds),
            links=links,
            undecided=self._undecided(),
            speed_unjudged=self._unjudged,
        )

    # What the trials say

    @cached_property
    def _alive(self) -> list[str]:
        """With like nodes next to each other."""
        places = {kind: place for place, kind in enumerate(dict.fromkeys(self.kinds.values()))}
        return sorted((node for node in self.kinds if node not in self.lost), key=lambda node: places[self.kinds[node]])

    @cached_property
    def _reaches_others(self) -> bool:
        return any(node != self.here for node in self._alive)

    @cached_property
    def _tried(self) -> dict[Group, list[Trial]]:
        tried = defaultdict(list)
        for trial in (trial for trials in self.rounds for trial in trials):
            tried[tuple(sorted(trial.nodes))].append(trial)
        return dict(tried)

    @cached_property
    def _bandwidths(self) -> dict[Group, float]:
        """Other traffic can only lower a bandwidth, so a link's best counts."""
        best = {group: max(trial.bandwidth or 0 for trial in trials) for group, trials in self._tried.items()}
        return {group: value for group, value in best.items() if value and len(group) == 2}

    @cached_property
    def _usual_bandwidth(self) -> dict[Group, float]:
        """That of the fastest like link, once the fastest tenth is left out. Links that share a node have none."""
        alike = defaultdict(list)
        for group in self._bandwidths:
            alike[frozenset(self.kinds[node] for node in group)].append(group)
        usual: dict[Group, float] = {}
        for groups in (groups for groups in alike.values() if not set(groups[0]).intersection(*groups)):
            usual |= dict.fromkeys(groups, sorted(map(self._bandwidths.__getitem__, groups))[-1 - len(groups) // 10])
        return usual

    @cached_property
    def _unjudged(self) -> list[str]:
        """The nodes whose links were measured, and had nothing to be held against."""
        measured, judged = (
            {node for group in each for node in group} for each in (self._bandwidths, self._usual_bandwidth)
        )
        return [node for node in self._alive if node in measured and node not in judged]

    @cached_property
    def _devices(self) -> dict[tuple[str, str], list[Device]]:
        """Each device's results, one for each of its trials."""
        results = defaultdict(list)
        for trial in (trial for trials in self.rounds for trial in trials):
            for device in {(one.node, one.name): one for one in trial.devices}.values():
                results[device.node, device.name].append(device)
        return results

    @cached_property
    def _votes(self) -> dict[str, list[tuple[str, int]]]:
        """For each kind of device, the bits that were seen with their counts, the commonest first."""
        votes: dict[str, Counter[str]] = defaultdict(Counter)
        for results in self._devices.values():
            votes[results[0].kind][results[0].bits] += 1
        return {kind: count.most_common() for kind, count in votes.items()}

    @cached_property
    def _split_kinds(self) -> set[str]:
        """Those whose devices disagree, with as many on one side as on another."""
        return {kind for kind, votes in self._votes.items() if votes[1:] and votes[0][1] == votes[1][1]}

    @cached_property
    def _usual_bits(self) -> dict[str, str]:
        return {
            kind: votes[0][0]
            for kind, votes in self._votes.items()
            if votes[0][1] > 1 and kind not in self._split_kinds
        }

    def _has_odd_bits(self, device: Device) -> bool:
        return self._usual_bits.get(device.kind, device.bits) != device.bits

    @cached_property
    def _odd_devices(self) -> list[tuple[Device, str, bool]]:
        """Each with what is odd about it, and whether that has been seen often enough."""
        fastest = {key: min(one.seconds for one in results) for key, results in self._devices.items()}
        times = defaultdict(list)
        for key, results in self._devices.items():
            times[results[0].kind].append(fastest[key])
        usual = {kind: statistics.median_low(own) for kind, own in times.items()}
        odd = []
        for key, results in self._devices.items():
            device, its = results[0], f"its GPU {key[1]}" if key[1] else "its CPU"
            if count := sum(map(self._has_odd_bits, results)):
                why = f"{its} trains to other bits than most of its kind, in {count} of {plural(len(results), 'trial')}"
                odd.append((device, why, count >= _TIMES_WRONG))
            if (factor := fastest[key] / usual[device.kind]) > self.slow:
                why = f"{its} takes {factor:.1f} times as long for a training step as others of its kind"
                odd.append((device, why, len(results) >= _TIMES_SLOW))
        return odd

    def _observed(self, symptom: Symptom, group: Group) -> Iterator[str | None]:
        for trial in self._tried[group]:
            if symptom == "hung" and not (trial.hung and any(node in self.lost for node in group)):
                yield trial.hung
            elif symptom == "wrong" and not any(device.kind in self._split_kinds for device in trial.devices):
                odd = any(map(self._has_odd_bits, trial.devices))
                seen = trial.wrong or ("a device trains to other bits than most of its kind" if odd else None)
                yield from [seen] if seen or not trial.hung else []
            elif symptom == "slow" and trial.bandwidth and (usual := self._usual_bandwidth.get(group)):
                best = self._bandwidths[group]
                yield f"{best:.3g} GB/s, where like links have {usual:.3g}" if best * self.slow < usual else None

    @cached_property
    def _evidence(self) -> dict[Symptom, _Evidence]:
        found = {symptom: _Evidence() for symptom in _SYMPTOMS}
        for symptom, evidence in found.items():
            for group in self._tried:
                if seen := list(self._observed(symptom, group)):
                    evidence.seen[group] = seen
                    evidence.cleared.update(group if None in seen else ())
            for group, seen in evidence.seen.items():
                for node in (node for node in group if node not in evidence.cleared):
                    evidence.failed_with[node] += [other for other in group if other != node]
                    evidence.example[node] = str(seen[-1])
            for node, partners in evidence.failed_with.items():
                if len(evidence.cleared.intersection(partners)) > 1:
                    evidence.blamed.add(node)
        odd = Counter(key for key, results in self._devices.items() for one in results if self._has_odd_bits(one))
        found["wrong"].blamed |= {node for (node, _), count in odd.items() if count >= _TIMES_WRONG}
        return found

    def _odd_links(self, evidence: _Evidence) -> Iterator[tuple[Group, list[str | None]]]:
        """The groups that had a symptom which neither of their nodes explains."""
        for group, seen in evidence.seen.items():
            if any(seen) and evidence.cleared.issuperset(group) and evidence.blamed.isdisjoint(group):
                yield group, seen

    @cached_property
    def _unusable(self) -> set[str]:
        return {*self.lost, *self._evidence["hung"].blamed}

    @cached_property
    def _open(self) -> dict[str, list[Symptom]]:
        """The nodes that are neither cleared nor blamed, with their symptoms. One that was never tested has none."""
        finished = {node for group, trials in self._tried.items() for node in group if not all(t.hung for t in trials)}
        unsettled = {device.node for device, _, is_settled in self._odd_devices if not is_settled}
        done = Counter(node for trials in self.rounds for trial in trials for node in trial.nodes)
        found = {}
        for node in (node for node in self._alive if node not in self._unusable):
            own = [name for name, one in self._evidence.items() if node in one.failed_with and node not in one.blamed]
            if own or node not in finished or node in unsettled or (node in self._unjudged and done[node] < 2):
                found[node] = own
        return found

    # What to run next

    @cached_property
    def _covering(self) -> list[list[Group]]:
        """Neighbours, or with the circle method every link. Among few nodes, two bad ones could be in every pair."""
        nodes = [*self._alive] if len(self._alive) <= _FEW or not self.rounds else []
        if not self.all_links and len(self._alive) > _FEW:
            return [[tuple(sorted(pair)) for pair in zip(nodes[::2], nodes[1::2], strict=False)]]
        # Lost nodes keep their places, so that the rounds stay the same.
        circle: list[str | None] = [*self.kinds] if self.all_links else [*nodes]
        circle += [None] * (len(circle) % 2)
        rounds: list[list[Group]] = []
        for _ in circle[1:]:
            pairs = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
            rounds.append([tuple(sorted((one, other))) for one, other in pairs if one and other])
            circle.insert(1, circle.pop())
        return rounds

    def _reruns(self) -> list[Group]:
        groups: list[Group] = []
        free = dict.fromkeys(node for node in self._alive if node not in self._unusable)

        def take(*group: str) -> None:
            if all(node in free for node in group):
                groups.append(tuple(sorted(group)))
                for node in group:
                    del free[node]

        for evidence in self._evidence.values():
            for group, seen in self._odd_links(evidence):
                if len(seen) == 1:
                    take(*group)
        for node in self._open:
            if node in free and (partner := self._partner(node, [*free])):
                take(node, partner)
        # With no new partner to be had, running the same group again still tells a fault from an accident.
        for group, trials in self._tried.items() if not groups else ():
            if len(trials) < _TIMES_SLOW and any(self._is_worth_repeating(node, len(trials)) for node in group):
                take(*group)
        return groups

    def _is_worth_repeating(self, node: str, trials: int) -> bool:
        is_unsettled = any(device.node == node and not settled for device, _, settled in self._odd_devices)
        return is_unsettled or (trials == 1 and bool(self._open.get(node)))

    def _partner(self, node: str, free: Sequence[str]) -> str | None:
        own = [self._evidence[symptom] for symptom in self._open[node]]
        blamed = set().union(*(evidence.blamed for evidence in self._evidence.values()))

        def unfitness(other: str) -> tuple[bool, ...]:
            is_cleared = all(other in evidence.cleared for evidence in own)
            return not is_cleared, other in self._open or other in blamed, self.kinds[other] != self.kinds[node]

        new = (other for other in free if other != node and tuple(sorted((node, other))) not in self._tried)
        return min((other for other in new if all(other not in one.blamed for one in own)), key=unfitness, default=None)

    # What to report

    def _undecided(self) -> list[Suspect]:
        reasons: dict[str, list[str]] = defaultdict(list)
        for node, why in () if self._reaches_others else self.lost.items():
            reasons[f"no other node answers either, so this machine may be the one that is cut off: {why}"].append(node)
        odd = {device.node: why for device, why, is_settled in self._odd_devices if not is_settled}
        for node, symptoms in self._open.items():
            for symptom in symptoms:
                evidence = self._evidence[symptom]
                if not evidence.cleared:
                    why = f"every group {_SAID[symptom]}, so the cause may be any node, a link or the software"
                    reasons[f"{why}: {next(iter(evidence.example.values()))}"].append(node)
                else:
                    partners = some(evidence.failed_with[node])
                    why = f"it {_SAID[symptom]} with {partners}, and too few sound partners were to be had"
                    reasons[f"{why}: {evidence.example[node]}"].append(node)
            if not symptoms and (node in odd or node not in self._unjudged):
                reasons[odd.get(node, "it was not tested")].append(node)
        for kind in self._split_kinds:
            nodes = dict.fromkeys(node for (node, _), results in self._devices.items() if results[0].kind == kind)
            reasons[f"like devices train to different bits, and no side has more of them ({kind})"] += nodes
        found = [Suspect(nodes=nodes, why=why) for why, nodes in reasons.items()]
        for symptom, evidence in self._evidence.items():
            for group, seen in self._odd_links(evidence):
                if len(seen) == 1 or not all(seen):
                    count, example = sum(map(bool, seen)), next(filter(None, seen))
                    why = f"the group {_SAID[symptom]} in {count} of {plural(len(seen), 'trial')}, and no other does"
                    found.append(Suspect(nodes=list(group), why=f"{why}: {example}"))
        return found

    def _link(self, group: Group) -> Link:
        trials = self._tried[group]
        had = [name for name in _SYMPTOMS if any(self._evidence[name].seen.get(group, ()))]
        return Link(
            nodes=(group[0], group[1]),
            result="hung" if any(trial.hung for trial in trials) else had[0] if had else "passed",
            bandwidth=self._bandwidths.get(group),
            cells=[trial.cell for trial in trials],
        )
