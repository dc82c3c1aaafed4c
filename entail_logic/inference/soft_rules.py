"""The update stage: the user's soft rules, applied to results that obey the hard rules.

The results are the label facts of a small ProbLog program over the labels that the soft rules name.
Each of those labels has its odds multiplied by as much as the soft rules move its marginal in that
program. The change is then propagated along the hard rules, with the named labels held fixed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.inference.ops import CircuitOps
from entail_logic.logic.implications import ImplicationGraph, compute_reachable
from entail_logic.logic.linear import LinearBound, is_linearizable, split_implications
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Gate, Literal, Relation, find_needed_labels
from entail_logic.weights.constraints import BoundMatrix, ConstraintPasses, is_exclusion
from entail_logic.weights.ops import (
    MIN_WEIGHT,
    ArrayOps,
    FloatArray,
    IndexArray,
    Links,
    Values,
    multiply,
    replace_columns,
    subtract,
)

_MAX_PROPAGATION_ROUNDS = 4  # chains of more bounds than this are left to the projection stage
_MIN_CHANGE = 1e-6  # a smaller change of a probability does not count as a rise or a fall
_HARD_LOG_FACTOR = -100.0  # stands for a hard rule that can be switched off for a row


class SoftRuleUpdate:
    """The soft `rules`, beside the hard rules of `logic`.

    Attributes
    ----------
    columns : ndarray of int
        The indices, in `logic.labels`, of the labels that the update reads and may change.
    named_columns : ndarray of int
        The indices, in `columns`, of the labels that `rules` name.
    circuit : Evaluator
        The circuit over the named labels. Its first soft rules are `rules`.
    """

    def __init__(
        self, logic: Logic, rules: Sequence[Relation], compile_circuit: Callable[[Logic], Evaluator]
    ) -> None:
        self.rules = tuple(rules)
        hard = [part for rule in logic.relations if rule.hard for part in rule.parts]
        linear = Logic(tuple(filter(is_linearizable, hard)), logic.labels)
        implications, bounds = split_implications(linear)
        graph = ImplicationGraph(implications)
        named = {label for rule in rules for label in rule.labels}

        affected, self._bounds, self._round_count = _find_affected(graph, bounds, named)
        self.columns = np.flatnonzero([label in affected for label in logic.labels])
        self._labels = tuple(logic.labels[column] for column in self.columns)
        self._is_named = np.array([label in named for label in self._labels], bool)
        self.named_columns = np.flatnonzero(self._is_named)
        links = tuple(rule for rule in implications.relations if affected.issuperset(rule.labels))
        self._passes = ConstraintPasses(Logic(links, self._labels))

        named_labels = tuple(self._labels[column] for column in self.named_columns)
        joining_rules = _find_joining_rules(graph, hard, named_labels)
        self.circuit = compile_circuit(Logic((*rules, *joining_rules), named_labels))

    def apply(self, ops: CircuitOps, values: Values, is_absent: Values = None) -> Values:
        """Update `values`, which has the `columns`.

        `is_absent` is 1 where a label has no score, and `values` is 0 there. Such a label takes the
        value that suits each rule best.
        """
        updated = self._update_named_labels(ops, values, is_absent)
        updated = replace_columns(ops, values, len(self.columns), self.named_columns, updated)
        updated = self._propagate_implications(ops, values, updated)
        for _ in range(self._round_count):
            updated = self._propagate_bounds(ops, values, updated, is_absent)
            updated = self._propagate_implications(ops, values, updated)
        return updated

    def _update_named_labels(self, ops: CircuitOps, values: Values, is_absent: Values) -> Values:
        prior = ops.take(values, self.named_columns)
        odds = ops.odds(prior)
        stated = self.circuit.log_factors.copy()
        stated[len(self.rules) :] = _HARD_LOG_FACTOR
        without_soft_rules = np.where(np.arange(len(stated)) < len(self.rules), 0.0, stated)
        before, after = (
            ops.compute_marginals(self.circuit, odds, self._switch_off(ops, factors, is_absent))
            for factors in (without_soft_rules, stated)
        )
        if_true = prior, after, before
        true_weight = _scale_by_ratio(ops, *if_true)
        false_weight = _scale_by_ratio(ops, *(subtract(ops, 1.0, each) for each in if_true))
        return ops.divide(true_weight, ops.multiply_add(true_weight, 1.0, false_weight))

    def _switch_off(self, ops: ArrayOps, log_factors: FloatArray, is_absent: Values) -> Values:
        """Set a rule's log-factor to 0 in rows where a false absent label could violate it."""
        constants = ops.constant(log_factors)
        if is_absent is None:
            return constants
        columns = {label: column for column, label in enumerate(self._labels)}
        soft_rules = [rule for rule in self.circuit.logic.relations if not rule.hard]
        pairs = [
            (columns[label], index)
            for index, rule in enumerate(soft_rules)
            for label in find_needed_labels(rule)
        ]
        zeros = ops.constant(np.zeros(len(soft_rules)))
        is_off = ops.scatter_max(zeros, Links.from_pairs(pairs), is_absent)
        return multiply(ops, subtract(ops, 1.0, is_off), constants)

    def _propagate_implications(self, ops: ArrayOps, original: Values, updated: Values) -> Values:
        """Lower the descendants of labels that fell, and raise the ancestors of those that rose."""
        lowered = self._passes.propagate_min_downward(ops, ops.clip(updated, 0.0, original))
        raised = self._passes.propagate_max_upward(ops, ops.clip(updated, original, 1.0))
        return ops.clip(ops.multiply_add(subtract(ops, raised, original), 1.0, lowered), 0.0, 1.0)

    def _propagate_bounds(
        self, ops: ArrayOps, original: Values, updated: Values, is_absent: Values
    ) -> Values:
        """Restore each violated bound by scaling its other labels in proportion to their values.

        A label is not scaled if it is named or certain, or has already moved the other way.
        """
        bounds, positive, negative = self._bound_matrices
        excess = bounds.compute_excess(ops, updated)
        if is_absent is not None:
            excess = ops.scatter_add(excess, negative[0], is_absent, ops.constant(-negative[1]))
        excess = ops.clip(excess, 0.0, np.inf)

        def is_above_min_change(difference: Values) -> Values:
            return ops.clip(ops.multiply_add(difference, 1 / _MIN_CHANGE, -1.0), 0.0, 1.0)

        movable = multiply(ops, updated, ops.constant(1.0 - self._is_named))
        movable = multiply(ops, movable, is_above_min_change(subtract(ops, 1.0, updated)))
        rose = is_above_min_change(subtract(ops, updated, original))
        fell = is_above_min_change(subtract(ops, original, updated))
        can_fall = multiply(ops, movable, subtract(ops, 1.0, rose))
        can_rise = multiply(ops, movable, subtract(ops, 1.0, fell))

        mass = ops.constant(np.full(len(self._bounds), MIN_WEIGHT))
        for (links, magnitudes), values in ((positive, can_fall), (negative, can_rise)):
            mass = ops.scatter_add(mass, links, values, ops.constant(magnitudes))
        bound_rates = ops.divide(excess, mass)
        fall_rates, rise_rates = (
            ops.scatter_max(
                ops.constant(np.zeros(len(self._labels))),
                Links.from_pairs(np.column_stack([links.targets, links.sources])),
                bound_rates,
            )
            for links, _ in (positive, negative)
        )
        change = subtract(
            ops, multiply(ops, can_rise, rise_rates), multiply(ops, can_fall, fall_rates)
        )
        return ops.clip(ops.multiply_add(change, 1.0, updated), 0.0, 1.0)

    @cached_property
    def _bound_matrices(
        self,
    ) -> tuple[BoundMatrix, tuple[Links, FloatArray], tuple[Links, FloatArray]]:
        """The bounds, and the links and magnitudes of their positive and negative coefficients."""
        columns = {label: column for column, label in enumerate(self._labels)}
        bounds = BoundMatrix.from_bounds(self._bounds, columns)

        def select(mask: NDArray[np.bool_]) -> tuple[Links, FloatArray]:
            links = Links(bounds.links.sources[mask], bounds.links.targets[mask])
            return links, np.abs(bounds.coefficients[mask])

        return bounds, select(bounds.coefficients > 0), select(bounds.coefficients < 0)


