"""The default mining method: the fewest hard rules that state all that should hold on new rows.

Rules on pairs are tested one by one. Rules on a *family*, such as a parent's children, are tested
as a whole: two rare siblings may never co-occur by chance, but a parent whose rows each have
exactly one child is significant.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtr

from entail_logic.compiler.estimate import estimate_size
from entail_logic.compiler.satisfiability import remove_redundant_rules
from entail_logic.data.labels import LabelMatrix
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Evidence, Leak, Literal, Relation
from entail_logic.mining.counts import LabelSource, PairCounts, count_leak_rows
from entail_logic.mining.graph import create_leaks
from entail_logic.mining.merging import find_conflicts
from entail_logic.mining.options import MAX_CIRCUIT_SIZE, MiningOptions
from entail_logic.mining.pairs import (
    AT_LEAST_ONE,
    EXCLUSIVE,
    FAMILYWISE_ERROR_RATE,
    IMPLICATION_CRITERION,
    IMPLIES,
    KINDS,
    STRICT_CRITERION,
    PairRules,
    build_pair_rules,
    find_pair_rules,
    mask_reliable_rules,
    select_discoveries,
)
from entail_logic.mining.reduction import KnownRules, reduce_exclusions
from entail_logic.mining.report import MiningReport
from entail_logic.rules.ruleset import Rules

_MIN_EXPECTED_EXCEPTIONS = 3  # with fewer, a rule with one exception is never significant
_MAX_PARTITION_SEARCH_STEPS = 100_000  # labels visited; the full search is cubic in the labels
_MIN_PARTITION_COVERAGE = 0.8  # below 1, as frequencies are estimates where cells are unknown
# An approximate rule may have this fraction of the exceptions of independent labels. Without the
# bound, every label would approximately imply a frequent label and exclude a rare one.
_MAX_EXCEPTION_RATIO = 0.1

# Budgets, each a constant plus an amount per label.
_RULE_BUDGET, _RULE_BUDGET_PER_LABEL = 100, 3
_LITERAL_BUDGET, _LITERAL_BUDGET_PER_LABEL = 1_000, 10
_SIZE_BUDGET, _SIZE_BUDGET_PER_LABEL = 40_000, 100
_BISECTION_RATIO = 0.85  # the search stops once the lower bound is this fraction of the upper


class _Family(NamedTuple):
    """Label columns. With no parent, the family applies to all rows."""

    parent: int | None
    members: list[int]


def mine_calibrated_rules(
    labels: LabelSource, counts: PairCounts, user_rules: Rules, options: MiningOptions
) -> tuple[Logic, MiningReport]:
    """Mine the hard rules to add to `user_rules`.

    `counts` may omit the labels that `select_countable_labels` drops.
    """
    names = labels.names
    candidates, unreliable_pair_count = _mine_candidates(labels, counts, user_rules, options)
    relations = _apply_rule_budget(candidates, len(names))
    rules_over_budget = len(candidates) - len(relations)

    # The user's soft rules act after the circuit, so they do not count towards its size.
    user_relations = tuple(rule for rule in user_rules.relations if not rule.is_user_soft)
    # Conflicts go first: a rule that is dropped for one must not make others look redundant.
    conflicts = find_conflicts(relations, user_relations, names)
    relations = [rule for rule in relations if rule not in conflicts]
    if user_relations or any(rule.kind != "implies" for rule in relations):
        relations = remove_redundant_rules(relations, user_relations, names)
    # A parent that needs a child is never true without one, so it has no leak.
    covered_parents = {rule.literals[0].label for rule in relations if rule.kind == "never"}
    leaks = tuple(leak for leak in create_leaks(relations) if leak.head not in covered_parents)
    logic = _apply_size_budget(
        Logic(tuple(relations), names, leaks),
        replace(user_rules.logic, relations=user_relations),
    )
    report = MiningReport(
        options.method,
        counts.row_count,
        options.effective_min_support,
        unreliable_pair_count=unreliable_pair_count,
        rules_over_budget=rules_over_budget + len(relations) - len(logic.relations),
        leaks_over_budget=len(leaks) - len(logic.leaks),
        conflicts=conflicts,
    )
    return logic, report


def select_countable_labels(labels: LabelSource, user_rules: Rules) -> LabelSource:
    """Drop the labels that are never true and that no user rule names, as no rule is mined on them.

    Pair counts are quadratic in the labels, and most labels of a large vocabulary never occur.
    """
    if not isinstance(labels, LabelMatrix) or not labels.matrix.nnz:
        return labels
    rules = (*user_rules.relations, *user_rules.metadata.rejected)
    kept = {label for rule in rules for label in rule.labels}
    kept.update(compress(labels.names, labels.matrix.sum(axis=0)))
    if kept.issuperset(labels.names):
        return labels
    return labels.select([name for name in labels.names if name in kept])


def mine_approximate_rules(counts: PairCounts, tolerance: float) -> list[Relation]:
    """Mine significant pair rules that one row, or a fraction `tolerance` of their rows, violates.

    A rule's strength is the fraction of the expected exceptions that it prevents. Exception-free
    rules are hard, and reduced to few.
    """

    def has_few_exceptions(rules: PairRules) -> NDArray[np.bool_]:
        is_tolerated = rules.exceptions <= np.maximum(1, tolerance * rules.tested_counts)
        return is_tolerated & (rules.exceptions < _MAX_EXCEPTION_RATIO * rules.expected_exceptions)

    pairs = find_pair_rules(counts, KINDS, has_few_exceptions)
    test_count = len(counts.names) * (len(counts.names) - 1)
    pairs = pairs[np.sort(select_discoveries(pairs.compute_p_values(), test_count))]
    soft, hard = pairs[pairs.exceptions > 0], pairs[pairs.exceptions == 0]
    strengths = 1 - (soft.exceptions + 1) / (soft.expected_exceptions + 2)
    known = KnownRules(counts)
    return [
        *soft.to_relations(counts.names, strengths),
        *known.reduce_implications(known.remove_refuted(hard[hard.kinds == IMPLIES], IMPLIES)),
        *reduce_exclusions(counts, hard),
        *hard[hard.kinds == AT_LEAST_ONE].to_relations(counts.names),
    ]


def _mine_candidates(
    labels: LabelSource, counts: PairCounts, user_rules: Rules, options: MiningOptions
) -> tuple[list[Relation], int]:
    """Return the reliable rules, and the number of exception-free pairs that are unreliable.

    Implications come first, as the other rules are stated on the hierarchy that they form.
    """
    known, pairs = (
        KnownRules(counts, user_rules.relations),
        _find_significant_pairs(counts, options),
    )
    blocked_identities, blocked_exclusions = _find_blocked_rules(counts, user_rules)

    def remove_blocked(relations: list[Relation]) -> list[Relation]:
        return [rule for rule in relations if rule.identity not in blocked_identities]

    has_stated_children = known.ancestors.sum(axis=0) > 0
    # A label with no positive row and no stated parent may be missing from any family.
    is_placed = (counts.support > 0) | (known.ancestors.sum(axis=1) > 0)
    has_unplaced_labels = np.count_nonzero(is_placed) < len(labels.names)

    implications, unreliable_implications = _select_reliable_pairs(counts, pairs, known, IMPLIES)
    relations = remove_blocked(known.reduce_implications(implications))
    known.add_rules(relations)

    family_rules = _mine_family_rules(labels, counts, known, options)
    if has_unplaced_labels:
        family_rules = _remove_exhaustiveness(
            family_rules, set(compress(counts.names, has_stated_children))
        )
    known.add_rules(family_rules)
    relations += remove_blocked(family_rules)

    exclusions, unreliable_exclusions = _select_reliable_pairs(counts, pairs, known, EXCLUSIVE)
    is_blocked = blocked_exclusions[exclusions.firsts, exclusions.seconds]
    relations += reduce_exclusions(counts, exclusions[~is_blocked])

    disjunctions, unreliable_disjunctions = _select_reliable_pairs(
        counts, pairs, known, AT_LEAST_ONE
    )
    if has_unplaced_labels:  # a disjoint pair is a partition too
        disjunctions = disjunctions[
            counts.cooccurrences[disjunctions.firsts, disjunctions.seconds] > 0
        ]
    relations += remove_blocked(disjunctions.to_relations(counts.names))
    return relations, unreliable_implications + unreliable_exclusions + unreliable_disjunctions


def _find_blocked_rules(
    counts: PairCounts, user_rules: Rules
) -> tuple[set[Hashable], NDArray[np.bool_]]:
    """Return the identities and excluded pairs of the rules that the user rejected or made soft."""
    rules = [rule for rule in user_rules.metadata.rejected if isinstance(rule, Relation)]
    rules += [replace(rule, strength=1.0) for rule in user_rules.relations if not rule.hard]
    rules += [
        replace(rule, kind=kind)
        for rule in rules
        if rule.kind == "exactly_one"
        for kind in ("exclusive", "at_least_one")
    ]
    applicable = [rule for rule in rules if counts.columns.keys() >= set(rule.labels)]
    return {rule.identity for rule in rules}, KnownRules(counts, applicable).exclusions


def _find_significant_pairs(counts: PairCounts, options: MiningOptions) -> PairRules:
    """Return the significant rules with no or very few exceptions.

    Each is tested as if it had at least one exception, so that exception-free rules and near
    misses are selected alike, and their numbers can be compared.
    """

    def is_candidate(rules: PairRules) -> NDArray[np.bool_]:
        has_few_exceptions = rules.exceptions <= STRICT_CRITERION.max_exceptions
        return has_few_exceptions & (rules.expected_exceptions >= _MIN_EXPECTED_EXCEPTIONS)

    pairs = find_pair_rules(counts, options.selected_kinds, is_candidate)
    pairs = pairs[pairs.tested_counts >= options.get_min_support(pairs.kinds)]
    p_values = replace(pairs, exceptions=np.maximum(pairs.exceptions, 1)).compute_p_values()
    varying_count = int(counts.is_varying.sum())
    # Each unordered pair has two tests, for positive and for negative association.
    return pairs[np.sort(select_discoveries(p_values, varying_count * (varying_count - 1)))]


def _select_reliable_pairs(
    counts: PairCounts, pairs: PairRules, known: KnownRules, kind: int
) -> tuple[PairRules, int]:
    """Return the new reliable rules of `kind`, and the count of unreliable exception-free ones."""
    pairs = known.remove_entailed(pairs, kind)
    # "A child implies its parent" and "two labels are equivalent" are judged separately.
    converses = build_pair_rules(counts, IMPLIES, pairs.seconds, pairs.firsts)
    is_upward = (pairs.kinds == IMPLIES) & (converses.exceptions > 0)
    is_reliable = np.zeros(len(pairs), bool)
    for group, criterion in ((is_upward, IMPLICATION_CRITERION), (~is_upward, STRICT_CRITERION)):
        is_reliable[group] = mask_reliable_rules(
            pairs.exceptions[group], pairs.expected_exceptions[group], counts.row_count, criterion
        )
    unreliable_count = int(np.count_nonzero(~is_reliable & (pairs.exceptions == 0)))
    return known.remove_refuted(pairs[is_reliable], kind), unreliable_count


def _mine_family_rules(
    labels: LabelSource, counts: PairCounts, known: KnownRules, options: MiningOptions
) -> list[Relation]:
    """Mine rules on each parent's children, and on root labels that partition the rows."""
    # A family is tested as a whole, so by default it includes its rarest members.
    min_member_support = options.min_exclusion_support or options.min_support or 1
    is_eligible = counts.is_varying & (counts.support >= min_member_support)
    families = [
        _Family(parent, children)
        for parent, children in enumerate(known.list_children())
        if children and counts.support[parent] >= options.effective_min_support
    ]
    relations = []
    if {"exclusive", "at_least_one"} <= options.selected_kinds:
        roots = np.flatnonzero(is_eligible & (known.ancestors.sum(axis=1) == 0))
        relations += _mine_exhaustive_families(labels, counts, _find_partitions(counts, roots))
    if "exclusive" in options.selected_kinds:
        eligible_families = [
            _Family(parent, [child for child in children if is_eligible[child]])
            for parent, children in families
        ]
        relations += _mine_exclusive_families(
            counts, [family for family in eligible_families if len(family.members) > 1]
        )
    if "at_least_one" in options.selected_kinds:
        relations += _mine_exhaustive_families(labels, counts, families)
    return relations


