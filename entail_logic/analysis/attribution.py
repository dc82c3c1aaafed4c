"""Attribution of the change in one label's probability to the rules. The contributions add up.

In a circuit, the hard rules act first. In each label set they leave a label free or force it. With
calibrated probability q, the label gains 1 - q where it is forced true, and loses q where it is
forced false. The soft rules' log-factors are then scaled from 0 to their values together, and each
rule receives the change that it causes on that path (integrated gradients).
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.intervals.decomposition import find_label_components, get_label_columns
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Condition, Gate, Leak, Literal, Relation
from entail_logic.weights.ops import FloatArray, NumpyOps

type Contributions = dict[Relation | Leak, float]

_TILT_LOG_ODDS = 1e5  # outweighs all of a row's scores together
_GIVEN_LOG_ODDS = 1e7  # outweighs a tilt, and still leaves the log total its precision
_QUADRATURE_NODES = 24
_SLACK_TOLERANCE = 1e-6  # a linear bound with less slack is active


class NumpyCircuitOps(NumpyOps):
    """`CircuitOps` on arrays, which run single stages of the pipeline for analysis.

    `log_factors` must be equal in all rows. With `is_enabled`, a mask over a circuit's first soft
    rules, the other ones among those have no effect.
    """

    exp = staticmethod(np.exp)

    def __init__(self, is_enabled: Sequence[bool] | NDArray[np.bool_] = ()) -> None:
        self._disabled_rules = np.flatnonzero(np.logical_not(is_enabled))

    def apply_given(self, values: FloatArray, given: FloatArray) -> FloatArray:
        return np.where(np.isnan(given), values, given)

    def compute_marginals(
        self,
        circuit: Evaluator,
        odds: FloatArray,
        log_factors: FloatArray | None = None,
        given: FloatArray | None = None,
    ) -> FloatArray:
        factors = (circuit.log_factors if log_factors is None else log_factors[0]).copy()
        factors[self._disabled_rules] = 0
        return circuit.compute_marginals(self.to_log_odds(odds, given), factors).marginals

    def compute_mpe(
        self,
        circuit: Evaluator,
        odds: FloatArray,
        log_factors: FloatArray | None = None,
        given: FloatArray | None = None,
    ) -> FloatArray:
        factors = None if log_factors is None else log_factors[0]
        return circuit.compute_mpe(self.to_log_odds(odds, given), factors).labels.astype(float)

    def to_log_odds(self, odds: FloatArray, given: FloatArray | None) -> FloatArray:
        """Return the circuit's inputs, conditioned on `given`."""
        log_odds = np.log(odds)
        if given is not None:
            evidence = _GIVEN_LOG_ODDS * (2 * given - 1)
            np.copyto(log_odds[:, : given.shape[1]], evidence, where=~np.isnan(given))
        return log_odds


def attribute_marginal(circuit: Evaluator, log_odds: FloatArray, label: str) -> Contributions:
    """Split the change from one row's `log_odds` to the circuit's marginal of `label`."""
    contributions = defaultdict(float, _attribute_to_hard_rules(circuit, log_odds, label))
    if soft_rules := [rule for rule in circuit.logic.relations if not rule.hard]:
        integrals = _integrate_gradients(circuit, log_odds, circuit.logic.labels.index(label))
        for rule, integral in zip(soft_rules, integrals, strict=True):
            contributions[rule] += integral
    return dict(contributions)


def attribute_projection(
    logic: Logic, before: Mapping[str, float], after: Mapping[str, float], label: str
) -> Contributions:
    """Split a change that enforced the hard rules among those whose bounds on `label` are active.

    Each rule's weight is the total change of its other labels.
    """
    change, slacks = after[label] - before[label], dict[Relation | Leak, float]()
    for rule, condition in _iterate_hard_conditions(logic, label, has_leaks=False):
        gate, slack = condition[0], 1.0
        if _is_linear(condition):
            total = _sum_literals(gate, after)
            is_lower_bound = Literal(label, change > 0) in gate.inputs
            if gate.low <= 0 if is_lower_bound else gate.high >= len(gate.inputs):
                continue  # this rule can only move the label in the other direction
            slack = total - gate.low if is_lower_bound else gate.high - total
        slacks[rule] = min(slack, slacks.get(rule, np.inf))
    min_slack = min(slacks.values(), default=np.inf)
    causes = [rule for rule, slack in slacks.items() if slack <= min_slack + _SLACK_TOLERANCE]
    if min_slack > _SLACK_TOLERANCE and abs(change) > _SLACK_TOLERANCE:
        # The label moved with its whole group, to satisfy a rule on other labels.
        connected = find_connected_rules(logic, label)
        hard_rules = [rule for rule in connected if rule.hard]
        causes = (
            [rule for rule in hard_rules if _is_violated(rule, before)]
            or causes
            or [rule for rule in hard_rules if label in rule.labels]
        )
    weights = [
        sum(abs(after[name] - before[name]) for name in rule.labels if name != label)
        for rule in causes
    ]
    return dict(zip(causes, _normalize(np.add(weights, _SLACK_TOLERANCE), change), strict=True))


