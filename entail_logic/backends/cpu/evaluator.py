"""Queries on a compiled circuit at given log-odds, for fitting, bounds and gradients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from entail_logic.backends.cpu.assembler import Program, ValueIds
from entail_logic.backends.cpu.circuit import CircuitPass
from entail_logic.backends.cpu.opcodes import Op
from entail_logic.backends.cpu.ops import KernelOps
from entail_logic.backends.cpu.runner import run_program
from entail_logic.backends.leaks import LeakFolding
from entail_logic.compiler.driver import compile_logic
from entail_logic.compiler.graph import Graph
from entail_logic.data.columns import Columns
from entail_logic.logic.model import Logic
from entail_logic.utils.errors import EntailError
from entail_logic.utils.limits import Limits
from entail_logic.weights.ops import FloatArray

LOG_BOUNDS = (-1e9, 1e9)  # infinite log-odds are clipped to these
_NEGLIGIBLE_PROBABILITY = 1e-18


class Posterior(NamedTuple):
    """Per row: the log of the total weight, and its derivatives by the log-odds and log-factors."""

    log_total: FloatArray
    marginals: FloatArray
    broken: FloatArray  # the probability that each soft rule is violated


class PosteriorTangent(NamedTuple):
    """Per row: the directional derivatives of a `Posterior` by the log-odds."""

    marginals: FloatArray
    broken: FloatArray


class MpeResult(NamedTuple):
    """Per row: the valid label set with the highest weight, and the log of that weight."""

    log_weight: FloatArray
    labels: NDArray[np.int64]


class Evaluator:
    """Weighted model counting on the graph of `logic`.

    The weight of a valid label set is the product of its true inputs' odds and its violated soft
    rules' factors.

    In each query, `log_odds` has shape (rows, labels) or (rows, labels + active leaks). It is read
    in place if it is float32 or float64, and marginals have its type and memory order; the
    arithmetic is float64. Log-odds of any size are exact, so an infinite one conditions on its
    label. `log_factors` replaces log(1 - strength) for each soft rule, in the order of `logic`.
    """

    def __init__(self, logic: Logic, graph: Graph, limits: Limits | None = None) -> None:
        self.logic, self.graph = logic, graph
        self.limits = limits or Limits()  # for compiling variants of the logic
        self.log_factors = np.log([1 - rule.strength for rule in logic.relations if not rule.hard])
        self._programs: dict[tuple[Callable[[_QueryBuilder], None], int], Program] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Evaluator, (self.logic, self.graph, self.limits)

    @staticmethod
    def from_logic(logic: Logic, limits: Limits) -> Evaluator:
        return Evaluator(logic, compile_logic(logic, limits), limits)

    def compute_marginals(
        self, log_odds: ArrayLike, log_factors: ArrayLike | None = None, threads: int | None = None
    ) -> Posterior:
        """Compute the total weight, and the marginal probability of each input and violation."""
        log_odds = _to_float_matrix(log_odds)
        marginals, log_total = self._allocate_marginals(log_odds), np.empty((len(log_odds), 1))
        targets = [*marginals, log_total]
        self._run_query(_QueryBuilder.emit_marginals, [log_odds], targets, log_factors, threads)
        return Posterior(log_total[:, 0], *marginals)

    def compute_jvp(
        self,
        log_odds: ArrayLike,
        direction: ArrayLike,
        log_factors: ArrayLike | None = None,
        threads: int | None = None,
    ) -> PosteriorTangent:
        """Compute the Jacobian-vector product of the marginals, for a `direction` in the log-odds.

        The Jacobian is a covariance matrix, so it is symmetric. Given a loss's gradient by the
        marginals, this therefore returns its gradients by the log-odds and by the log-factors.
        """
        log_odds, direction = _to_float_matrix(log_odds), _to_float_matrix(direction)
        if direction.shape != log_odds.shape:
            raise ValueError(f"direction must have shape {log_odds.shape}, got {direction.shape}.")
        tangent = PosteriorTangent(*self._allocate_marginals(log_odds))
        sources = [direction, log_odds]
        self._run_query(_QueryBuilder.emit_jvp, sources, tangent, log_factors, threads)
        return tangent

    def compute_mpe(
        self, log_odds: ArrayLike, log_factors: ArrayLike | None = None, threads: int | None = None
    ) -> MpeResult:
        """Compute the most probable explanation. Leaks are summed out."""
        log_odds = _to_float_matrix(log_odds)
        log_weight = np.empty((len(log_odds), 1))
        labels = np.empty_like(log_odds, np.int64, shape=(len(log_odds), len(self.logic.labels)))
        targets: list[np.ndarray] = [labels, log_weight]
        self._run_query(_QueryBuilder.emit_mpe, [log_odds], targets, log_factors, threads)
        return MpeResult(log_weight[:, 0], labels)

    def get_dominant_log_odds(self, log_odds: FloatArray) -> FloatArray:
        """Per row: log-odds that outweigh all of `log_odds`, yet keep the log total precise."""
        bound = np.abs(log_odds).sum(axis=1) + log_odds.shape[1] + np.abs(self.log_factors).sum()
        return bound - np.log(_NEGLIGIBLE_PROBABILITY)

    def _allocate_marginals(self, log_odds: FloatArray) -> tuple[FloatArray, FloatArray]:
        violations_shape = len(log_odds), len(self.log_factors)
        return np.empty_like(log_odds), np.empty_like(log_odds, shape=violations_shape)

    def _run_query(
        self,
        emit_query: Callable[[_QueryBuilder], None],
        sources: Sequence[FloatArray],
        targets: Sequence[FloatArray],
        log_factors: ArrayLike | None,
        threads: int | None,
    ) -> None:
        input_count = sources[0].shape[1]
        if (emit_query, input_count) not in self._programs:
            builder = _QueryBuilder(self, input_count)
            emit_query(builder)
            self._programs[emit_query, input_count] = builder.ops.build_program()
        program = self._programs[emit_query, input_count]
        if log_factors is not None:
            program = program._replace(constants=program.constants.copy())
            program.constants[: len(self.log_factors)] = log_factors
            if np.isnan(program.constants).any():
                raise EntailError("log_factors contains NaN. Each must be a number or infinite.")
        if not _run_on_matrices(program, sources, targets, threads):
            raise EntailError("log_odds contains NaN. Each must be a number or infinite.")


class _QueryBuilder:
    """Emits the program of one query of an `Evaluator`."""

    def __init__(self, evaluator: Evaluator, input_count: int) -> None:
        self.ops, self._graph = KernelOps(), evaluator.graph
        has_leaks = input_count > len(evaluator.logic.labels)
        self._leaks = LeakFolding(evaluator.logic, included=has_leaks)
        if input_count != self._leaks.width:
            raise ValueError(f"log_odds must have {self._leaks.width} columns, got {input_count}.")
        # These are the program's first constants, so that a query can replace them.
        self._log_factors = self.ops.load_constants(*evaluator.log_factors)

    def emit_marginals(self) -> None:
        _, sweep = self._emit_sweep(Op.FAST_SUM_PRODUCT)
        self.ops.write_columns(sweep.compute_marginals())
        self.ops.write_columns(sweep.compute_violations())
        self.ops.write_columns(sweep.compute_log_total())

    def emit_jvp(self) -> None:
        ops, input_count = self.ops, self._leaks.width
        direction = ops.read_columns(input_count)
        log_odds, sweep = self._emit_sweep(Op.FAST_SUM_PRODUCT)
        outputs = ops.join([sweep.compute_marginals(), sweep.compute_violations()])
        tangents = ops.propagate_tangents(log_odds, direction, outputs)
        ops.write_columns(tangents[:input_count])
        ops.write_columns(tangents[input_count:])

    def emit_mpe(self) -> None:
        _, sweep = self._emit_sweep(Op.MAX_PRODUCT)
        self.ops.write_columns(sweep.select_best_labels())
        self.ops.write_columns(sweep.compute_log_total())

    def _emit_sweep(self, op: Op) -> tuple[ValueIds, CircuitPass]:
        """Read the log-odds, and evaluate the graph."""
        ops = self.ops
        log_odds = ops.read_columns(self._leaks.width, between=(-np.inf, np.inf))
        odds, factors = _emit_exp(ops, log_odds), _emit_exp(ops, self._log_factors)
        return log_odds, CircuitPass(ops, op, self._graph, self._leaks, odds, factors)


class SetLoss:
    """The negative log-likelihood of whole label sets, and its gradients, in one kernel call.

    A training batch is so small that each extra call or copy would cost as much as the counting.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        ops, graph, soft_rule_count = KernelOps(), evaluator.graph, len(evaluator.log_factors)
        leaks = LeakFolding(evaluator.logic, included=False)
        log_odds = ops.read_columns(leaks.width, LOG_BOUNDS)
        labels = ops.read_columns(leaks.width, (0, 1))
        log_factors = (
            ops.read_columns(soft_rule_count, LOG_BOUNDS) if soft_rule_count else ops.join([[]])
        )

        # The valid set nearest to the labels shows if they are valid, and which rules they violate.
        label_odds = _emit_exp(ops, ops.multiply_add(labels, 2.0, -1.0))
        unit_factors = ops.load_constants(*[1.0] * soft_rule_count)
        mpe = CircuitPass(ops, Op.MAX_PRODUCT, graph, leaks, label_odds, unit_factors)
        nearest = mpe.select_best_labels(as_integers=False)
        is_violated = ops.emit_op(Op.SELECT_BEST, unit_factors, ops.load_constants(1))
        observed = ops.join([nearest, is_violated])
        differences = ops.multiply_add(nearest, -1.0, labels)
        distance = ops.sum_columns(ops.multiply_add(differences, differences, 0.0))
        log_weights = ops.multiply_add(ops.join([log_odds, log_factors]), observed, 0.0)
        log_weight = ops.sum_columns(log_weights)

        odds, factors = _emit_exp(ops, log_odds), _emit_exp(ops, log_factors)
        sweep = CircuitPass(ops, Op.FAST_SUM_PRODUCT, graph, leaks, odds, factors)
        expected = ops.join([sweep.compute_marginals(), sweep.compute_violations()])
        gradients = ops.multiply_add(observed, -1.0, expected)
        loss = ops.multiply_add(log_weight, -1.0, sweep.compute_log_total())
        ops.write_columns(gradients[: leaks.width])
        ops.write_columns(ops.join([loss, distance]))
        ops.write_columns(gradients[leaks.width :])
        self._program = ops.build_program()

    def __call__(
        self, log_odds: FloatArray, log_factors: FloatArray, labels: FloatArray, threads: int | None
    ) -> tuple[FloatArray, FloatArray, FloatArray] | None:
        """Return each row's loss, and its gradients by the log-odds and by the log-factors.

        Returns None unless each row of `labels` is a valid label set and all inputs are finite.
        """
        log_odds_gradient = np.empty_like(log_odds)
        log_factor_gradient = np.empty((len(labels), len(log_factors)))
        loss_and_distance = np.empty((len(labels), 2), log_odds.dtype)
        sources, targets = [log_odds, labels], [log_odds_gradient, loss_and_distance]
        if len(log_factors):
            sources.append(np.broadcast_to(log_factors, log_factor_gradient.shape))
            targets.append(log_factor_gradient)
        is_valid = _run_on_matrices(self._program, sources, targets, threads)
        if not is_valid or np.count_nonzero(loss_and_distance[:, 1]):
            return None
        return loss_and_distance[:, 0], log_odds_gradient, log_factor_gradient


def _emit_exp(ops: KernelOps, logarithms: ValueIds) -> ValueIds:
    return ops.emit_op(Op.EXP, logarithms, *ops.load_constants(*LOG_BOUNDS))


def _run_on_matrices(
    program: Program,
    sources: Sequence[FloatArray],
    targets: Sequence[FloatArray],
    threads: int | None,
) -> bool:
    inputs, outputs = (list(map(Columns.from_matrix, arrays)) for arrays in (sources, targets))
    return run_program(program, inputs, outputs, threads)


def _to_float_matrix(values: ArrayLike) -> FloatArray:
    matrix = np.atleast_2d(values)
    return matrix if matrix.dtype in (np.float64, np.float32) else matrix.astype(np.float64)
