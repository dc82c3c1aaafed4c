"""The decide stage without a circuit: the best valid label set, for rule sets of any size.

A decision maximizes the sum of its labels' margins, minus a penalty for each violated soft rule.
The rules are encoded once as linear constraints, and each row meets only those near its conflicts.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from entail_logic.backends.label_search import LabelSearch
from entail_logic.data.scores import add_zero_cells
from entail_logic.logic.relations import Gate, Literal, Relation
from entail_logic.utils.limits import Limits
from entail_logic.weights.model import Weights
from entail_logic.weights.ops import FloatArray

MIN_BINDING_STRENGTH = 0.999  # a decision violates a stronger soft rule only if it cannot avoid it
_PENALTY_PER_ODDS = 0.01  # a weaker rule costs this margin for each unit of its strength's odds


def get_thresholds(weights: Weights, labels: Sequence[str]) -> FloatArray:
    """Return each label's decision threshold. The default is 0.5."""
    return np.array([weights.thresholds.get(label, 0.5) for label in labels], float)


def compute_penalties(strengths: FloatArray, max_gain: float) -> FloatArray:
    """Compute what a violation of each soft rule costs a decision.

    The cost rises with the strength. From MIN_BINDING_STRENGTH it exceeds `max_gain`, the most that
    any change of labels can gain.
    """
    weak_penalties = _PENALTY_PER_ODDS * strengths / (1 - strengths)
    binding_penalties = (max_gain + 10) * np.log1p(-strengths) / np.log1p(-MIN_BINDING_STRENGTH)
    return np.where(strengths >= MIN_BINDING_STRENGTH, binding_penalties, weak_penalties)


class DecisionSolver:
    """Finds the best label sets under `rules`, whose soft ones cost `penalties` to violate.

    `absent_margins` holds each label's margin in rows where it has no score, and is negative.
    """

    def __init__(
        self,
        labels: Sequence[str],
        rules: Sequence[Relation],
        penalties: FloatArray,
        absent_margins: FloatArray,
        limits: Limits,
    ) -> None:
        encoder, soft_penalties = _ConstraintEncoder(labels), iter(penalties)
        for rule in (part for whole in rules for part in whole.parts):
            encoder.add_rule(rule, None if rule.hard else next(soft_penalties))
        margins = np.concatenate([absent_margins, np.negative(encoder.auxiliary_costs)])
        self._search = LabelSearch(*encoder.build_constraints(), margins, limits.seconds)

    def solve(
        self, margins: FloatArray | sparse.csr_array, signs: sparse.csr_array | None
    ) -> sparse.csr_array:
        """Return the best label set of each row, as a boolean matrix of shape (rows, labels).

        `signs` is 1 for a label given as true and -1 for one given as false.
        """
        if isinstance(margins, np.ndarray):
            row_count, label_count = margins.shape
            columns = np.tile(np.arange(label_count), row_count)
            offsets = label_count * np.arange(row_count + 1)
            margins = sparse.csr_array((margins.ravel(), columns, offsets), margins.shape)
        if signs is not None:
            margins = add_zero_cells(margins + signs.astype(float) * np.inf, margins)
        return self._search.solve(margins)


class _Expression(NamedTuple):
    """`constant` plus the sum of each 0/1 variable times its coefficient."""

    coefficients: dict[int, int]
    constant: int = 0


class _ConstraintEncoder:
    """Encodes rules exactly, as constraints `matrix @ x <= upper_bounds` on 0/1 variables.

    The variables are the labels, then indicators for inner gates and for violated soft rules.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self._columns = {label: column for column, label in enumerate(labels)}
        self.auxiliary_costs: list[float] = []
        self._constraints: list[dict[int, int]] = []
        self._upper_bounds: list[int] = []

    def add_rule(self, rule: Relation, penalty: float | None) -> None:
        """Add a hard rule, or a soft rule whose violation costs `penalty`."""
        outputs: list[_Expression] = []
        *inner_gates, root = rule.condition
        for gate in inner_gates:
            total, size = self._sum_inputs(gate, outputs), len(gate.inputs)
            reaches_low = self._indicate_at_least(total, size, gate.low)
            exceeds_high = self._indicate_at_least(total, size, gate.high + 1)
            outputs.append(_combine((1, reaches_low), (-1, exceeds_high)))
        total, size = self._sum_inputs(root, outputs), len(root.inputs)
        violated = _Expression({}) if penalty is None else self._add_variable(penalty)
        if root.low > 0:
            self._add_constraint(_combine((-1, total), (-root.low, violated)), -root.low)
        if root.high < size:
            self._add_constraint(_combine((1, total), (root.high - size, violated)), root.high)

    def build_constraints(self) -> tuple[sparse.csr_array, FloatArray]:
        """Return the matrix and the upper bounds."""
        count = len(self._constraints)
        matrix = sparse.csr_array(
            (
                np.array([value for each in self._constraints for value in each.values()], float),
                np.array([variable for each in self._constraints for variable in each], np.int64),
                np.cumsum([0, *map(len, self._constraints)]),
            ),
            (count, len(self._columns) + len(self.auxiliary_costs)),
        )
        return matrix, np.array(self._upper_bounds, float)

    def _sum_inputs(self, gate: Gate, outputs: Sequence[_Expression]) -> _Expression:
        def encode(item: Literal | int) -> _Expression:
            if isinstance(item, int):
                return outputs[item]
            column = self._columns[item.label]
            return _Expression({column: 1}) if item.positive else _Expression({column: -1}, 1)

        return _combine(*((1, encode(item)) for item in gate.inputs))

    def _indicate_at_least(self, total: _Expression, size: int, count: int) -> _Expression:
        """Return an expression that is 1 if `total`, a sum of `size` bits, is at least `count`."""
        if not 0 < count <= size:
            return _Expression({}, int(count <= 0))
        indicator = self._add_variable(0.0)
        self._add_constraint(_combine((-1, total), (count, indicator)), 0)
        self._add_constraint(_combine((1, total), (count - size - 1, indicator)), count - 1)
        return indicator

    def _add_variable(self, cost: float) -> _Expression:
        self.auxiliary_costs.append(cost)
        return _Expression({len(self._columns) + len(self.auxiliary_costs) - 1: 1})

    def _add_constraint(self, expression: _Expression, upper_bound: int) -> None:
        self._constraints.append({v: c for v, c in expression.coefficients.items() if c})
        self._upper_bounds.append(upper_bound - expression.constant)


def _combine(*terms: tuple[int, _Expression]) -> _Expression:
    """Compute the linear combination of (factor, expression) terms."""
    coefficients: dict[int, int] = defaultdict(int)
    for factor, expression in terms:
        for variable, coefficient in expression.coefficients.items():
            coefficients[variable] += factor * coefficient
    return _Expression(coefficients, sum(factor * each.constant for factor, each in terms))
