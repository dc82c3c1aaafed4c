"""Hard rules as linear bounds, which every valid label set meets.

A gate over literals bounds their sum. Nested gates are expanded first, as in a conversion to
conjunctive normal form, so a condition made of and, or and not gives one bound for each clause.
"""

from collections import Counter
from itertools import product
from math import lcm, prod
from typing import NamedTuple

from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Condition, Literal, Relation, format_with_source
from entail_logic.utils.errors import LimitError

MAX_BOUNDS_PER_RULE = 10_000


class LinearBound(NamedTuple):
    """The sum of each label's value times its coefficient is at most `limit`."""

    coefficients: dict[str, int]
    limit: int


class _Threshold(NamedTuple):
    """The weights of the true literals sum to at least `minimum`."""

    weights: dict[Literal, int]
    minimum: int


class _ExpansionLimitError(Exception):
    pass


_UNSATISFIABLE = _Threshold({}, 1)


def split_implications(logic: Logic) -> tuple[Logic, list[LinearBound]]:
    """Split the hard rules into implications between labels, however written, and other bounds."""
    implications, other_bounds = [], {}
    for rule in filter(lambda rule: rule.hard, logic.relations):
        if rule.kind == "implies" and rule.literals[0].positive and rule.literals[1].positive:
            implications.append(rule)
            continue
        for bound in to_linear_bounds(rule):
            by_coefficient = {value: Literal(label) for label, value in bound.coefficients.items()}
            if (len(bound.coefficients), set(by_coefficient), bound.limit) == (2, {1, -1}, 0):
                implications.append(Relation("implies", (by_coefficient[1], by_coefficient[-1])))
            else:
                other_bounds[frozenset(bound.coefficients.items()), bound.limit] = bound
    return Logic(tuple(implications), logic.labels), list(other_bounds.values())


def to_linear_bounds(rule: Relation) -> list[LinearBound]:
    """Convert a hard rule to its linear bounds, except those that all of [0, 1] meets.

    >>> import entail_logic as el
    >>> to_linear_bounds(el.implies("cat", "animal").relations[0])
    [LinearBound(coefficients={'cat': 1, 'animal': -1}, limit=0)]
    """
    try:
        conditions = (part.condition for part in rule.parts)
        thresholds = [t for gates in conditions for t in _expand(gates, len(gates) - 1, True)]
    except _ExpansionLimitError:
        raise LimitError(
            f"{format_with_source(rule)} is too intricate to reconcile: it expands to more than "
            f"{MAX_BOUNDS_PER_RULE:,} linear bounds. Split it into simpler rules, or use correct."
        ) from None
    return [
        bound
        for bound in map(_to_bound, thresholds)
        if sum(max(coefficient, 0) for coefficient in bound.coefficients.values()) > bound.limit
    ]


def is_linearizable(rule: Relation) -> bool:
    """Whether `to_linear_bounds` can list the bounds of this rule."""
    try:
        if len(rule.gates) > 1:
            _expand(rule.gates, len(rule.gates) - 1, True)
    except _ExpansionLimitError:
        return False
    return True


def _to_bound(threshold: _Threshold) -> LinearBound:
    coefficients: Counter[str] = Counter()
    limit = -threshold.minimum
    for (label, positive), weight in threshold.weights.items():
        coefficients[label] += -weight if positive else weight
        limit += 0 if positive else weight
    return LinearBound({label: value for label, value in coefficients.items() if value}, limit)


def _expand(gates: Condition, node: Literal | int, value: bool) -> list[_Threshold]:
    """List the thresholds that hold whenever a literal or a gate has this value."""
    if isinstance(node, Literal):
        return [_Threshold({node if value else ~node: 1}, 1)]
    inputs, low, high = gates[node]

    def expand_count(count: int, input_value: bool) -> list[_Threshold]:
        """At least `count` inputs have `input_value`."""
        if not 0 < count <= len(inputs):
            return [] if count <= 0 else [_UNSATISFIABLE]
        return _expand_at_least(count, [_expand(gates, each, input_value) for each in inputs])

    if value:
        return expand_count(low, True) + expand_count(len(inputs) - high, False)
    too_many, too_few = expand_count(high + 1, True), expand_count(len(inputs) - low + 1, False)
    return _expand_at_least(1, [too_many, too_few])


def _expand_at_least(count: int, conjunctions: list[list[_Threshold]]) -> list[_Threshold]:
    """List the thresholds that hold whenever `count` of the conjunctions do."""
    count -= sum(not conjunction for conjunction in conjunctions)  # an empty one is always true
    conjunctions = [each for each in conjunctions if each and all(t.weights for t in each)]
    if not 0 < count <= len(conjunctions):
        return [] if count <= 0 else [_UNSATISFIABLE]
    if count == len(conjunctions):
        return [threshold for conjunction in conjunctions for threshold in conjunction]
    if prod(map(len, conjunctions)) > MAX_BOUNDS_PER_RULE:
        raise _ExpansionLimitError
    return [_sum_thresholds(selection, count) for selection in product(*conjunctions)]


def _sum_thresholds(thresholds: tuple[_Threshold, ...], count: int) -> _Threshold:
    """Scale the thresholds to a common minimum, so that each one met adds that much to the sum."""
    common_minimum = lcm(*(threshold.minimum for threshold in thresholds))
    weights: Counter[Literal] = Counter()
    for threshold in thresholds:
        for literal, weight in threshold.weights.items():
            weights[literal] += weight * common_minimum // threshold.minimum
    minimum = count * common_minimum
    return _Threshold({item: min(weight, minimum) for item, weight in weights.items()}, minimum)
