"""Enforcing hard rules on probabilities in a fixed number of passes, which suits every backend.

Implications, exclusions and "a parent needs one of its children" each have a pass. In a connected
group with any other hard rule, the values then move towards a feasible anchor, such as the
circuit's marginals, just far enough to meet every linear bound.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import rustworkx
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from entail_logic.logic.implications import ImplicationGraph, compute_reachable
from entail_logic.logic.linear import LinearBound, is_linearizable, to_linear_bounds
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Gate, Literal, Relation
from entail_logic.weights.ops import (
    MIN_WEIGHT,
    NUMPY_OPS,
    ArrayOps,
    FloatArray,
    IndexArray,
    Links,
    Values,
    multiply,
    subtract,
)


class BoundMatrix(NamedTuple):
    """Linear bounds, as links from label columns to bound indices."""

    links: Links
    coefficients: FloatArray
    limits: FloatArray

    @staticmethod
    def from_bounds(bounds: Sequence[LinearBound], columns: Mapping[str, int]) -> BoundMatrix:
        entries = [
            (columns[label], index, coefficient)
            for index, bound in enumerate(bounds)
            for label, coefficient in bound.coefficients.items()
        ]
        limits = np.array([bound.limit for bound in bounds], float)
        return BoundMatrix(*Links.from_weighted_pairs(entries), limits)

    def compute_excess(self, ops: ArrayOps, values: Values) -> Values:
        """Compute each bound's sum minus its limit, which is positive where it is violated."""
        start = ops.constant(-self.limits)
        return ops.scatter_add(start, self.links, values, ops.constant(self.coefficients))


class _RatioTest(NamedTuple):
    """The bounds of the groups in which the passes do not guarantee feasibility."""

    bounds: BoundMatrix
    bound_to_group: Links
    label_groups: IndexArray
    min_steps: FloatArray  # 1 for a group with a rule that has too many linear bounds to list