def attribute_by_ablation(
    logic: Logic,
    rules: Sequence[Relation],
    label: str,
    compute_result: Callable[[NDArray[np.bool_]], float],
    total: float,
) -> Contributions:
    """Split `total` among the soft `rules` that `logic` connects with `label`.

    `compute_result` takes a mask of the enabled `rules`. A rule receives the mean of its effect
    alone and its effect beside all the others, which for two rules is its Shapley value.
    """
    connected = set(find_connected_rules(logic, label))
    indices = [index for index, rule in enumerate(rules) if rule in connected]
    effects = np.ones(len(indices))
    if len(indices) > 1:
        masks = np.equal.outer(indices, np.arange(len(rules)))
        differences = [compute_result(mask) - compute_result(~mask) for mask in masks]
        effects = (total + np.array(differences)) / 2
    contributions: Contributions = defaultdict(float)
    for index, effect in zip(indices, effects.tolist(), strict=True):
        contributions[rules[index]] += effect
    return rescale_contributions(contributions, total)


def rescale_contributions(contributions: Contributions, total: float) -> Contributions:
    """Make the sum `total`. Each takes a part of the difference in proportion to its magnitude."""
    values = np.array([*contributions.values()])
    weights = np.abs(values) if values.any() else np.ones(len(values))
    values = values + _normalize(weights, total - values.sum())
    return dict(zip(contributions, values.tolist(), strict=True))


def find_connected_rules(logic: Logic, label: str) -> list[Relation]:
    """Find the rules that a chain of rules connects with `label`."""
    components, columns = find_label_components(logic), get_label_columns(logic)
    return [
        rule
        for rule in logic.relations
        if rule.labels and components[columns[rule.labels[0]]] == components[columns[label]]
    ]


def _attribute_to_hard_rules(circuit: Evaluator, log_odds: FloatArray, label: str) -> Contributions:
    logic = circuit.logic
    names = [*logic.labels, *(leak.name for leak in logic.active_leaks)][: len(log_odds)]
    columns = {name: column for column, name in enumerate(names)}
    linear_rules, gates, nested_rules = [], [], []
    for rule, condition in _iterate_hard_conditions(logic, label, len(names) > len(logic.labels)):
        if _is_linear(condition):
            linear_rules.append(rule)
            gates.append(condition[0])
        else:
            nested_rules.append(rule)

    # Row 0 is the input. The others measure how often each gate forces the label true, and false.
    tilts = [_build_tilt(gate, label, value, columns) for gate in gates for value in (True, False)]
    directions = np.array([np.zeros(len(names)), *(direction for direction, _ in tilts)])
    maxima = np.array([maximum for _, maximum in tilts])
    posterior = circuit.compute_marginals(
        log_odds + _TILT_LOG_ODDS * directions, np.zeros_like(circuit.log_factors)
    )
    log_probabilities = posterior.log_total[1:] - _TILT_LOG_ODDS * maxima - posterior.log_total[0]
    forced_true, forced_false = np.exp(log_probabilities).reshape(-1, 2).T

    before, after = expit(log_odds[columns[label]]), posterior.marginals[0, columns[label]]
    gains = (1 - before) * _normalize(forced_true, min(forced_true.sum(), after))
    losses = before * _normalize(forced_false, min(forced_false.sum(), 1 - after))
    residual = after - before - (gains.sum() - losses.sum())
    contributions: Contributions = defaultdict(float)
    if nested_rules:  # no tilt isolates the sets in which they force the label
        contributions.update(dict.fromkeys(nested_rules, residual / len(set(nested_rules))))
    elif residual < 0:  # rules that force the label in the same sets were each counted in full
        gains = _normalize(gains, gains.sum() + residual)
    else:
        losses = _normalize(losses, losses.sum() - residual)
    for rule, contribution in zip(linear_rules, gains - losses, strict=True):
        contributions[rule] += contribution
    return contributions


