"""Recording a computation as a list of tensor operations.

A tensor has shape (columns, rows), the transpose of a batch, so that selecting columns copies
contiguous memory. The row axis of a constant has length 1.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from entail_logic.weights.ops import FloatArray, IndexArray, Links

type TensorOperand = SymbolicTensor | float
type Reduction = Literal["sum", "max", "min"]


class SymbolicTensor(NamedTuple):
    """The result of a recorded operation."""

    id: int
    column_count: int
    has_rows: bool  # False if it depends only on constants and parameters


class Operation(NamedTuple):
    """`operands` and `results` are tensor ids. `attribute` is a static argument, if it has one."""

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    attribute: Any = None


class Segments(NamedTuple):
    """Column `sources[i]` is reduced into `targets[i]`. Targets are sorted, and have no gaps."""

    sources: IndexArray
    targets: IndexArray
    segment_count: int


class Recording(NamedTuple):
    """The inputs have the ids 0, 1 and so on."""

    input_widths: tuple[int, ...]
    operations: list[Operation]
    outputs: list[int]


class Recorder:
    """`ArrayOps` that record operations, for inputs with `input_widths` columns each."""

    def __init__(self, input_widths: Sequence[int], tolerance: float = 1e-12) -> None:
        self.tolerance = tolerance
        self._input_widths = tuple(input_widths)
        self._operations: list[Operation] = []
        self._tensor_count = len(input_widths)
        self._results: dict[Hashable, list[SymbolicTensor]] = {}  # for common subexpressions
        self._constants: dict[int, FloatArray] = {}
        self._zero_column = self.emit_op("zeros", [SymbolicTensor(0, 1, True)], 1)

    def record(self, function: Callable[..., SymbolicTensor | list[SymbolicTensor]]) -> Recording:
        """Record the operations that the outputs of `function(self, *inputs)` depend on."""
        inputs = (SymbolicTensor(id, width, True) for id, width in enumerate(self._input_widths))
        result = function(self, *inputs)
        tensors = result if isinstance(result, list) else [result]
        outputs = [self.broadcast_rows(tensor).id for tensor in tensors]
        live_ids, live_operations = set(outputs), []
        for operation in reversed(self._operations):
            if not live_ids.isdisjoint(operation.results):
                live_ids.update(operation.operands)
                live_operations.append(operation)
        return Recording(self._input_widths, live_operations[::-1], outputs)

    def emit_op(
        self,
        name: str,
        operands: Sequence[SymbolicTensor],
        column_count: int,
        attribute: Any = None,
    ) -> SymbolicTensor:
        """Record an operation that has one result, unless an equal one is recorded already."""
        operand_ids = tuple(operand.id for operand in operands)
        key = name, operand_ids, _to_hashable(attribute)
        if key not in self._results:
            result = self._create_tensor(column_count, any(x.has_rows for x in operands))
            self._operations.append(Operation(name, operand_ids, (result.id,), attribute))
            self._results[key] = [result]
        return self._results[key][0]

    def apply(self, name: str, *operands: TensorOperand) -> SymbolicTensor:
        """Record an elementwise operation. An operand with one column is broadcast."""
        tensors = [self._to_tensor(operand) for operand in operands]
        (column_count,) = np.broadcast_shapes(*((tensor.column_count,) for tensor in tensors))
        return self.emit_op(name, tensors, column_count)

    def constant(self, numbers: FloatArray) -> SymbolicTensor:
        numbers = np.array(numbers, float)
        result = self.emit_op("constant", [], len(numbers), numbers[:, None])
        self._constants[result.id] = numbers
        return result

    def get_constant(self, tensor: SymbolicTensor) -> FloatArray | None:
        """Return the numbers of `tensor` if it is a constant."""
        return self._constants.get(tensor.id)

    def parameter(self, name: str, numbers: FloatArray) -> SymbolicTensor:
        attribute = name, np.array(numbers, float)[:, None]
        return self.emit_op("parameter", [], len(numbers), attribute)

    def take(self, values: SymbolicTensor, columns: IndexArray) -> SymbolicTensor:
        if np.array_equal(columns, np.arange(values.column_count)):
            return values
        if not len(columns):
            return self.constant(np.empty(0))
        return self.emit_op("take", [values], len(columns), np.array(columns, np.int64))

    def join(self, parts: Sequence[SymbolicTensor]) -> SymbolicTensor:
        parts = [part for part in parts if part.column_count] or parts[:1]
        if any(part.has_rows for part in parts):
            parts = [self.broadcast_rows(part) for part in parts]
        if len(parts) == 1:
            return parts[0]
        return self.emit_op("join", parts, sum(part.column_count for part in parts))

    def split(self, values: SymbolicTensor, widths: Sequence[int]) -> list[SymbolicTensor]:
        """Split `values` into consecutive parts with `widths` columns each."""
        if len(widths) == 1:
            return [values]
        key = "split", (values.id,), tuple(widths)
        if key not in self._results:
            parts = [self._create_tensor(width, values.has_rows) for width in widths]
            part_ids = tuple(part.id for part in parts)
            self._operations.append(Operation("split", (values.id,), part_ids, list(widths)))
            self._results[key] = parts
        return self._results[key]

    def broadcast_rows(self, values: SymbolicTensor) -> SymbolicTensor:
        """Repeat a constant for each row of the inputs."""
        return values if values.has_rows else self.apply("add", values, self._zero_column)

    def multiply_add(self, a: TensorOperand, b: TensorOperand, c: TensorOperand) -> SymbolicTensor:
        if b == -1:
            return self.apply("subtract", c, a)
        product = self._to_tensor(a) if b == 1 else self.apply("multiply", a, b)
        return product if c == 0 else self.apply("add", product, c)

    def divide(self, a: SymbolicTensor, b: SymbolicTensor) -> SymbolicTensor:
        return self.apply("divide", a, b)

    def clip(
        self, values: SymbolicTensor, low: TensorOperand, high: TensorOperand
    ) -> SymbolicTensor:
        return self.apply("clip", values, low, high)

    def replace_zeros(self, values: SymbolicTensor, otherwise: SymbolicTensor) -> SymbolicTensor:
        return self.apply("replace_zeros", values, otherwise)

    def apply_given(self, values: TensorOperand, given: SymbolicTensor) -> SymbolicTensor:
        return self.apply("apply_given", values, given)

    def odds(self, probabilities: SymbolicTensor) -> SymbolicTensor:
        return self.apply("odds", probabilities)

    def log(self, values: SymbolicTensor) -> SymbolicTensor:
        return self.apply("log", values)

    def exp(self, values: SymbolicTensor) -> SymbolicTensor:
        return self.apply("exp", values)

    def sigmoid(self, logits: SymbolicTensor) -> SymbolicTensor:
        return self.apply("sigmoid", logits)

    def sum_segments(
        self, target_count: int, links: Links, values: SymbolicTensor, *weights: SymbolicTensor
    ) -> SymbolicTensor:
        """Sum the sources of each of `target_count` targets, times `weights` if there are any."""
        if not len(links.targets):
            return self.constant(np.zeros(target_count))
        targets, sums = self._reduce_segments("sum", links, values, *weights)
        return self._scatter(self._zero_column, np.zeros(target_count, np.intp), targets, sums)

    def scatter_add(
        self, into: SymbolicTensor, links: Links, values: SymbolicTensor, weights: TensorOperand
    ) -> SymbolicTensor:
        if isinstance(weights, SymbolicTensor):
            sums = self.sum_segments(into.column_count, links, values, weights)
            return self.apply("add", sums, into)
        return self.multiply_add(self.sum_segments(into.column_count, links, values), weights, into)

    def scatter_max(
        self, into: SymbolicTensor, links: Links, values: SymbolicTensor
    ) -> SymbolicTensor:
        return self._scatter_extremum("max", into, links, values)

    def scatter_min(
        self, into: SymbolicTensor, links: Links, values: SymbolicTensor
    ) -> SymbolicTensor:
        return self._scatter_extremum("min", into, links, values)

    def _scatter_extremum(
        self, reduction: Reduction, into: SymbolicTensor, links: Links, values: SymbolicTensor
    ) -> SymbolicTensor:
        if not len(links.targets):
            return into
        targets, extrema = self._reduce_segments(reduction, links, values)
        name = "maximum" if reduction == "max" else "minimum"
        extrema = self.apply(name, self.take(into, targets), extrema)
        return self._scatter(into, np.arange(into.column_count), targets, extrema)

    def _reduce_segments(
        self, reduction: Reduction, links: Links, values: SymbolicTensor, *weights: SymbolicTensor
    ) -> tuple[IndexArray, SymbolicTensor]:
        """Return the distinct targets, and the reduction of each one's sources."""
        targets, segment_ids = np.unique(links.targets, return_inverse=True)
        if len(targets) == len(links.targets) and not weights:
            return targets, self.take(values, links.sources)
        sources = links.sources.astype(np.int64)
        segments = Segments(sources, segment_ids.astype(np.int64), len(targets))
        name = f"segment_{reduction}"
        return targets, self.emit_op(name, [values, *weights], len(targets), segments)

    def _scatter(
        self,
        defaults: SymbolicTensor,
        columns: IndexArray,
        targets: IndexArray,
        updates: SymbolicTensor,
    ) -> SymbolicTensor:
        """Select `columns` of `defaults`, with `updates` at the indices `targets`."""
        if len(targets) == len(columns):
            return updates
        columns[targets] = defaults.column_count + np.arange(len(targets))
        return self.take(self.join([defaults, updates]), columns)

    def _to_tensor(self, operand: TensorOperand) -> SymbolicTensor:
        if isinstance(operand, SymbolicTensor):
            return operand
        return self.constant(np.array([operand]))

    def _create_tensor(self, column_count: int, has_rows: bool) -> SymbolicTensor:
        self._tensor_count += 1
        return SymbolicTensor(self._tensor_count - 1, column_count, has_rows)


def _to_hashable(attribute: Any) -> Hashable:
    if isinstance(attribute, np.ndarray):
        return attribute.tobytes()
    return tuple(map(_to_hashable, attribute)) if isinstance(attribute, tuple) else attribute