def _remove_exhaustiveness(
    family_rules: Sequence[Relation], stated_parents: Container[str]
) -> list[Relation]:
    """Weaken `exactly_one` to `exclusive`, and keep "needs a child" only for `stated_parents`."""
    return [
        replace(rule, kind="exclusive") if rule.kind == "exactly_one" else rule
        for rule in family_rules
        if rule.kind != "never" or rule.literals[0].label in stated_parents
    ]


def _find_partitions(counts: PairCounts, columns: NDArray[np.intp]) -> list[_Family]:
    """Greedily find sets of `columns` that never co-occur and together cover most rows.

    The most frequent labels seed the sets, until the step budget is spent.
    """
    columns = columns[np.argsort(-counts.support[columns], kind="stable")]
    families, used, step_count = [], set[int](), 0
    for seed in columns.tolist():
        if step_count >= _MAX_PARTITION_SEARCH_STEPS:
            break
        if seed in used:
            continue
        members = [seed]
        candidates = columns[counts.cooccurrences[seed, columns] == 0]
        while len(candidates):
            members.append(int(candidates[0]))
            candidates = candidates[counts.cooccurrences[members[-1], candidates] == 0]
        used.update(members)
        step_count += len(members)
        if len(members) > 1 and counts.frequencies[members].sum() > _MIN_PARTITION_COVERAGE:
            families.append(_Family(None, sorted(members)))
    return families