def _iterate_hard_conditions(
    logic: Logic, label: str, has_leaks: bool
) -> Iterator[tuple[Relation | Leak, Condition]]:
    """Yield the conditions on `label` of each hard rule and, if `has_leaks`, each leak."""
    for rule in logic.relations:
        if rule.hard and label in rule.labels:
            yield from ((rule, part.condition) for part in rule.parts if label in part.labels)
    for leak in logic.active_leaks if has_leaks else ():
        if label not in leak.labels:
            continue
        leak_literal, members = Literal(leak.name), tuple(map(Literal, leak.members))
        negated_head = () if leak.head is None else (~Literal(leak.head),)
        yield leak, (Gate((leak_literal, *members, *negated_head), 1, len(members) + 2),)
        if leak.head is None:  # the leak excludes each member
            yield leak, (Gate((leak_literal, Literal(label)), 0, 1),)
        elif leak.head == label:  # the leak implies its head
            yield leak, (Gate((leak_literal, ~Literal(label)), 0, 1),)


def _is_linear(condition: Condition) -> bool:
    """Whether the condition is one gate that reads each label once."""
    labels = {item.label for item in condition[-1].inputs if isinstance(item, Literal)}
    return len(condition) == 1 and len(labels) == len(condition[0].inputs)


def _sum_literals(gate: Gate, values: Mapping[str, float]) -> float:
    literals = cast(tuple[Literal, ...], gate.inputs)
    return sum(values[label] if positive else 1 - values[label] for label, positive in literals)


def _is_violated(rule: Relation, values: Mapping[str, float]) -> bool:
    """Whether `values` violate a linear bound of `rule`."""
    gates = (part.condition[0] for part in rule.parts if _is_linear(part.condition))
    return any(
        not gate.low - _SLACK_TOLERANCE
        <= _sum_literals(gate, values)
        <= gate.high + _SLACK_TOLERANCE
        for gate in gates
    )


def _build_tilt(
    gate: Gate, label: str, value: bool, columns: Mapping[str, int]
) -> tuple[FloatArray, int]:
    """Return a linear function of label sets, maximal where `gate` forces `label` to `value`.

    The second result is that maximum. Adding a large multiple of the function to the log-odds
    leaves only those sets in the total weight (exponential tilting).
    """
    literals = cast(tuple[Literal, ...], gate.inputs)
    is_lower_bound = Literal(label, value) in literals  # flipping the label lowers the gate's sum
    direction, maximum = np.zeros(len(columns)), 2 - gate.low if is_lower_bound else gate.high
    for literal in literals:
        coefficient = 1 if (literal.label == label) == is_lower_bound else -1
        direction[columns[literal.label]] = coefficient if literal.positive else -coefficient
        if not literal.positive:
            maximum -= coefficient
    return direction, maximum


def _integrate_gradients(circuit: Evaluator, log_odds: FloatArray, column: int) -> FloatArray:
    """Integrate the derivative in each log-factor: the label's covariance with a violation."""
    rows = np.array([log_odds, log_odds])
    rows[1, column] = _TILT_LOG_ODDS  # conditions on the label being true
    integrals = np.zeros(len(circuit.log_factors))
    for node, weight in zip(*np.polynomial.legendre.leggauss(_QUADRATURE_NODES), strict=True):
        posterior = circuit.compute_marginals(rows, circuit.log_factors * (node + 1) / 2)
        covariances = posterior.marginals[0, column] * (posterior.broken[1] - posterior.broken[0])
        integrals += weight / 2 * circuit.log_factors * covariances
    return integrals


def _normalize(weights: FloatArray, total: float) -> FloatArray:
    """Scale nonnegative `weights` to the sum `total`, unless all are 0."""
    return weights * (total / weights.sum()) if weights.any() else weights
