"""Proposing soft rules, and adding them to a circuit within its size budget."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, bdtrc, xlogy

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.compiler.estimate import estimate_size
from entail_logic.data.labels import LabelMatrix
from entail_logic.fit import settings
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Evidence, Leak, Literal, Relation
from entail_logic.mining.calibrated import find_max_count
from entail_logic.mining.counts import count_pairs
from entail_logic.mining.options import MiningOptions
from entail_logic.mining.pairs import (
    AT_LEAST_ONE,
    EXCLUSIVE,
    FAMILYWISE_ERROR_RATE,
    IMPLIES,
    build_pair_rules,
    compute_fisher_p_values,
    select_discoveries,
)
from entail_logic.utils.limits import Limits, SizeLimitError
from entail_logic.weights.ops import FloatArray

_PLACEHOLDER_STRENGTH = 0.5  # marks a candidate as soft until its strength is fitted
_SOFT_SIZE_OVERESTIMATE = 10  # the factor by which `estimate_size` can err on soft rules


class MarginalFunction(Protocol):
    def __call__(self, *true_columns: int) -> FloatArray:
        """Return the (rows, labels) marginals, given that the labels at `true_columns` are true."""


class _Proposal(NamedTuple):
    gain: float  # the expected increase in log-likelihood from fitting the rule
    rule: Relation


def propose_cardinality_rules(labels: LabelMatrix) -> list[Relation]:
    """Propose soft bounds on the number of labels per row, unless the labels look independent.

    With both bounds at each count, the fit can give every count its own weight.
    """
    labels = labels.take(np.flatnonzero(_mask_complete_rows(labels)))
    row_count, cardinalities = len(labels.index), np.diff(labels.matrix.indptr)
    rates = np.diff(labels.by_column.indptr) / max(row_count, 1)
    if np.count_nonzero((rates > 0) & (rates < 1)) < 3:
        return []
    low, high = np.quantile(cardinalities, [0.005, 0.995]).astype(int).tolist()
    stop = min(high + 1, len(rates), low + settings.MAX_CARDINALITY_BOUNDS)
    bounds = np.arange(max(low - 1, 0), stop)

    # Under independence, the cardinality has a Poisson binomial distribution.
    null_distribution = reduce(np.convolve, np.column_stack([1 - rates, rates]))
    null_cdf = np.cumsum(null_distribution)[bounds].clip(0, 1)
    counts_within = (cardinalities <= bounds[:, None]).sum(axis=1)
    tails = np.minimum(
        bdtr(counts_within, row_count, null_cdf), bdtrc(counts_within - 1, row_count, null_cdf)
    )
    p_value = float(2 * len(bounds) * tails.min())  # two-sided, with Bonferroni's correction
    if p_value > FAMILYWISE_ERROR_RATE:
        return []

    literals = tuple(map(Literal, labels.names))
    return [
        Relation(
            kind,
            literals,
            count,
            _PLACEHOLDER_STRENGTH,
            over_all_labels=True,
            evidence=Evidence(support, row_count - support, p_value),
        )
        for bound, count_within in zip(bounds.tolist(), counts_within.tolist(), strict=True)
        for kind, count, support in (
            ("at_most", bound, count_within),
            ("at_least", bound + 1, row_count - count_within),
        )
        if support
    ]


def propose_soft_rules(
    compute_marginals: MarginalFunction, labels: LabelMatrix, options: MiningOptions
) -> list[Relation]:
    """Propose rules on two or three labels that the model violates more often than the data.

    The result is sorted by decreasing gain.
    """
    label_supports = labels.matrix.sum(axis=0)

    def is_requested(rule: Relation) -> bool:
        if rule.kind == "exclusive":
            support = label_supports[[labels.columns[label] for label in rule.labels]].min()
            min_support = options.min_exclusion_support or options.min_support or 0
        else:
            support, min_support = rule.support, options.min_support or 0
        kind = "implies" if rule.kind == "never" else rule.kind
        return kind in options.selected_kinds and support >= min_support

    # Rules that the hard rules make equivalent have equal gains. One is kept, preferably `implies`.
    rule_by_gain: dict[float, Relation] = {}
    for gain, rule in (
        *_propose_pair_rules(compute_marginals, labels),
        *_propose_triple_rules(compute_marginals, labels),
    ):
        if is_requested(rule) and (rule.kind == "implies" or round(gain, 6) not in rule_by_gain):
            rule_by_gain[round(gain, 6)] = rule
    return [rule_by_gain[gain] for gain in sorted(rule_by_gain, reverse=True)]


def _propose_pair_rules(
    compute_marginals: MarginalFunction, labels: LabelMatrix
) -> Iterator[_Proposal]:
    """Pair the most uncertain labels with all others, and estimate each gain by one Newton step."""
    is_known, targets = ~np.isnan(labels.to_dense()), labels.matrix.toarray().astype(float)
    marginals = compute_marginals() * is_known
    variances = marginals * (1 - marginals) + 1e-12
    total_variances = variances.sum(axis=0)
    anchors = np.argsort(-total_variances, kind="stable")[: settings.MAX_ANCHOR_LABELS]

    # The log-likelihood's derivatives by each pair's interaction, with shape (anchors, labels).
    expected_counts = np.array(
        [marginals[:, anchor] @ (compute_marginals(anchor) * is_known) for anchor in anchors]
    )
    gradients = targets[:, anchors].T @ targets - expected_counts
    curvatures = variances[:, anchors].T @ variances
    residuals = (targets - marginals).sum(axis=0)

    def project_out_bias(
        biased: NDArray[np.intp] | slice, others: NDArray[np.intp] | slice
    ) -> tuple[FloatArray, FloatArray]:
        """Return the gradient that the biases absorb, and the curvature that remains."""
        weights, totals = variances[:, biased].T, total_variances[biased, None]
        means = weights @ marginals[:, others] / totals
        remaining_curvatures = weights @ marginals[:, others] ** 2 - means**2 * totals
        return residuals[biased, None] * means, remaining_curvatures

    absorbed, remaining = project_out_bias(anchors, slice(None))
    gradients, curvatures = gradients - absorbed, curvatures + remaining
    absorbed, remaining = project_out_bias(slice(None), anchors)
    gradients, curvatures = gradients - absorbed.T, curvatures + remaining.T
    gains = gradients**2 / (curvatures + settings.RULE_PENALTY_PRIOR_SCALE**-2) / 2
    gains[:, anchors] = np.triu(gains[:, anchors], 1)  # counts each pair of anchors once

    selected = np.nonzero(gains > settings.MIN_PAIR_GAIN)
    firsts, seconds = anchors[selected[0]], selected[1]
    counts = count_pairs(labels)
    row_counts, first_counts, second_counts, _ = counts.get_contingency(firsts, seconds)
    # A positive interaction is an implication. A negative one is `exclusive` or `at_least_one`.
    # The direction and the kind are those with fewer exceptions.
    is_positive = gradients[selected] > 0
    is_frequent = first_counts + second_counts > row_counts
    kinds = np.select([is_positive, is_frequent], [IMPLIES, AT_LEAST_ONE], EXCLUSIVE)
    is_swapped = np.where(is_positive, first_counts > second_counts, firsts > seconds)
    firsts, seconds = np.where(is_swapped, (seconds, firsts), (firsts, seconds))
    rules = build_pair_rules(counts, kinds, firsts, seconds)
    test_count = 2 * int(np.triu(np.ones(gains.shape, bool), 1).sum())
    accepted = select_discoveries(rules.compute_p_values(), test_count)
    relations = rules[accepted].to_relations(labels.names, _PLACEHOLDER_STRENGTH)
    return map(_Proposal, gains[selected][accepted], relations, strict=True)


def _propose_triple_rules(
    compute_marginals: MarginalFunction, labels: LabelMatrix
) -> Iterator[_Proposal]:
    """Propose implications with two antecedents, of which neither alone explains the head."""
    names, is_complete = labels.names, _mask_complete_rows(labels)
    targets = labels.matrix.toarray()[is_complete].astype(np.float32)
    supports = targets.sum(axis=0).astype(np.int64)
    antecedents = np.sort(np.argsort(-supports, kind="stable")[: settings.MAX_ANCHOR_LABELS])
    # `firsts` and `seconds` index `antecedents`, and so does axis 0 of `cooccurrences`.
    cooccurrences = (targets[:, antecedents].T @ targets).astype(np.int64)
    antecedent_supports = supports[antecedents]
    has_exceptions = cooccurrences < antecedent_supports[:, None]
    triples = []
    for first, first_column in enumerate(antecedents):
        seconds = np.arange(first + 1, len(antecedents))
        rows = targets[targets[:, first_column] > 0]
        pair_supports = cooccurrences[first, antecedents[seconds]][:, None]
        exceptions = pair_supports - (rows[:, antecedents[seconds]].T @ rows).astype(np.int64)
        is_candidate = exceptions < settings.MAX_TRIPLE_EXCEPTION_RATE * pair_supports
        is_candidate &= has_exceptions[first] & has_exceptions[seconds]
        indices, heads = np.nonzero(is_candidate)
        triples.append(
            [np.full(len(heads), first), seconds[indices], heads, exceptions[indices, heads]]
        )
    firsts, seconds, heads, exceptions = np.hstack(triples)
    pair_supports = cooccurrences[firsts, antecedents[seconds]]

    def compute_p_values_given(given: NDArray[np.int64]) -> FloatArray:
        """Test the other antecedent within the rows that have the `given` one."""
        row_counts = antecedent_supports[given]
        headless_counts = row_counts - cooccurrences[given, heads]
        return compute_fisher_p_values(exceptions, row_counts, pair_supports, headless_counts)

    p_values = np.maximum(compute_p_values_given(firsts), compute_p_values_given(seconds))
    test_count = len(antecedents) * (len(antecedents) - 1) // 2 * len(names)
    expected_exceptions: dict[tuple[int, int], FloatArray] = {}  # by antecedents, then by head
    for index in select_discoveries(p_values, test_count):
        first, second, head = antecedents[firsts[index]], antecedents[seconds[index]], heads[index]
        if (first, second) not in expected_exceptions:
            if len(expected_exceptions) == settings.MAX_ANTECEDENT_PAIRS:
                break
            joint = compute_marginals()[:, first] * compute_marginals(first)[:, second]
            expected = (joint * is_complete) @ (1 - compute_marginals(first, second))
            expected_exceptions[first, second] = expected + 1e-12
        expected, actual = expected_exceptions[first, second][head], int(exceptions[index])
        gain = expected - actual + xlogy(actual, actual / expected)  # Poisson log-likelihood ratio
        if actual < expected and gain > settings.MIN_TRIPLE_GAIN:
            literals = Literal(names[first]), Literal(names[second]), ~Literal(names[head])
            evidence = Evidence(int(pair_supports[index]) - actual, actual, float(p_values[index]))
            rule = Relation("never", literals, strength=_PLACEHOLDER_STRENGTH, evidence=evidence)
            yield _Proposal(gain, rule)


def _mask_complete_rows(labels: LabelMatrix) -> NDArray[np.bool_]:
    """Return whether each row has no unknown label."""
    if labels.unknown is None:
        return np.ones(len(labels.index), bool)
    return np.asarray(labels.unknown.sum(axis=1) == 0)


def remove_decided_rules(
    candidates: Sequence[Relation], decided: Iterable[Relation | Leak]
) -> list[Relation]:
    """Drop the candidates on the same labels as a rule that is present or was rejected."""
    rules = [rule for rule in decided if isinstance(rule, Relation)]
    scopes = {_get_scope(part) for rule in rules for part in (rule, *rule.parts)}
    return [rule for rule in candidates if _get_scope(rule) not in scopes]


def _get_scope(rule: Relation) -> Hashable:
    """Return a key for what a rule constrains. All soft cardinality rules share one key."""
    if not rule.over_all_labels:
        return frozenset(rule.labels)
    return (rule.kind, rule.count) if rule.hard else "cardinality"


def compile_within_size(logic: Logic, max_size: int, limits: Limits) -> Evaluator | None:
    """Compile `logic`, or return None if its circuit is larger than `max_size`."""
    if not _is_estimated_within(logic, max_size):
        return None
    limits = replace(limits, max_size=min(max_size, limits.max_size or max_size))
    try:
        return Evaluator.from_logic(logic, limits)
    except SizeLimitError:
        return None


def extend_with_all(
    evaluator: Evaluator, candidates: Sequence[Relation], limits: Limits
) -> Evaluator | None:
    """Compile the circuit with all `candidates`, if there are any and they fit the budget."""
    if not candidates:
        return None
    logic = evaluator.logic
    return compile_within_size(_append_rules(logic, candidates), _compute_budget(logic), limits)


def extend_with_prefix(
    evaluator: Evaluator, candidates: Sequence[Relation], limits: Limits
) -> Evaluator | None:
    """Compile the circuit with the longest prefix of `candidates` within the budget, if any."""
    logic, budget = evaluator.logic, _compute_budget(evaluator.logic)
    max_rule_count = int(np.clip(len(logic.labels), *settings.MINED_SOFT_RULE_LIMIT_RANGE))
    rule_count = find_max_count(
        min(len(candidates), max_rule_count),
        lambda count: _is_estimated_within(_append_rules(logic, candidates[:count]), budget),
    )
    while rule_count:
        if extended := extend_with_all(evaluator, candidates[:rule_count], limits):
            return extended
        rule_count //= 2
    return None


def _is_estimated_within(logic: Logic, max_size: int) -> bool:
    if not all(rule.hard for rule in logic.relations):
        max_size *= _SOFT_SIZE_OVERESTIMATE
    return estimate_size(logic, max_size) <= max_size


def _compute_budget(logic: Logic) -> int:
    return settings.SOFT_RULE_BUDGET + settings.SOFT_RULE_BUDGET_PER_LABEL * len(logic.labels)


def _append_rules(logic: Logic, relations: Sequence[Relation]) -> Logic:
    return replace(logic, relations=(*logic.relations, *relations))