def _scale_by_ratio(ops: ArrayOps, prior: Values, after: Values, before: Values) -> Values:
    """Compute prior * after / before. The offsets keep rounding errors near 0 out of the ratio."""
    numerator, denominator = (
        ops.multiply_add(values, 1.0, ops.tolerance) for values in (after, before)
    )
    return multiply(ops, prior, ops.divide(numerator, denominator))


def _find_affected(
    graph: ImplicationGraph, bounds: Sequence[LinearBound], named: set[str]
) -> tuple[set[str], list[LinearBound], int]:
    """Find the labels and bounds that a change of `named` reaches, and in how many rounds."""

    def add_relatives(labels: set[str]) -> set[str]:
        start = sparse.csr_array([[label in labels for label in graph.labels]])
        reached = compute_reachable(start, graph.parents)
        reached += compute_reachable(start, graph.parents.T.tocsr())
        return {graph.labels[column] for column in reached.indices}

    affected, reached_bounds, remaining = add_relatives(named), [], list(bounds)
    round_count = 0
    while round_count < _MAX_PROPAGATION_ROUNDS:
        new_bounds = [bound for bound in remaining if not affected.isdisjoint(bound.coefficients)]
        if not new_bounds:
            break
        remaining = [bound for bound in remaining if affected.isdisjoint(bound.coefficients)]
        reached_bounds += new_bounds
        affected |= add_relatives({label for bound in new_bounds for label in bound.coefficients})
        round_count += 1
    # Overlapping bounds can undo part of each other's correction, which a further round repairs.
    return affected, reached_bounds, round_count + (len(reached_bounds) > 1)


