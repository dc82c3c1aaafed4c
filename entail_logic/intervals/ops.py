"""Interval arithmetic as a backend of the pipeline's stages.

A value has shape (2, rows, columns): the lower ends, then the upper ends.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.intervals.marginals import MarginalBounds, bound_marginals
from entail_logic.logic.relations import Relation
from entail_logic.weights.constraints import ConstraintPasses
from entail_logic.weights.ops import (
    MIN_WEIGHT,
    NUMPY_OPS,
    ArrayOps,
    FloatArray,
    Links,
    NumpyOps,
    Values,
)

# No stage comes near these limits. They keep overestimated intervals finite, as inf * 0 is NaN.
_MIN_DIVISOR = 1e-200
_MAX_QUOTIENT = 1e100

_variants: WeakKeyDictionary[Evaluator, dict[bytes, Evaluator]] = WeakKeyDictionary()


class IntervalOps(NumpyOps):
    """`CircuitOps` on intervals. An operation that increases in every argument is inherited.

    Attributes
    ----------
    first_marginals : MarginalBounds or None
        The result of the first circuit query, which is that of the scoring circuit.
    """

    exp = staticmethod(np.exp)

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self.first_marginals: MarginalBounds | None = None

    def constant(self, numbers: FloatArray) -> Values:
        return np.array([[numbers], [numbers]])

    def parameter(self, name: str, numbers: FloatArray) -> Values:
        return self.constant(numbers)

    def join(self, parts: Sequence[Values]) -> Values:
        return np.array([NUMPY_OPS.join([part[end] for part in parts]) for end in (0, 1)])

    @staticmethod
    def multiply_add(a: Values, b: Values, c: Values) -> Values:
        products = np.concatenate([a * b, a[::-1] * b])
        return np.array([products.min(axis=0), products.max(axis=0)]) + c

    @staticmethod
    def divide(a: Values, b: Values) -> Values:  # type: ignore[override]
        """Divide by intervals that enclose positive numbers."""
        divisors = np.maximum(b, _MIN_DIVISOR)
        with np.errstate(over="ignore"):
            ends = [(a[0] / divisors).min(axis=0), (a[1] / divisors).max(axis=0)]
        return np.clip(ends, -_MAX_QUOTIENT, _MAX_QUOTIENT)

    def replace_zeros(self, values: Values, otherwise: Values) -> Values:
        """Replace zeros in intervals of nonnegative numbers."""
        low, high = values
        return np.array(
            [
                np.where(high == 0, otherwise[0], low),
                np.where(low == 0, np.maximum(high, otherwise[1]), high),
            ]
        )

    def scatter_add(self, into: Values, links: Links, values: Values, weights: Values) -> Values:
        weights = weights[0] if np.ndim(weights) else weights  # a constant has equal ends
        ends = []
        for end in (0, 1):
            total = NUMPY_OPS.scatter_add(into[end], links, values[end], np.maximum(weights, 0))
            ends.append(
                NUMPY_OPS.scatter_add(total, links, values[1 - end], np.minimum(weights, 0))
            )
        return np.array(ends)

    def scatter_max(self, into: Values, links: Links, values: Values) -> Values:
        return np.array([NUMPY_OPS.scatter_max(into[end], links, values[end]) for end in (0, 1)])

    def scatter_min(self, into: Values, links: Links, values: Values) -> Values:
        return np.array([NUMPY_OPS.scatter_min(into[end], links, values[end]) for end in (0, 1)])

    def apply_given(self, values: Values, given: FloatArray) -> Values:
        return np.where(np.isnan(given), values, given)

    def compute_marginals(
        self,
        circuit: Evaluator,
        odds: Values,
        log_factors: Values = None,
        given: FloatArray | None = None,
    ) -> Values:
        """Bound the marginals. `log_factors` must be a constant."""
        if log_factors is not None:
            circuit = _apply_log_factors(circuit, log_factors[0, 0])
        box = build_log_odds_box(circuit, odds, given)
        result = bound_marginals(circuit, box, self._threads)
        self.first_marginals = self.first_marginals or result
        return result.bounds

    def compute_mpe(
        self, circuit: Evaluator, odds: Values, log_factors: Values = None, given: Values = None
    ) -> Values:
        raise TypeError("An interval has no single most probable set. See intervals.decisions.")


class IntervalPasses(ConstraintPasses):
    """The same passes, with tighter bounds for those that read a value more than once.

    Plain interval arithmetic treats each read as independent, which doubles the width in each pass.
    """

    def _scale_down_exclusions(self, ops: ArrayOps, values: Values) -> Values:
        quotients, links = self._divide_by_set_sums(ops, self._exclusions, values, 1.0, np.inf)
        return self.propagate_min_downward(ops, ops.scatter_min(values, links, quotients))

    def _scale_up_partitions(self, ops: ArrayOps, values: Values) -> Values:
        sums, to_members = self._sum_sets(ops, self._partitions, values)
        ones = ops.constant(np.ones(values.shape[-1]))
        divisors = ops.scatter_min(ones, to_members, ops.clip(sums, MIN_WEIGHT, 1.0))
        to_children = Links.from_pairs(self.upward_pairs[:, ::-1])
        inherited = ops.scatter_min(ones, to_children, self.propagate_min_downward(ops, divisors))
        quotients, links = self._divide_by_set_sums(ops, self._partitions, values, MIN_WEIGHT, 1.0)
        scaled = ops.scatter_max(ops.divide(values, inherited), links, quotients)
        return self.propagate_max_upward(ops, ops.clip(scaled, 0.0, 1.0))

    def _move_towards_anchor(
        self, ops: ArrayOps, test: Any, values: Values, anchor: Values
    ) -> Values:
        """The result is a convex combination of `values` and `anchor`, so it lies between them."""
        moved = super()._move_towards_anchor(ops, test, values, anchor)
        return moved.clip(np.minimum(values[0], anchor[0]), np.maximum(values[1], anchor[1]))

    def _divide_by_set_sums(
        self, ops: ArrayOps, rules: Sequence[Relation], values: Values, low: float, high: float
    ) -> tuple[Values, Links]:
        """Bound value / clip(sum, low, high) for each member of each set, with links to the labels.

        The quotient increases in the member's value, and decreases in the sum of the other members.
        """
        values = values.clip(0, 1)
        sums, to_members = self._sum_sets(ops, rules, values)
        members = values[..., to_members.targets]
        other_sums = sums[..., to_members.sources] - members
        quotients = members / np.clip(members + other_sums[::-1], low, high)
        return quotients, Links(np.arange(len(to_members.targets)), to_members.targets)


def build_log_odds_box(
    circuit: Evaluator, odds: FloatArray, given: FloatArray | None
) -> FloatArray:
    """Convert bounds on odds to log-odds, with a value that outweighs them for each given label."""
    box = np.log(odds)
    if given is not None:
        evidence = circuit.get_dominant_log_odds(np.abs(box).max(axis=0))[:, None]
        np.copyto(box[..., : given.shape[1]], evidence * (2 * given - 1), where=~np.isnan(given))
    return box


def _apply_log_factors(circuit: Evaluator, log_factors: FloatArray) -> Evaluator:
    """Return the circuit with these soft rules' factors, compiled without the rules of factor 1.

    A factor that rounds to 0 makes its rule hard. Both changes let more closed forms apply.
    """
    cache, key = _variants.setdefault(circuit, {}), log_factors.tobytes()
    if key not in cache:
        strengths = iter((-np.expm1(log_factors)).tolist())
        rules = [
            rule if rule.hard else replace(rule, strength=next(strengths))
            for rule in circuit.logic.relations
        ]
        logic = replace(circuit.logic, relations=tuple(r for r in rules if r.strength > 0))
        cache[key] = Evaluator.from_logic(logic, circuit.limits)
    return cache[key]
