"""Chooses the sets of traits to try, and shrinks a set that fails. It trains nothing."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from trainmatrix_kit.traits import Trait

#: A set of traits, as their positions in the offer.
Combination = frozenset[int]

#: Two traits that have not yet met count this much more than one that has not yet been without the other.
_MEETING = 4


class Cover:
    """Proposes combinations until each trait has passed, and then for each pair of traits together and apart."""

    def __init__(self, traits: Sequence[Trait], conflicts: Iterable[Collection[Trait]]) -> None:
        """What a trait needs must be among `traits`."""
        self.traits = traits
        everything = range(len(traits))
        self._needs = [self.of(trait.with_needs()) for trait in traits]
        excluded = [(trait, other) for trait in traits for other in trait.excludes]
        self._forbidden = [self.of(group) for group in (*conflicts, *excluded) if set(group) <= set(traits)]
        #: How many sets the offer keeps out.
        self.conflicts = len(set(self._forbidden))
        self._untried = set(everything)
        self._not_with = [set(everything) - self._needs[one] for one in everything]
        self._not_without = [set(everything) - self._needs[one] for one in everything]
        self._rations: dict[int, int] = {}
        self._required: Combination = frozenset()

    def of(self, traits: Iterable[Trait]) -> Combination:
        return frozenset(self.traits.index(trait) for trait in traits)

    def closed(self, chosen: Iterable[int]) -> Combination:
        """With all that they need."""
        return frozenset().union(*(self._needs[one] for one in chosen))

    def named(self, chosen: Combination) -> list[str]:
        """The names, apart from those that go without saying because another trait needs them."""
        implied = {other for one in chosen for other in self._needs[one] if other != one}
        return [self.traits[one].name for one in sorted(chosen - implied)]

    def allows(self, chosen: Combination) -> bool:
        return not any(group <= chosen for group in self._forbidden)

    def forbid(self, chosen: Combination) -> None:
        self._forbidden.append(chosen)

    def ration(self, jobs: Mapping[int, int], required: Combination) -> None:
        """Propose a trait until `spend` has had it so often, and then only for an untried one that is `required`."""
        self._rations, self._required = dict(jobs), required

    def spend(self, chosen: Combination) -> None:
        for one in chosen & self._rations.keys():
            self._rations[one] -= 1

    def passed(self, chosen: Combination) -> None:
        self._untried -= chosen
        for one in chosen:
            self._not_with[one] -= chosen
            self._not_without[one] &= chosen

    @property
    def untried(self) -> Combination:
        return frozenset(self._untried)

    @property
    def pairs(self) -> tuple[int, int]:
        """How many pairs have passed together, and how many can go together."""
        possible = [(one, other) for one in range(len(self.traits)) for other in range(one)]
        possible = [pair for pair in possible if self.allows(self.closed(pair))]
        return sum(other not in self._not_with[one] for one, other in possible), len(possible)

    def for_untried(self) -> Combination | None:
        """As many untried traits as go together, and then as many others. None if no untried trait is allowed."""
        order = sorted(self._candidates(), key=lambda one: (one not in self._untried, not self.traits[one].costly, one))
        chosen: Combination = frozenset()
        owed = self._required & self._untried
        for one in order:
            larger = chosen | self._needs[one]
            if self.allows(larger) and (one in owed or self._affords(larger - chosen)):
                chosen = larger
        return chosen if chosen & self._untried else None

    def for_pairs(self) -> Combination | None:
        """The combination that adds most, as far as hill climbing finds it. None if none adds anything."""
        candidates = [one for one in self._candidates() if self._affords(self._needs[one])]
        starts = [self.closed((one, other)) for one in candidates for other in self._not_with[one] & set(candidates)]
        starts += [self._needs[one] for one in candidates]
        chosen = max(filter(self.allows, starts), key=self._gain, default=frozenset())
        while True:
            steps = [self._without(chosen, one) if one in chosen else chosen | self._needs[one] for one in candidates]
            best = max(filter(self.allows, steps), key=self._gain, default=chosen)
            if self._gain(best) <= self._gain(chosen):
                return chosen if self._gain(chosen) else None
            chosen = best

    def _candidates(self) -> list[int]:
        spent = {one for one, trait in enumerate(self.traits) if trait.costly and one not in self._untried}
        return [one for one, needs in enumerate(self._needs) if not needs & spent]

    def _affords(self, added: Combination) -> bool:
        return all(self._rations.get(one, 1) > 0 for one in added)

    def _gain(self, chosen: Combination) -> int:
        return sum(
            _MEETING * len(self._not_with[one] & chosen) + len(self._not_without[one] - chosen) for one in chosen
        )

    def _without(self, chosen: Combination, dropped: int) -> Combination:
        return frozenset(one for one in chosen if dropped not in self._needs[one])

    def parts(self, chosen: Combination) -> list[Combination]:
        """What is left of it without each trait in turn. The largest come first."""
        return sorted((self._without(chosen, one) for one in sorted(chosen)), key=len, reverse=True)

    def shrink(self, failing: Combination, fails: Callable[[Combination], bool]) -> Combination:
        """A subset that fails, and that passes without any one of its traits."""
        needed: Combination = frozenset()
        # Costly traits come last, so that the search leaves them out first.
        rest = sorted(failing, key=lambda one: (self.traits[one].costly, one))
        while not fails(needed):
            low, high = 0, len(rest)
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if fails(needed | self.closed(rest[:middle])) else (middle, high)
            needed |= self._needs[rest[low]]
            rest = [one for one in rest[:low] if one not in needed]
        # One trait may mask the fault of another, which the search above does not expect.
        while (smaller := next(filter(fails, self.parts(needed)), None)) is not None:
            needed = smaller
        return needed