def _mine_exclusive_families(counts: PairCounts, families: Sequence[_Family]) -> list[Relation]:
    """Return `exclusive` for each family in which no row should have two members."""
    tested_counts, null_rates, exceptions = [], [], []
    for family in families:
        members, rates = np.array(family.members), _compute_member_rates(counts, family)
        firsts, seconds = np.triu_indices(len(members), 1)
        pairs = build_pair_rules(counts, EXCLUSIVE, members[firsts], members[seconds])
        # A row of the parent can show an exception only if both members are known in it.
        tested_counts.append(int(counts.frequencies[family.parent] * pairs.row_counts.min()))
        at_most_one_rate = np.prod(1 - rates) * (1 + (rates / (1 - rates)).sum())
        null_rates.append(max(1 - at_most_one_rate, 0))
        exceptions.append(pairs.exceptions.sum())

    relations = []
    for index in _select_reliable_families(tested_counts, null_rates, exceptions, counts.row_count):
        children = families[index].members
        p_value = float(bdtr(0, tested_counts[index], null_rates[index]))
        evidence = Evidence(int(counts.support[children].sum()), 0, p_value)
        literals = tuple(Literal(counts.names[child]) for child in children)
        relations.append(Relation("exclusive", literals, evidence=evidence))
    return relations


