"""The array operations of the score transform and of leak folding, as instructions."""

import numpy as np
from numpy.typing import NDArray

from entail_logic.backends.cpu.assembler import Assembler, ValueIds
from entail_logic.backends.cpu.opcodes import Op
from entail_logic.compiler.graph import ONE, ZERO
from entail_logic.weights.ops import NUMPY_OPS, IndexArray, Links

type Operand = ValueIds | float


class KernelOps(Assembler):
    """Implements `weights.ops.ArrayOps` and `backends.leaks.WeightOps` by emitting instructions."""

    def __init__(self) -> None:
        super().__init__()
        # Maps each value that was clipped to constant bounds to (source value, low, high).
        self._constant_clips: dict[int, tuple[int, float, float]] = {}

    def constant(self, numbers: NDArray[np.float64]) -> ValueIds:
        return self.add_constants(numbers)

    def parameter(self, name: str, numbers: NDArray[np.float64]) -> ValueIds:
        return self.add_constants(numbers)

    def take(self, values: ValueIds, columns: IndexArray) -> ValueIds:
        return values[columns]

    def multiply_add(self, a: ValueIds, b: Operand, c: Operand) -> ValueIds:
        b = self._broadcast_operand(b, len(a))
        if (b >= 0).any():
            return self.emit_op(Op.MULTIPLY_ADD, *map(self.load_operand, (a, b, c)))
        identity = Links(np.arange(len(a)), np.arange(len(a)))
        return self.scatter_add(self._broadcast_operand(c, len(a)), identity, a, b)

    def scatter_add(
        self, into: ValueIds, links: Links, values: ValueIds, weights: Operand
    ) -> ValueIds:
        terms = self.join([into, values[links.sources]])
        link_weights = self.get_constants(self._broadcast_operand(weights, len(links.sources)))
        coefficients = np.concatenate([np.ones(len(into)), link_weights])
        is_constant = terms < 0
        coefficients[is_constant] *= self.get_constants(terms[is_constant])
        terms[is_constant] = ONE
        targets = np.concatenate([np.arange(len(into)), links.targets])
        return self.reduce_groups(Op.WEIGHTED_SUM, targets, terms, coefficients)

    def divide(self, a: ValueIds, b: ValueIds) -> ValueIds:
        return self.emit_op(Op.DIVIDE, self.load_operand(a), self.load_operand(b))

    def clip(self, values: ValueIds, low: Operand, high: Operand) -> ValueIds:
        sources = self.load_operand(values)
        low, high = (self._broadcast_operand(bound, len(values)) for bound in (low, high))
        clipped = self.emit_op(Op.CLIP, sources, self.load_operand(low), self.load_operand(high))
        if (low < 0).all() and (high < 0).all():
            clips = zip(sources, self.get_constants(low), self.get_constants(high), strict=True)
            self._constant_clips.update(zip(clipped.tolist(), clips, strict=True))
        return clipped

    def replace_zeros(self, values: ValueIds, otherwise: ValueIds) -> ValueIds:
        return self.emit_op(
            Op.REPLACE_ZERO, self.load_operand(values), self.load_operand(otherwise)
        )

    def odds(self, probabilities: ValueIds) -> ValueIds:
        """The odds of clipped values are computed as clipped odds, which is equal in float64.

        In float32 a bound such as 1 - 1e-9 rounds to 1, but its odds keep their precision.
        """
        clips = [self._constant_clips.get(value) for value in probabilities.tolist()]
        if not clips or None in clips:
            return self.emit_op(Op.ODDS, self.load_operand(probabilities))
        sources, *bounds = np.array(clips).T
        low, high = (self.load_operand(self.constant(NUMPY_OPS.odds(bound))) for bound in bounds)
        return self.emit_op(Op.ODDS, sources, low, high)

    def log(self, values: ValueIds) -> ValueIds:
        return self.emit_op(Op.FLOAT_LOG, self.load_operand(values))

    def sigmoid(self, logits: ValueIds) -> ValueIds:
        return self.emit_op(Op.SIGMOID, self.load_operand(logits))

    def scatter_max(self, into: ValueIds, links: Links, values: ValueIds) -> ValueIds:
        return self._scatter_extreme(Op.MAXIMUM, into, links, values)

    def scatter_min(self, into: ValueIds, links: Links, values: ValueIds) -> ValueIds:
        return self._scatter_extreme(Op.MINIMUM, into, links, values)

    def one_plus(self, weights: ValueIds) -> ValueIds:
        return self.emit_op(Op.SUM_PRODUCT, weights, ONE, ONE)

    def reciprocal(self, weights: ValueIds) -> ValueIds:
        return self.emit_op(Op.RECIPROCAL, weights)

    def product(self, first: ValueIds, second: ValueIds) -> ValueIds:
        return self.emit_op(Op.SUM_PRODUCT, first, second)

    def interpolate(self, start: ValueIds, end: ValueIds, fraction: ValueIds) -> ValueIds:
        difference = self.emit_op(Op.MULTIPLY_ADD, start, self.load_operand(-1.0), end)
        fraction = self.emit_op(Op.TO_FLOAT, fraction, ONE, ONE)
        result = self.emit_op(Op.MULTIPLY_ADD, difference, fraction, start)
        return self.emit_op(Op.CLIP, result, ZERO, ONE)

    def remainder(self, probabilities: ValueIds, sets: IndexArray, set_count: int) -> ValueIds:
        links = Links(np.arange(len(sets)), sets)
        remainders = self.scatter_add(np.full(set_count, ONE), links, probabilities, -1.0)
        return self.emit_op(Op.CLIP, remainders, ZERO, ONE)

    def _scatter_extreme(self, op: Op, into: ValueIds, links: Links, values: ValueIds) -> ValueIds:
        result = self.load_operand(into)
        targets, link_groups = np.unique(links.targets, return_inverse=True)
        terms = self.join([result[targets], self.load_operand(values[links.sources])])
        groups = np.concatenate([np.arange(len(targets)), link_groups])
        result[targets] = self.reduce_groups(op, groups, terms)
        return result

    def _get_ids(self, operand: Operand) -> ValueIds:
        return np.array(operand) if np.ndim(operand) else self.add_constants(operand)

    def _broadcast_operand(self, operand: Operand, count: int) -> ValueIds:
        return np.broadcast_to(self._get_ids(operand), count)

    def load_operand(self, operand: Operand) -> ValueIds:
        """Replace any constants by values that hold them, one for each distinct number."""
        values = self._get_ids(operand)
        if (is_constant := values < 0).any():
            ids, id_indices = np.unique(values[is_constant], return_inverse=True)
            numbers, number_indices = np.unique(self.get_constants(ids), return_inverse=True)
            values[is_constant] = self.load_constants(*numbers)[number_indices[id_indices]]
        return values
