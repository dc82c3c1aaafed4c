"""A set of ground rules, which determines the valid label sets."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from entail_logic.logic.relations import Leak, Relation


@dataclass(frozen=True)
class Logic:
    """Relations over labels, without weights or file metadata."""

    relations: tuple[Relation, ...] = ()
    declared_labels: tuple[str, ...] | None = None
    leaks: tuple[Leak, ...] = ()

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The declared labels or, if there are none, those that the relations name."""
        if self.declared_labels is not None:
            return self.declared_labels
        return tuple(dict.fromkeys(label for rule in self.relations for label in rule.labels))

    @cached_property
    def active_leaks(self) -> tuple[Leak, ...]:
        """The leaks whose required relations are all present and hard."""
        if not self.leaks:
            return ()
        hard_rules = {(rule.kind, rule.literals) for rule in self.relations if rule.hard}
        return tuple(
            leak
            for leak in self.leaks
            if all((rule.kind, rule.literals) in hard_rules for rule in leak.needs)
        )

    @property
    def entailments(self) -> list[tuple[str, str]]:
        """The transitive closure of the hard implications, as (antecedent, head) pairs."""
        heads = defaultdict(set)
        for rule in self.select_hard_positive("implies"):
            heads[rule.literals[0].label].add(rule.literals[1].label)
        pairs = []
        for antecedent, direct_heads in heads.items():
            reached, frontier = {antecedent}, direct_heads
            while frontier := frontier - reached:
                reached |= frontier
                frontier = {head for label in frontier for head in heads.get(label, ())}
            pairs += [(antecedent, head) for head in reached - {antecedent}]
        return sorted(pairs)

    @property
    def exclusions(self) -> list[frozenset[str]]:
        """The sets of labels of which a hard rule allows at most one."""
        rules = self.select_hard_positive("exclusive", "exactly_one", "excludes")
        return list(dict.fromkeys(frozenset(part.labels) for rule in rules for part in rule.parts))

    def find_changes(self, previous: Logic) -> tuple[list[Relation], list[Relation]]:
        """Find the relations added and removed since `previous`. A new strength counts as both."""
        if self.relations == previous.relations:
            return [], []
        new, old = (
            {(rule.identity, rule.strength): rule for rule in logic.relations}
            for logic in (self, previous)
        )
        return [new[k] for k in new if k not in old], [old[k] for k in old if k not in new]

    def select_hard_positive(self, *kinds: str) -> list[Relation]:
        """Select the hard rules of these kinds that negate no label."""
        return [
            rule
            for rule in self.relations
            if rule.kind in kinds and rule.hard and all(item.positive for item in rule.literals)
        ]
