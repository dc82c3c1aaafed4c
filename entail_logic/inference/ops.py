"""`ArrayOps` with circuit queries, and their implementation as programs for the CPU kernel."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from entail_logic.backends.cpu.assembler import Program, ValueIds
from entail_logic.backends.cpu.circuit import CircuitPass
from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.backends.cpu.opcodes import Op
from entail_logic.backends.cpu.ops import KernelOps
from entail_logic.backends.cpu.runner import run_program
from entail_logic.backends.leaks import LeakFolding
from entail_logic.data.columns import Columns
from entail_logic.weights.ops import MAX_LOGIT, ArrayOps, FloatArray, Values

# Op.FAST_SUM_PRODUCT does not detect underflow, so the product of all factors must exceed this.
_MIN_FACTOR_PRODUCT = 1e-280
# A given label's odds are 2 to plus or minus this power, which outweighs all scores together.
_GIVEN_EXPONENT = 2.0**30
_MAX_LOG_WEIGHT = 1e9
_INT64_ONE = float(np.int64(1).view(np.float64))  # the float with the bit pattern of the integer 1


class CircuitOps(ArrayOps, Protocol):
    """The operations that a backend needs to run every stage of the pipeline.

    In the circuit queries, `odds` has a column for each label of `circuit.logic`, then optionally
    for each active leak. `log_factors` replaces log(1 - strength) for each soft rule. `given` has
    a column for each label, with 1, 0, or NaN where the label is not given.
    """

    def exp(self, log_odds: Values) -> Values:
        """Convert log-odds in [-MAX_LOGIT, MAX_LOGIT] to odds for a circuit query."""

    def apply_given(self, values: Values, given: Values) -> Values:
        """Return `given` where it is not NaN, and `values` elsewhere."""

    def compute_marginals(
        self, circuit: Evaluator, odds: Values, log_factors: Values = None, given: Values = None
    ) -> Values:
        """Compute the marginal probability of each input."""

    def compute_mpe(
        self, circuit: Evaluator, odds: Values, log_factors: Values = None, given: Values = None
    ) -> Values:
        """Compute the labels of the most probable explanation, as 0.0 and 1.0."""


class ProgramBuilder(KernelOps):
    """`CircuitOps` that emit instructions for the CPU kernel."""

    tolerance = 1e-12

    def exp(self, log_odds: ValueIds) -> ValueIds:
        return self.emit_op(Op.EXP, log_odds, *self.load_constants(-MAX_LOGIT, MAX_LOGIT))

    def apply_given(self, values: ValueIds, given: ValueIds) -> ValueIds:
        return self.clip(values, given, given)  # Op.CLIP ignores a bound of NaN

    def compute_marginals(
        self,
        circuit: Evaluator,
        odds: ValueIds,
        log_factors: ValueIds | None = None,
        given: ValueIds | None = None,
    ) -> ValueIds:
        is_in_range = log_factors is None and circuit.log_factors.sum() > np.log(
            _MIN_FACTOR_PRODUCT
        )
        op = Op.FAST_SUM_PRODUCT if is_in_range else Op.SUM_PRODUCT
        return self._evaluate(op, circuit, odds, log_factors, given).compute_marginals()

    def compute_mpe(
        self,
        circuit: Evaluator,
        odds: ValueIds,
        log_factors: ValueIds | None = None,
        given: ValueIds | None = None,
    ) -> ValueIds:
        circuit_pass = self._evaluate(Op.MAX_PRODUCT, circuit, odds, log_factors, given)
        return circuit_pass.select_best_labels(as_integers=False)

    def compute_log_probability(
        self, circuit: Evaluator, odds: ValueIds, false_weights: ValueIds, given: ValueIds | None
    ) -> ValueIds:
        """Compute the log of the total weight, where a false input weighs `false_weights`.

        The circuit weighs a false input as 1, so each group's total is multiplied by these.
        """
        logic, graph = circuit.logic, circuit.graph
        label_groups = dict(zip(logic.labels, graph.groups.tolist(), strict=False))
        leaks = logic.active_leaks[: len(odds) - len(label_groups)]
        groups = np.array(
            [*label_groups.values(), *(label_groups[leak.members[0]] for leak in leaks)], np.intp
        )
        false_weights = self._override(false_weights, given, -_GIVEN_EXPONENT, 0.0)
        circuit_pass = self._evaluate(Op.SUM_PRODUCT, circuit, odds, None, given)
        totals, is_grouped = circuit_pass.totals[: len(graph.roots)], groups >= 0
        totals = self.multiply_at(totals, groups[is_grouped], false_weights[is_grouped])
        return circuit_pass.compute_log_total(totals)

    def compute_log_weights(self, circuit: Evaluator, odds: ValueIds) -> ValueIds:
        """Compute the log-weight of each variable of the graph, and then the log of their total."""
        circuit_pass = self._evaluate(Op.SUM_PRODUCT, circuit, odds, None, None)
        log_total = self.sum_columns(self.to_log_odds(circuit_pass.totals))
        leaks = LeakFolding(circuit.logic, included=len(odds) > len(circuit.logic.labels))
        log_weights = self.to_log_odds(leaks.fold(self, odds))
        # Without leak inputs, the variables of the leaks weigh 1.
        unused = np.zeros(len(circuit.graph.groups) - len(log_weights) - len(circuit.log_factors))
        constants = self.load_constants(*unused, *circuit.log_factors)
        return self.join([log_weights, constants, log_total])

    def to_log_odds(self, weights: ValueIds) -> ValueIds:
        return self.emit_op(Op.LOG, weights)

    def to_weights(self, log_weights: ValueIds) -> ValueIds:
        """As `exp`, for logarithms of any size."""
        bounds = self.load_constants(-_MAX_LOG_WEIGHT, _MAX_LOG_WEIGHT)
        return self.emit_op(Op.EXP, self.load_operand(log_weights), *bounds)

    def compute_false_weights(
        self, scores: ValueIds, odds: ValueIds, is_weighted: NDArray[np.bool_]
    ) -> ValueIds:
        """Compute each input's probability of being false."""
        false_weights = self.emit_op(Op.FALSE_WEIGHT, scores)
        false_weights[is_weighted] = self.reciprocal(self.one_plus(odds[is_weighted]))
        return false_weights

    def count_conflicts(self, circuit: Evaluator, given: ValueIds) -> ValueIds:
        """Count the given labels that differ from the nearest valid label set."""
        ones = self.load_constants(1).repeat(len(given))
        no_penalties = self.constant(np.zeros(len(circuit.log_factors)))
        nearest = self.compute_mpe(circuit, self._override(ones, given, 2.0, -1.0), no_penalties)
        differences = self.multiply_add(nearest, -1.0, self.apply_given(nearest, given))
        return self.sum_columns(self.multiply_add(differences, differences, 0.0))

    def to_int64(self, values: ValueIds) -> ValueIds:
        """Convert 0.0 and 1.0 to the bit patterns of the integers, to fill an int64 array."""
        return self.clip(values, 0.0, _INT64_ONE)

    def _evaluate(
        self,
        op: Op,
        circuit: Evaluator,
        odds: ValueIds,
        log_factors: ValueIds | None,
        given: ValueIds | None,
    ) -> CircuitPass:
        logic = circuit.logic
        if log_factors is None:
            factors = self.load_constants(*(1 - r.strength for r in logic.relations if not r.hard))
        else:
            factors = self.to_weights(log_factors)
        odds = self._override(odds, given, 2 * _GIVEN_EXPONENT, -_GIVEN_EXPONENT)
        leaks = LeakFolding(logic, included=len(odds) > len(logic.labels))
        return CircuitPass(self, op, circuit.graph, leaks, odds, factors)

    def _override(
        self, weights: ValueIds, given: ValueIds | None, scale: float, shift: float
    ) -> ValueIds:
        """Replace the weight of each given label by 2 ** (scale * given + shift)."""
        if given is None:
            return weights
        exponents = self.multiply_add(given, scale, shift)
        overridden = self.emit_op(Op.OVERRIDE, exponents, weights[: len(given)])
        return self.join([overridden, weights[len(given) :]])


class KernelFunction:
    """`function(ops, *inputs)`, assembled for inputs of `input_widths` columns each."""

    def __init__(self, function: Callable[..., ValueIds], *input_widths: int) -> None:
        builder = ProgramBuilder()
        output = function(builder, *map(builder.read_columns, input_widths))
        builder.write_columns(output)
        self._output_width = len(output)
        self._program: Program = builder.build_program()

    def __call__(self, inputs: Sequence[NDArray[Any]], threads: int | None) -> FloatArray:
        """Run the function on float32 or float64 matrices."""
        result = np.empty((len(inputs[0]), self._output_width))
        sources = list(map(Columns.from_matrix, inputs))
        run_program(self._program, sources, [Columns.from_matrix(result)], threads)
        return result