def _mine_exhaustive_families(
    labels: LabelSource, counts: PairCounts, families: Sequence[_Family]
) -> list[Relation]:
    """Return a rule for each family in which every row should have a member.

    It is "the parent needs a child" or, for a partition, `exactly_one`.
    """
    names = counts.names
    leaks = [
        Leak(None if parent is None else names[parent], tuple(names[member] for member in members))
        for parent, members in families
    ]
    _, tested_counts, exceptions = count_leak_rows(labels, counts, leaks)
    # Under independence over all rows, every parent of some size is significant. So each of them
    # is evidence on whether parents in this data tend to need a child.
    null_rates = [np.prod(1 - counts.frequencies[family.members]).item() for family in families]

    relations = []
    for index in _select_reliable_families(tested_counts, null_rates, exceptions, counts.row_count):
        conditional_null_rate = np.prod(1 - _compute_member_rates(counts, families[index]))
        p_value = float(bdtr(0, tested_counts[index], conditional_null_rate))
        if p_value * len(families) > FAMILYWISE_ERROR_RATE:
            continue
        evidence = Evidence(int(tested_counts[index]), 0, p_value)
        parent, members = leaks[index].head, tuple(map(Literal, leaks[index].members))
        if parent is None:
            relations.append(Relation("exactly_one", members, evidence=evidence))
        else:
            childless_parent = (Literal(parent), *(~member for member in members))
            relations.append(Relation("never", childless_parent, evidence=evidence))
    return relations


