"""Recording circuit queries, so that the pipeline's stages run as tensor operations."""

from collections.abc import Callable, Sequence

import numpy as np

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.backends.leaks import LeakFolding
from entail_logic.backends.tensor.levels import LevelLayout, LevelSweep
from entail_logic.backends.tensor.recorder import Recorder, SymbolicTensor
from entail_logic.weights.ops import IndexArray, Links, replace_columns


class CircuitRecorder(Recorder):
    """`CircuitOps` that record operations.

    A circuit query is recorded as a `LevelSweep`. With `create_kernel`, it is the one operation
    "marginals" or "mpe", with the operands (log-odds, log-factors[, given]) and the attribute
    `create_kernel(circuit)`. That form takes no leak inputs.

    Attributes
    ----------
    trained_log_factors : SymbolicTensor or None
        If set, it replaces the stated log-factors of the first soft rules of each of
        `trained_circuits`.
    trained_circuits : sequence of Evaluator
    """

    def __init__(
        self,
        input_widths: Sequence[int],
        tolerance: float = 1e-12,
        create_kernel: Callable[[Evaluator], object] | None = None,
    ) -> None:
        super().__init__(input_widths, tolerance)
        self._create_kernel = create_kernel
        self.trained_log_factors: SymbolicTensor | None = None
        self.trained_circuits: Sequence[Evaluator] = ()

    def compute_marginals(
        self,
        circuit: Evaluator,
        odds: SymbolicTensor,
        log_factors: SymbolicTensor | None = None,
        given: SymbolicTensor | None = None,
    ) -> SymbolicTensor:
        log_factors = self._get_log_factors(circuit, log_factors)
        return self.query_circuit("marginals", circuit, self.log(odds), log_factors, given)

    def compute_mpe(
        self,
        circuit: Evaluator,
        odds: SymbolicTensor,
        log_factors: SymbolicTensor | None = None,
        given: SymbolicTensor | None = None,
    ) -> SymbolicTensor:
        log_factors = self._get_log_factors(circuit, log_factors)
        return self.query_circuit("mpe", circuit, self.log(odds), log_factors, given)

    def query_circuit(
        self,
        query: str,
        circuit: Evaluator,
        log_odds: SymbolicTensor,
        log_factors: SymbolicTensor,
        given: SymbolicTensor | None = None,
    ) -> SymbolicTensor:
        """Record "marginals", "mpe" or "log_total". The last is always a `LevelSweep`."""
        label_count, graph = len(circuit.logic.labels), circuit.graph
        if self._create_kernel is not None and query != "log_total":
            operands = [log_odds, log_factors] if given is None else [log_odds, log_factors, given]
            return self.emit_op(query, operands, label_count, self._create_kernel(circuit))

        leaks = LeakFolding(circuit.logic, included=log_odds.column_count > label_count)
        folded = leaks.fold(_LogWeightOps(self), log_odds)
        padding = np.zeros(len(graph.groups) - folded.column_count - log_factors.column_count)
        log_weights = self.join([folded, self.constant(padding), log_factors])
        signs = None
        if given is not None:
            label_signs = self.multiply_add(self.apply_given(0.5, given), 2.0, -1.0)
            other_signs = self.constant(np.zeros(len(graph.groups) - label_count))
            signs = self.join([label_signs, other_signs])
        layout = LevelLayout(graph, label_count)
        sweep = LevelSweep(self, layout, log_weights, signs, maximize=query == "mpe")
        if query == "log_total":
            return sweep.log_total
        if query == "mpe":
            return self.take(sweep.compute_marginals(), leaks.labels)
        return leaks.unfold(_LogWeightOps(self), folded, sweep.compute_marginals())

    def _get_log_factors(
        self, circuit: Evaluator, log_factors: SymbolicTensor | None
    ) -> SymbolicTensor:
        """Return the log-factors, with the trained ones wherever they have their stated value."""
        if log_factors is None:
            log_factors = self.constant(circuit.log_factors)
        numbers, trained = self.get_constant(log_factors), self.trained_log_factors
        if numbers is None or trained is None or circuit not in self.trained_circuits:
            return log_factors
        columns = np.flatnonzero((numbers == circuit.log_factors)[: trained.column_count])
        replacement = self.take(trained, columns)
        return replace_columns(self, log_factors, len(numbers), columns, replacement)


class _LogWeightOps:
    """`WeightOps` for weights that are stored as logarithms."""

    def __init__(self, ops: Recorder) -> None:
        self._ops, self.take, self.join = ops, ops.take, ops.join

    def one_plus(self, weights: SymbolicTensor) -> SymbolicTensor:
        return self._ops.apply("logaddexp", weights, 0.0)

    def reciprocal(self, weights: SymbolicTensor) -> SymbolicTensor:
        return self._ops.apply("subtract", 0.0, weights)

    def product(self, first: SymbolicTensor, second: SymbolicTensor) -> SymbolicTensor:
        return self._ops.apply("add", first, second)

    def multiply_at(
        self, weights: SymbolicTensor, positions: IndexArray, factors: SymbolicTensor
    ) -> SymbolicTensor:
        if not len(positions):
            return weights
        return self._ops.scatter_add(weights, _link_columns_to(positions), factors, 1.0)

    def interpolate(
        self, start: SymbolicTensor, end: SymbolicTensor, fraction: SymbolicTensor
    ) -> SymbolicTensor:
        ops = self._ops
        result = ops.multiply_add(ops.apply("subtract", end, start), ops.exp(fraction), start)
        return ops.clip(result, 0.0, 1.0)

    def remainder(
        self, probabilities: SymbolicTensor, sets: IndexArray, set_count: int
    ) -> SymbolicTensor:
        ops = self._ops
        sums = ops.sum_segments(set_count, _link_columns_to(sets), probabilities)
        return ops.clip(ops.apply("subtract", 1.0, sums), 0.0, 1.0)


def _link_columns_to(targets: IndexArray) -> Links:
    """Link each column i to `targets[i]`."""
    return Links.from_pairs(np.column_stack([np.arange(len(targets)), targets]))