class ConstraintPasses:
    """The hard rules of `logic`, as passes over batches with a column for each of its labels."""

    def __init__(self, logic: Logic) -> None:
        self._logic = logic
        self._columns = {label: column for column, label in enumerate(logic.labels)}
        hard = [part for rule in logic.relations if rule.hard for part in rule.parts]
        self._implications = [rule for rule in hard if _is_implication(rule)]
        self._other_rules = [rule for rule in hard if not _is_implication(rule)]
        self._exclusions = [rule for rule in self._other_rules if is_exclusion(rule)]
        self._partitions = [rule for rule in self._exclusions if rule.condition[0].low == 1]
        self._families = [family for rule in self._other_rules if (family := _get_family(rule))]

    @cached_property
    def upward_pairs(self) -> IndexArray:
        """(child, parent) pairs, ordered so that raising each parent in turn meets them all."""
        graph = rustworkx.PyDiGraph(multigraph=False)
        graph.add_nodes_from(range(len(self._columns)))
        for child, parent in (rule.literals for rule in self._implications):
            graph.add_edge(self._columns[child.label], self._columns[parent.label], None)
        pairs = []
        # The components come in post-order: parents before their children.
        for first, *rest in reversed(rustworkx.strongly_connected_components(graph)):
            pairs += [(label, first) for label in rest] + [(first, label) for label in rest]
            for label in (first, *rest):
                pairs += [(label, parent) for parent in graph.successor_indices(label)]
        return np.array(pairs, np.intp).reshape(-1, 2)

    def propagate_max_upward(self, ops: ArrayOps, values: Values) -> Values:
        """Set each label to the maximum of itself and its descendants."""
        for links in self._upward_levels:
            values = ops.scatter_max(values, links, values)
        return values

    def propagate_min_downward(self, ops: ArrayOps, values: Values) -> Values:
        """Set each label to the minimum of itself and its ancestors."""
        for links in self._downward_levels:
            values = ops.scatter_min(values, links, values)
        return values

    def enforce(self, ops: ArrayOps, values: Values, anchor: Values) -> Values:
        """Make `values` meet the linear bounds of every hard rule. Feasible values do not move.

        `anchor` must meet those bounds.
        """
        values = self._apply_forced_labels(ops, values)
        if self._implications:
            half_max = multiply(ops, self.propagate_max_upward(ops, values), 0.5)
            values = ops.multiply_add(self.propagate_min_downward(ops, values), 0.5, half_max)
        if self._exclusions:
            values = self._scale_down_exclusions(ops, values)
        if self._families:
            values = self._limit_parents(ops, values)
        if self._partitions:
            values = self._scale_up_partitions(ops, values)
        if self._ratio_test is not None:
            values = self._apply_forced_labels(ops, values)
            values = self._move_towards_anchor(ops, self._ratio_test, values, anchor)
        return values

    @cached_property
    def _upward_levels(self) -> list[Links]:
        return _group_into_levels(self.upward_pairs)

    @cached_property
    def _downward_levels(self) -> list[Links]:
        return _group_into_levels(self.upward_pairs[::-1, ::-1])

    def _apply_forced_labels(self, ops: ArrayOps, values: Values) -> Values:
        """Set the labels that rules on a single label force. Else the whole group would move."""
        lows, highs = self._label_ranges
        if not lows.any() and highs.all():
            return values
        return ops.clip(values, ops.constant(lows), ops.constant(highs))

    @cached_property
    def _label_ranges(self) -> tuple[FloatArray, FloatArray]:
        lows, highs = np.zeros((1, len(self._columns))), np.ones((1, len(self._columns)))
        for rule in (rule for rule in self._other_rules if len(rule.labels) == 1):
            for coefficients, _ in to_linear_bounds(rule):
                for label, coefficient in coefficients.items():
                    if coefficient > 0:
                        highs[0, self._columns[label]] = 0
                    else:
                        lows[0, self._columns[label]] = 1
        if lows.any():
            lows = self.propagate_max_upward(NUMPY_OPS, lows)
            for rule in self._exclusions:
                members = [self._columns[label] for label in rule.labels]
                if lows[0, members].any():
                    highs[0, members] = lows[0, members]
        if not highs.all():
            highs = self.propagate_min_downward(NUMPY_OPS, highs)
        return lows[0], highs[0]

    def _sum_sets(
        self, ops: ArrayOps, rules: Sequence[Relation], values: Values
    ) -> tuple[Values, Links]:
        """Sum the labels of each rule. Also returns the links from those sums to the labels."""
        members = np.array(
            [
                (self._columns[label], index)
                for index, rule in enumerate(rules)
                for label in rule.labels
            ]
        )
        zeros = ops.constant(np.zeros(len(rules)))
        sums = ops.scatter_add(zeros, Links.from_pairs(members), values, 1.0)
        return sums, Links.from_pairs(members[:, ::-1])

    def _scale_down_exclusions(self, ops: ArrayOps, values: Values) -> Values:
        """Scale each exclusive set whose sum exceeds 1 down to that sum."""
        sums, to_members = self._sum_sets(ops, self._exclusions, values)
        divisors = ops.scatter_max(ops.constant(np.ones(len(self._columns))), to_members, sums)
        return self.propagate_min_downward(ops, ops.divide(values, divisors))

    def _limit_parents(self, ops: ArrayOps, values: Values) -> Values:
        """Limit each parent that needs a child to the sum of its children, from the leaves up."""
        children = {self._columns[parent]: members for parent, members in self._families}
        last_level = {
            column: level
            for level, links in enumerate(self._upward_levels)
            for column in links.targets
        }
        levels = defaultdict(list)
        for parent in children:
            levels[last_level.get(parent, 0)].append(parent)
        for _, parents in sorted(levels.items()):
            pairs = [
                (self._columns[child], index)
                for index, parent in enumerate(parents)
                for child in children[parent]
            ]
            zeros = ops.constant(np.zeros(len(parents)))
            sums = ops.scatter_add(zeros, Links.from_pairs(pairs), values, 1.0)
            values = ops.scatter_min(values, Links.from_pairs(list(enumerate(parents))), sums)
        return values

    def _scale_up_partitions(self, ops: ArrayOps, values: Values) -> Values:
        """Scale each `exactly_one` set up to a sum of 1, with the descendants of its members."""
        sums, to_members = self._sum_sets(ops, self._partitions, values)
        ones = ops.constant(np.ones(len(self._columns)))
        divisors = ops.scatter_min(ones, to_members, ops.clip(sums, MIN_WEIGHT, 1.0))
        scaled = ops.divide(values, self.propagate_min_downward(ops, divisors))
        return self.propagate_max_upward(ops, ops.clip(scaled, 0.0, 1.0))

    def _move_towards_anchor(
        self, ops: ArrayOps, test: _RatioTest, values: Values, anchor: Values
    ) -> Values:
        """Take, in each group, the shortest step towards `anchor` that meets all its bounds."""
        excess = test.bounds.compute_excess(ops, values)
        distance = subtract(ops, excess, test.bounds.compute_excess(ops, anchor))
        is_violated = ops.clip(ops.multiply_add(excess, 1 / ops.tolerance, -1.0), 0.0, 1.0)
        bound_steps = ops.divide(excess, ops.clip(distance, ops.tolerance, np.inf))
        bound_steps = multiply(ops, bound_steps, is_violated)
        group_steps = ops.scatter_max(
            ops.constant(test.min_steps), test.bound_to_group, bound_steps
        )
        steps = ops.take(ops.clip(group_steps, 0.0, 1.0), test.label_groups)
        moved = ops.multiply_add(subtract(ops, anchor, values), steps, values)
        # Rounding must not lift a child above its parent.
        return self.propagate_max_upward(ops, ops.clip(moved, 0.0, 1.0))

    @cached_property
    def _ratio_test(self) -> _RatioTest | None:
        unenforced = [rule for rule in self._find_unenforced_rules() if rule.labels]
        if not unenforced:
            return None
        # Group 0 holds all the labels that need no test.
        tested = dict.fromkeys(map(self._get_component, unenforced))
        groups = {component: group for group, component in enumerate(tested, 1)}
        bounds: list[LinearBound] = []
        bound_groups: list[int] = []
        min_steps = np.zeros(len(groups) + 1)
        for rule in self._other_rules:
            if not rule.labels or (group := groups.get(self._get_component(rule))) is None:
                continue
            if is_linearizable(rule):
                rule_bounds = to_linear_bounds(rule)
                bounds += rule_bounds
                bound_groups += [group] * len(rule_bounds)
            else:
                min_steps[group] = 1
        return _RatioTest(
            BoundMatrix.from_bounds(bounds, self._columns),
            Links.from_pairs(list(enumerate(bound_groups))),
            np.array([groups.get(component, 0) for component in self._components], np.intp),
            min_steps,
        )

    def _get_component(self, rule: Relation) -> int:
        return self._components[self._columns[rule.labels[0]]]

    @cached_property
    def _components(self) -> list[int]:
        """The connected component of each label under the hard rules."""
        edges = [
            (self._columns[labels[0]], self._columns[label])
            for labels in (rule.labels for rule in (*self._implications, *self._other_rules))
            for label in labels
        ]
        shape = (len(self._columns), len(self._columns))
        graph = sparse.coo_array((np.ones(len(edges)), np.transpose(edges)), shape)
        return list(map(int, connected_components(graph, directed=False)[1]))

    def _find_unenforced_rules(self) -> list[Relation]:
        """Find the hard rules that the passes alone do not guarantee.

        One is an exclusion between two ancestors of a label, which makes that label impossible.
        Another is a parent's need for one of some labels, unless those are exactly its children.
        A third is an `exactly_one` whose scaling up could violate another exclusion.
        """
        if not self._other_rules:
            return []
        to_children = ImplicationGraph(self._logic).parents.T.tocsr()
        children = to_children.tolil().rows
        descendants = compute_reachable(to_children, to_children).tolil().rows
        exclusion_counts = Counter(map(self._get_component, self._exclusions))

        def is_enforced(rule: Relation) -> bool:
            if family := _get_family(rule):
                parent = self._columns[family[0]]
                is_complete = {self._columns[child] for child in family[1]} == {*children[parent]}
                return is_complete and parent not in descendants[parent]
            if not is_exclusion(rule):
                return False
            if rule.condition[0].low == 1 and exclusion_counts[self._get_component(rule)] > 1:
                return False
            members = [self._columns[label] for label in rule.labels]
            subtrees = [{member, *descendants[member]} for member in members]
            return sum(map(len, subtrees)) == len(set().union(*subtrees))

        return [rule for rule in self._other_rules if not is_enforced(rule)]


def is_exclusion(rule: Relation) -> bool:
    """Whether the rule allows at most one, or exactly one, of some positive labels."""
    match rule.condition:
        case (Gate(inputs, 0 | 1, 1),):
            return bool(inputs) and all(isinstance(i, Literal) and i.positive for i in inputs)
    return False


def _is_implication(rule: Relation) -> bool:
    return rule.kind == "implies" and all(literal.positive for literal in rule.literals)


def _get_family(rule: Relation) -> tuple[str, list[str]] | None:
    """Return (parent, children) if the rule says that the parent needs one of the children."""
    if rule.kind not in ("never", "at_least_one") or len(rule.if_labels) != 1:
        return None
    parent = rule.if_labels[0]
    return parent, [label for label, _ in rule.literals if label != parent]


def _group_into_levels(pairs: IndexArray) -> list[Links]:
    """Group ordered (source, target) pairs so that no level reads a column that it writes."""
    ready_level, levels = defaultdict[int, int](int), defaultdict(list)
    for source, target in pairs.tolist():
        levels[ready_level[source]].append((source, target))
        ready_level[target] = max(ready_level[target], ready_level[source] + 1)
    return [Links.from_pairs(levels[level]) for level in sorted(levels)]
