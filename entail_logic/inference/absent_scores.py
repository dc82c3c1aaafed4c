"""ProbLog's reading of rows in which some labels have no score.

Any fixed score for an absent label would either veto the scored labels or count them twice, so
absence changes the rules instead. An absent label is true exactly when one of its descendants is,
and a rule that it could violate by being false does not apply to its row. One circuit serves all
rows: each change depends on a switch, an extra variable that is set for the row.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from entail_logic.data.scores import add_zero_cells, from_dense_with_nan, to_dense_with_nan
from entail_logic.inference.decisions import MIN_BINDING_STRENGTH, DecisionSolver, compute_penalties
from entail_logic.inference.engine import CircuitCompiler, Query, split_into_blocks
from entail_logic.logic.implications import ImplicationGraph
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Gate, Literal, Relation
from entail_logic.weights.constraints import ConstraintPasses
from entail_logic.weights.ops import MAX_LOGIT, NUMPY_OPS, FloatArray
from entail_logic.weights.transform import ScoreTransform

_UPPER_BOUND_KINDS = ("exclusive", "excludes", "never", "at_most")  # no false label violates these
_MIN_MARGIN = 1e-3


class SwitchedCircuit:
    """The rules of `transform.logic`, for sparse scores. Inside, NaN marks an absent score."""

    def __init__(self, transform: ScoreTransform, compiler: CircuitCompiler) -> None:
        logic = self._logic = transform.logic
        self._transform, self._compiler = transform, compiler
        self._constraints = ConstraintPasses(logic)
        self._rules: list[Relation] = []
        # A switch is on if all its columns are absent or, where the flag is false, if none is.
        self._switches: list[tuple[list[int], bool]] = []
        columns = {label: column for column, label in enumerate(logic.labels)}
        for rule in (part for whole in logic.relations for part in _split_rule(whole)):
            is_implication = rule.kind == "implies" and rule.hard
            is_positive = all(literal.positive for literal in rule.literals)
            if is_positive and (is_implication or rule.kind in _UPPER_BOUND_KINDS):
                self._rules.append(rule)
            else:
                self._add_switched(rule, [columns[label] for label in rule.labels], if_absent=False)
        self._is_leaf = np.zeros(len(logic.labels), bool)
        for members, children in _iterate_families(ImplicationGraph(logic).parents):
            if len(members) == 1 and not children:
                self._is_leaf[members] = True
                continue
            child_literals = (Literal(logic.labels[child]) for child in children)
            literals = (Literal(logic.labels[members[0]], False), *child_literals)
            self._add_switched(Relation("at_least_one", literals), members, if_absent=True)
        switch_names = map(_get_switch_name, range(len(self._switches)))
        self._circuit = compiler(Logic(tuple(self._rules), (*logic.labels, *switch_names)))

    def run(
        self,
        query: Query,
        scores: sparse.csr_array,
        signs: sparse.csr_array | None,
        threads: int | None,
    ) -> sparse.csr_array | FloatArray:
        """Answer a query. `signs` stores 1 and -1 for given labels."""
        if signs is None:
            signs = sparse.csr_array(scores.shape, dtype=np.int8)
        answers = [
            self._run_block(query, scores[block], signs[block], threads)
            for block in split_into_blocks(*scores.shape)
        ]
        if query is Query.LOG_PROBABILITY:
            return np.concatenate(answers)
        return sparse.vstack(answers, "csr")

    def _run_block(
        self, query: Query, scores: sparse.csr_array, signs: sparse.csr_array, threads: int | None
    ) -> sparse.csr_array | FloatArray:
        values, given = to_dense_with_nan(scores), (to_dense_with_nan(signs) + 1) / 2
        log_odds = self._transform.compute_circuit_inputs(NUMPY_OPS, np.nan_to_num(values))[1]
        has_score, is_given = ~np.isnan(values), ~np.isnan(given)
        log_odds[~has_score] = 0
        is_absent = ~(has_score | is_given)
        inputs, forced_log_weight = self._build_inputs(log_odds, given, is_absent)
        if query is Query.LOG_PROBABILITY:
            log_total = self._circuit.compute_marginals(inputs, None, threads).log_total
            normalizer = np.logaddexp(0, log_odds).sum(axis=1, where=has_score & ~is_given)
            return np.asarray(log_total - forced_log_weight - normalizer)
        results: np.ndarray
        if query is Query.CORRECT:
            results = self._circuit.compute_marginals(inputs, None, threads).marginals
        else:
            results = self._circuit.compute_mpe(inputs, None, threads).labels
        # An absent ancestor takes the maximum of its descendants. Other absent labels stay absent.
        results = np.where(is_given, given, results[:, : len(self._logic.labels)])
        maxima = self._constraints.propagate_max_upward(NUMPY_OPS, np.where(is_absent, -1, results))
        results = np.where(is_absent, np.where(maxima < 0, np.nan, maxima), results)
        if query is Query.CORRECT:
            return from_dense_with_nan(results)
        # A rule that was switched off for the row must still hold in its label set.
        margins = from_dense_with_nan((2 * results - 1) * np.maximum(np.abs(log_odds), _MIN_MARGIN))
        solver = self._decision_solver if query is Query.DECIDE else self._hard_rule_solver
        return add_zero_cells(solver.solve(margins, signs).astype(np.int64), margins)

    def _build_inputs(
        self, log_odds: FloatArray, given: FloatArray, is_absent: np.ndarray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the log-odds of labels and switches, and the log-weight of the certain ones."""
        certain = [np.where(is_absent & self._is_leaf, 0, given)]
        for columns, if_absent in self._switches:
            certain.append((is_absent[:, columns] == if_absent).all(axis=1, keepdims=True))
        values = np.hstack(certain)
        free_log_odds = np.pad(log_odds, ((0, 0), (0, len(self._switches))))
        dominant = self._circuit.get_dominant_log_odds(free_log_odds)
        inputs = np.where(np.isnan(values), free_log_odds, (2 * values - 1) * dominant[:, None])
        return inputs, dominant * (values == 1).sum(axis=1)

    def _add_switched(self, rule: Relation, columns: list[int], if_absent: bool) -> None:
        is_off = Literal(_get_switch_name(len(self._switches)), False)
        gates = (*rule.condition, Gate((is_off, len(rule.condition) - 1), 1, 2))
        self._rules.append(Relation("broken", strength=rule.strength, term=str(rule), gates=gates))
        self._switches.append((columns, if_absent))

    @cached_property
    def _hard_rule_solver(self) -> DecisionSolver:
        return self._build_solver([])

    @cached_property
    def _decision_solver(self) -> DecisionSolver:
        stated_rules = (rule for rule in self._logic.relations if rule.is_user_soft)
        return self._build_solver([r for r in stated_rules if r.strength >= MIN_BINDING_STRENGTH])

    def _build_solver(self, soft_rules: Sequence[Relation]) -> DecisionSolver:
        labels = self._logic.labels
        strengths = np.array([rule.strength for rule in soft_rules], float)
        return DecisionSolver(
            labels,
            [*(rule for rule in self._logic.relations if rule.hard), *soft_rules],
            compute_penalties(strengths, max_gain=MAX_LOGIT * len(labels)),
            np.full(len(labels), -MAX_LOGIT),
            self._compiler.limits,
        )


def _get_switch_name(index: int) -> str:
    return f"\0switch {index}"


def _split_rule(rule: Relation) -> Sequence[Relation]:
    """Split a hard `exactly_one`, which still excludes in rows where it cannot require a label."""
    if rule.kind == "exactly_one" and rule.hard:
        return [replace(rule, kind="exclusive"), replace(rule, kind="at_least_one")]
    return rule.parts


def _iterate_families(parents: sparse.csr_array) -> Iterator[tuple[list[int], list[int]]]:
    """Yield each strongly connected component of the implications, with its other children."""
    _, components = connected_components(parents, connection="strong")
    members: dict[int, list[int]] = defaultdict(list)
    children: dict[int, dict[int, None]] = defaultdict(dict)
    for label, component in enumerate(components):
        members[component].append(label)
    for child, parent in zip(*parents.nonzero(), strict=True):
        if components[child] != components[parent]:
            children[components[parent]][int(child)] = None
    return ((members[component], list(children[component])) for component in members)
