"""The instructions that sweep a graph: for totals, for marginals, and for the best label set."""

from functools import cached_property

import numpy as np

from entail_logic.backends.cpu.assembler import ValueIds
from entail_logic.backends.cpu.opcodes import Op
from entail_logic.backends.cpu.ops import KernelOps
from entail_logic.backends.leaks import LeakFolding
from entail_logic.compiler.graph import ONE, Graph

# The float64 whose bits are the int64 1, so that a 0/1 result needs no conversion pass.
_INTEGER_ONE = float(np.int64(1).view(np.float64))


class CircuitPass:
    """Evaluates `graph` with `op`, at the inputs' `odds` and the soft rules' `factors`.

    `totals` has the value of each group of rules, and then of each label that no rule names.
    """

    def __init__(
        self,
        ops: KernelOps,
        op: Op,
        graph: Graph,
        leaks: LeakFolding,
        odds: ValueIds,
        factors: ValueIds,
    ) -> None:
        self._ops, self._leaks, self._odds = ops, leaks, odds
        self._folded_weights = leaks.fold(ops, odds)
        first_factor = len(graph.groups) - len(factors)
        absent_leaks = np.full(first_factor - len(self._folded_weights), ONE)
        self._weights = ops.join([self._folded_weights, absent_leaks, factors])
        self._soft_rule_slice = slice(first_factor, None)

        graph = graph.add_free_labels(len(leaks.labels))
        self.totals = ops.evaluate_nodes(op, graph.nodes, self._weights, graph.roots)
        if op == Op.MAX_PRODUCT:
            ops.emit_side_effect(Op.BACKTRACK, self.totals)

    @cached_property
    def variable_marginals(self) -> ValueIds:
        """The marginals of the graph's variables. The first use must directly follow the sweep."""
        derivatives = self._ops.differentiate_log_roots(self.totals, self._weights)
        return self._ops.emit_op(Op.TO_FLOAT, self._weights, derivatives, ONE)

    def compute_marginals(self) -> ValueIds:
        """Return the marginals of the inputs."""
        return self._leaks.unfold(self._ops, self._folded_weights, self.variable_marginals)

    def compute_violations(self) -> ValueIds:
        """Return the probability that each soft rule is violated."""
        return self.variable_marginals[self._soft_rule_slice]

    def select_best_labels(self, as_integers: bool = True) -> ValueIds:
        """After MAX_PRODUCT: return the best label set as 0/1, in int64 bits or as floats."""
        true = self._ops.load_constants(_INTEGER_ONE if as_integers else 1)
        return self._ops.emit_op(Op.SELECT_BEST, self._weights[self._leaks.labels], true)

    def compute_log_total(self, totals: ValueIds | None = None) -> ValueIds:
        """Return the sum of the logs of `totals` and of the leak odds that folding divided out."""
        factors = [self.totals if totals is None else totals, self._odds[self._leaks.headless]]
        return self._ops.sum_columns(self._ops.emit_op(Op.LOG, self._ops.join(factors)))