def _compute_member_rates(counts: PairCounts, family: _Family) -> NDArray[np.float64]:
    """Return each member's frequency among the family's rows, clipped below 1."""
    family_frequency = 1 if family.parent is None else counts.frequencies[family.parent]
    return np.minimum(counts.frequencies[family.members] / family_frequency, 1 - 1e-9)


def _select_reliable_families(
    tested_counts: ArrayLike, null_rates: ArrayLike, exceptions: ArrayLike, row_count: int
) -> list[int]:
    """Return the indices of the significant and reliable rules, by a binomial test of each.

    `null_rates` has each rule's probability of an exception per tested row, under independence.
    """
    trials, rates = np.asarray(tested_counts, int), np.asarray(null_rates, float)
    actual = np.asarray(exceptions, float)
    p_values = bdtr(np.minimum(actual.clip(1), trials), trials, rates)
    significant = np.sort(select_discoveries(p_values, len(trials)))
    is_reliable = mask_reliable_rules(
        actual[significant], (trials * rates)[significant], row_count, STRICT_CRITERION
    )
    return significant[is_reliable].tolist()


def _apply_rule_budget(relations: Sequence[Relation], label_count: int) -> list[Relation]:
    """Keep the best-supported rules, up to a length that a person can review, in their order."""
    max_rules = _RULE_BUDGET + _RULE_BUDGET_PER_LABEL * label_count
    max_literals = _LITERAL_BUDGET + _LITERAL_BUDGET_PER_LABEL * label_count
    literal_counts = np.cumsum([len(rule.literals) for rule in _sort_by_support(relations)])
    rule_count = min(max_rules, int(np.count_nonzero(literal_counts <= max_literals)))
    return _select_best_supported(relations, rule_count)


def _apply_size_budget(mined: Logic, user: Logic) -> Logic:
    """Limit the circuit size of `mined` with `user`: drop the leaks, then the weakest rules.

    The size is an estimate, so the result is the same on every machine. If `user` alone is too
    large to compile, scores will be projected, which works at any size, so nothing is dropped.
    """
    if not mined.relations:
        return mined
    user_size = estimate_size(user, MAX_CIRCUIT_SIZE)
    budget = 2 * user_size + _SIZE_BUDGET + _SIZE_BUDGET_PER_LABEL * len(mined.labels)
    budget = min(budget, MAX_CIRCUIT_SIZE)

    def is_within_budget(logic: Logic) -> bool:
        combined = Logic(user.relations + logic.relations, mined.labels, user.leaks + logic.leaks)
        return estimate_size(combined, budget) <= budget

    def truncate_logic(rule_count: int) -> Logic:
        return Logic(tuple(_select_best_supported(mined.relations, rule_count)), mined.labels)

    if user_size > MAX_CIRCUIT_SIZE or is_within_budget(mined):
        return mined
    return truncate_logic(
        find_max_count(len(mined.relations), lambda count: is_within_budget(truncate_logic(count)))
    )


def _sort_by_support(relations: Sequence[Relation]) -> list[Relation]:
    return sorted(relations, key=lambda rule: rule.support, reverse=True)


def _select_best_supported(relations: Sequence[Relation], count: int) -> list[Relation]:
    selected = set(_sort_by_support(relations)[:count])
    return [rule for rule in relations if rule in selected]


def find_max_count(max_count: int, is_feasible: Callable[[int], bool]) -> int:
    """Bisect for about the largest feasible count, trying `max_count` first."""
    feasible, infeasible, trial = 0, max_count + 1, max_count
    while infeasible - feasible > 1 and feasible < _BISECTION_RATIO * infeasible:
        if is_feasible(trial):
            feasible = trial
        else:
            infeasible = trial
        trial = (feasible + infeasible) // 2
    return feasible
