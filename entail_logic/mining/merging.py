"""Merging mined rules with the user's rules."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from entail_logic.compiler.sat import SatSolver
from entail_logic.compiler.satisfiability import HardRules, format_contradiction
from entail_logic.logic.relations import Relation
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.errors import EntailError

# Each dropped mined rule, with the user's rules that it conflicts with.
type RuleConflicts = dict[Relation, list[Relation]]


class MergeResult(NamedTuple):
    rules: Rules
    conflicts: RuleConflicts


def get_stated_labels(rules: Rules) -> tuple[str, ...]:
    """Return the labels that `rules` name outside a hierarchy, which matches its terms itself."""
    stated = tuple(rule for rule in rules.relations if not rule.derived)
    return rules._replace_logic(relations=stated).labels


def merge_rules(mined: Rules, user_rules: Rules) -> MergeResult:
    """Add `user_rules` to `mined`. Where they disagree, the user's rules take precedence.

    A mined relation is dropped if the user rejected it or also states it, or if together with the
    user's rules it is contradictory or fixes the value of a label.
    """
    declared = Rules._from_relations(labels=mined.declared_labels)
    user_relations = (declared + user_rules).resolved().relations
    rejected = [rule for rule in user_rules.metadata.rejected if isinstance(rule, Relation)]
    candidates = _remove_duplicates(mined.relations, user_relations, rejected)
    user_labels = (label for rule in user_relations for label in rule.labels)
    labels = dict.fromkeys([*mined.labels, *user_labels])
    conflicts = find_conflicts(candidates, user_relations, labels)
    mined = mined._replace_logic(
        relations=tuple(rule for rule in candidates if rule not in conflicts)
    )

    active_leaks = set((mined + user_rules).active_leaks)
    user_heads = {leak.head for leak in user_rules.leaks if leak in active_leaks} - {None}
    usable_leaks = active_leaks.difference(user_rules.metadata.rejected)
    mined = mined._drop_inputs(
        leak.name
        for leak in mined.leaks
        if leak not in usable_leaks or (leak.head in user_heads and leak not in user_rules.leaks)
    )
    return MergeResult((mined + user_rules).resolved(), conflicts)


def _remove_duplicates(
    mined: Sequence[Relation], user_relations: Sequence[Relation], rejected: Sequence[Relation]
) -> Sequence[Relation]:
    """Drop mined rules that the user states or rejected, or that contain a rejected exclusion."""
    identities = {rule.identity for rule in (*user_relations, *rejected)}
    if not identities:  # computing the identities of many mined rules is slow
        return mined
    rejected_exclusions = [
        set(part.literals) for rule in rejected for part in rule.parts if part.kind == "exclusive"
    ]

    def has_rejected_exclusion(rule: Relation) -> bool:
        return rule.kind in ("exclusive", "exactly_one") and any(
            members.issubset(rule.literals) for members in rejected_exclusions
        )

    return [
        rule for rule in mined if not (rule.identity in identities or has_rejected_exclusion(rule))
    ]


def find_conflicts(
    mined: Sequence[Relation], user_relations: Sequence[Relation], labels: Iterable[str]
) -> RuleConflicts:
    """Return the least supported mined rule of each conflict, with the user's rules in it."""
    conflicts: RuleConflicts = {}
    if not any(rule.hard for rule in user_relations):
        return conflicts
    with SatSolver(labels) as solver:
        user = HardRules(solver, user_relations)
        if contradiction := user.find_refuting_rules([]):
            raise EntailError(format_contradiction(contradiction))
        rule_by_selector = {solver.encode_satisfied(rule): rule for rule in mined if rule.hard}
        user_fixed_labels = {literal.label for literal in solver.find_backbone([user.everything])}

        def drop_rules_until_satisfiable(assumptions: list[int], exempt_labels: set[str]) -> None:
            fixed = [user.everything, *assumptions]
            while core := solver.find_minimal_core(list(rule_by_selector), fixed):
                if any(exempt_labels.intersection(rule_by_selector[key].labels) for key in core):
                    return
                weakest = min(reversed(core), key=lambda key: rule_by_selector[key].support)
                user_causes = user.find_refuting_rules([*assumptions, *core], search=False)
                if not user_causes:  # the mined rules alone exclude the assumptions
                    return
                conflicts[rule_by_selector.pop(weakest)] = user_causes

        drop_rules_until_satisfiable([], set())
        all_mined = solver.encode_conjunction(rule_by_selector)
        for literal in solver.find_backbone([user.everything, all_mined]):
            # A consequence of a label that the user fixed on purpose is not a conflict.
            drop_rules_until_satisfiable([-solver.get_variable(literal)], user_fixed_labels)
    return conflicts