def _find_joining_rules(
    graph: ImplicationGraph, hard_rules: Sequence[Relation], labels: Sequence[str]
) -> Iterator[Relation]:
    """Yield the hard rules among `labels`, and the implications and exclusions that they inherit.

    A rule that needs a true label is yielded as soft, so that it can be switched off for a row.
    """
    columns = {label: column for column, label in enumerate(graph.labels)}
    label_columns: IndexArray = np.array([columns[label] for label in labels], np.intp)
    ancestors = compute_reachable(graph.parents[label_columns], graph.parents).tolil().rows
    named_descendants = defaultdict(set, {label: {label} for label in labels})
    named = set(labels)
    for label, ancestor_columns in zip(labels, ancestors, strict=True):
        for ancestor in (graph.labels[column] for column in ancestor_columns):
            named_descendants[ancestor].add(label)
            if ancestor in named and ancestor != label:
                yield Relation("implies", (Literal(label), Literal(ancestor)))
    for rule in hard_rules:
        if rule.kind == "implies" and all(literal.positive for literal in rule.literals):
            continue
        if named.issuperset(rule.labels):
            yield replace(rule, strength=0.5) if find_needed_labels(rule) else rule
        if not is_exclusion(rule):
            continue
        subtrees = [sorted(named_descendants[label]) for label in rule.labels]
        gates = [Gate(tuple(map(Literal, each)), 1, len(each)) for each in subtrees if each]
        if len(gates) > 1 and subtrees != [[label] for label in rule.labels]:
            at_most_one = Gate(tuple(range(len(gates))), 0, 1)
            yield Relation("broken", term=str(rule), gates=(*gates, at_most_one))
