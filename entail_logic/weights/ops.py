"""The array operations in which the pipeline's stages are written, and their NumPy backend.

Each stage is written once against `ArrayOps`, and every backend runs it: NumPy, the CPU kernel,
PyTorch, ONNX and interval arithmetic. A value is a batch of shape (rows, columns).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

# A backend's own batch type. A float or a constant has the same value in every row.
type Values = Any
type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.intp]

MIN_WEIGHT = 1e-12  # lower bound on p and 1 - p, so that scores of 0 and 1 have finite odds
MAX_LOGIT = -float(np.log(MIN_WEIGHT))


class Links(NamedTuple):
    """Pairs of source and target column indices, sorted by target."""

    sources: IndexArray
    targets: IndexArray

    @classmethod
    def from_pairs(cls, pairs: ArrayLike) -> Links:
        """Build links from (source, target) pairs. The sort is stable."""
        array = np.asarray(pairs, np.intp).reshape(-1, 2)
        array = array[np.argsort(array[:, 1], kind="stable")]
        return cls(array[:, 0].copy(), array[:, 1].copy())

    @classmethod
    def from_weighted_pairs(
        cls, entries: Sequence[tuple[int, int, float]]
    ) -> tuple[Links, FloatArray]:
        """Build links and their weights from the nonzero (source, target, weight) entries."""
        table = np.array([entry for entry in entries if entry[2]], float).reshape(-1, 3)
        table = table[np.argsort(table[:, 1], kind="stable")]
        return cls.from_pairs(table[:, :2]), table[:, 2].copy()


class ArrayOps(Protocol):
    """The operations that a backend provides."""

    tolerance: float  # the largest violation of a linear bound that counts as rounding error

    def constant(self, numbers: FloatArray) -> Values:
        """Return a batch with one number for each column."""

    def parameter(self, name: str, numbers: FloatArray) -> Values:
        """Return a fitted constant, which a backend may expose for training."""

    def take(self, values: Values, columns: IndexArray) -> Values:
        """Select columns."""

    def join(self, parts: Sequence[Values]) -> Values:
        """Concatenate the columns of `parts`."""

    def multiply_add(self, a: Values, b: Values, c: Values) -> Values:
        """Compute a * b + c."""

    def divide(self, a: Values, b: Values) -> Values:
        """Compute a / b."""

    def clip(self, values: Values, low: Values, high: Values) -> Values:
        """Limit `values` to [low, high]."""

    def replace_zeros(self, values: Values, otherwise: Values) -> Values:
        """Return `values`, with `otherwise` where they are exactly 0."""

    def odds(self, probabilities: Values) -> Values:
        """Compute p / (1 - p), with numerator and denominator at least MIN_WEIGHT."""

    def log(self, values: Values) -> Values:
        """Compute the natural logarithm."""

    def sigmoid(self, logits: Values) -> Values:
        """Compute the logistic function of logits in [-MAX_LOGIT, MAX_LOGIT]."""

    def scatter_add(self, into: Values, links: Links, values: Values, weights: Values) -> Values:
        """Add weight * values[source] to into[target] for each link."""

    def scatter_max(self, into: Values, links: Links, values: Values) -> Values:
        """Set into[target] to its maximum with values[source] for each link."""

    def scatter_min(self, into: Values, links: Links, values: Values) -> Values:
        """Set into[target] to its minimum with values[source] for each link."""


def subtract(ops: ArrayOps, left: Values, right: Values) -> Values:
    """Compute left - right. `left` may be a float."""
    return ops.multiply_add(right, -1.0, left)


def multiply(ops: ArrayOps, left: Values, right: Values) -> Values:
    """Compute left * right. `right` may be a float."""
    return ops.multiply_add(left, right, 0.0)


def merge_columns(ops: ArrayOps, *parts: tuple[Values, IndexArray]) -> Values:
    """Assemble one batch from (values, column indices) parts that partition its columns."""
    order = np.argsort(np.concatenate([columns for _, columns in parts]))
    return ops.take(ops.join([values for values, _ in parts]), order)


def replace_columns(
    ops: ArrayOps, values: Values, column_count: int, columns: IndexArray, replacement: Values
) -> Values:
    """Return `values`, which has `column_count` columns, with `replacement` in `columns`."""
    if not len(columns):
        return values
    kept = np.setdiff1d(np.arange(column_count), columns)
    return merge_columns(ops, (ops.take(values, kept), kept), (replacement, columns))


class NumpyOps:
    """The reference implementation of `ArrayOps`."""

    tolerance = 1e-12

    take = staticmethod(lambda values, columns: values[..., columns])
    multiply_add = staticmethod(lambda a, b, c: a * b + c)
    divide = staticmethod(np.divide)
    clip = staticmethod(np.clip)
    log = staticmethod(np.log)

    def constant(self, numbers: FloatArray) -> Values:
        return numbers[None]

    def parameter(self, name: str, numbers: FloatArray) -> Values:
        return numbers[None]

    def join(self, parts: Sequence[Values]) -> Values:
        row_count = _broadcast_row_count(*parts)
        return np.hstack([np.broadcast_to(part, (row_count, part.shape[1])) for part in parts])

    def replace_zeros(self, values: Values, otherwise: Values) -> Values:
        return np.where(values == 0, otherwise, values)

    def odds(self, probabilities: Values) -> Values:
        return np.maximum(probabilities, MIN_WEIGHT) / np.maximum(1 - probabilities, MIN_WEIGHT)

    def sigmoid(self, logits: Values) -> Values:
        return 1 / (1 + np.exp(-logits))

    def scatter_add(self, into: Values, links: Links, values: Values, weights: Values) -> Values:
        entries = np.broadcast_to(weights, (1, len(links.sources)))[0]
        return into + values @ sparse.csc_array((entries, links), (values.shape[1], into.shape[1]))

    def scatter_max(self, into: Values, links: Links, values: Values) -> Values:
        return _scatter_reduce(np.maximum, into, links, values)

    def scatter_min(self, into: Values, links: Links, values: Values) -> Values:
        return _scatter_reduce(np.minimum, into, links, values)


NUMPY_OPS = NumpyOps()


def _broadcast_row_count(*parts: Values) -> int:
    return np.broadcast_shapes(*((len(part),) for part in parts))[0]


def _scatter_reduce(reduction: np.ufunc, into: Values, links: Links, values: Values) -> Values:
    shape = _broadcast_row_count(into, values), into.shape[1]
    result = np.array(np.broadcast_to(into, shape), order="F")
    targets, starts = np.unique(links.targets, return_index=True)
    if len(targets):
        reduced = reduction.reduceat(values[:, links.sources], starts, axis=1)
        result[:, targets] = reduction(result[:, targets], reduced)
    return result
