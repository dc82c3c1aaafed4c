"""Converting a recording to an ONNX model, in standard operators with no scatter and no loop."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from entail_logic import __version__
from entail_logic.backends.tensor.recorder import Operation, Recording, Segments
from entail_logic.utils.errors import EntailError
from entail_logic.weights.ops import MIN_WEIGHT

MIN_OPSET = 17
_AXES_INPUT_OPSET = 18  # from here ReduceMax and ReduceMin take their axes as an input
_ELEMENTWISE_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "log": "Log",
    "exp": "Exp",
    "sigmoid": "Sigmoid",
}
_REDUCE_OPERATORS = {
    "segment_sum": "ReduceSum",
    "segment_max": "ReduceMax",
    "segment_min": "ReduceMin",
}


class OnnxOutput(NamedTuple):
    """An output of shape (rows, `column_count`). A row with invalid scores is `invalid_value`."""

    name: str
    column_count: int
    invalid_value: np.float32 | np.int64  # its type is that of the output


def validate_opset(opset: int) -> None:
    """Raise an `EntailError` unless `opset` is a version that can be written."""
    max_opset = onnx.defs.onnx_opset_version()
    if not isinstance(opset, int) or not MIN_OPSET <= opset <= max_opset:
        raise EntailError(
            f"opset= must be an integer from {MIN_OPSET} to {max_opset}, got {opset!r}."
        )


def build_onnx_model(
    recording: Recording, outputs: Sequence[OnnxOutput], metadata: Mapping[str, str], opset: int
) -> onnx.ModelProto:
    """Build a model with the float32 input "scores". It computes in float64, as logs grow large."""
    builder = _GraphBuilder(opset)
    add_node = builder.add_node
    names = {0: add_node("Cast", add_node("Transpose", "scores"), to=TensorProto.DOUBLE)}
    for operation in recording.operations:
        results = builder.add_operation(operation, *(names[id] for id in operation.operands))
        results = [results] if isinstance(results, str) else results
        names.update(zip(operation.results, results, strict=True))

    is_valid_row = builder.add_score_validation("scores")
    output_infos = []
    for id, (name, column_count, invalid_value) in zip(recording.outputs, outputs, strict=True):
        element_type = helper.np_dtype_to_tensor_dtype(invalid_value.dtype)
        values = add_node("Transpose", add_node("Cast", names[id], to=element_type))
        add_node("Where", is_valid_row, values, invalid_value)
        builder.nodes[-1].output[0] = name
        output_infos.append(
            helper.make_tensor_value_info(name, element_type, ["rows", column_count])
        )
    input_shape: list[str | int] = ["rows", recording.input_widths[0]]
    input_info = helper.make_tensor_value_info("scores", TensorProto.FLOAT, input_shape)
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model(
        helper.make_graph(builder.nodes, "rules", [input_info], output_infos, builder.constants),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),  # older runtimes refuse newer versions
        producer_name="entail-logic",
        producer_version=__version__,
    )
    helper.set_model_props(model, dict(metadata))
    return model


class _GraphBuilder:
    def __init__(self, opset: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._opset = opset
        # The prefix avoids name collisions with a model that this one is composed with.
        self._names = (f"el_{index}" for index in count())

    def add_node(self, operator: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Add a node, and return its output's name. An input that is not a name is a constant."""
        names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, names, [next(self._names)], **attributes))
        return self.nodes[-1].output[0]

    def add_score_validation(self, scores: str) -> str:
        """Add a boolean of shape (rows, 1): whether all scores are in [0, 1]. NaN is not."""
        add_node = self.add_node
        is_in_range = add_node(
            "And",
            add_node("GreaterOrEqual", scores, np.float32(0)),
            add_node("LessOrEqual", scores, np.float32(1)),
        )
        flags = add_node("Cast", is_in_range, to=TensorProto.FLOAT)
        return add_node("Cast", self._add_reduction("ReduceMin", flags, 1), to=TensorProto.BOOL)

    def add_operation(self, operation: Operation, *inputs: str) -> str | list[str]:
        """Add the nodes of `operation`, and return the names of its results."""
        add_node, attribute = self.add_node, operation.attribute
        match operation.name, inputs:
            case "constant", _:
                return self._add_constant(attribute)
            case "parameter", _:
                return self._add_constant(attribute[1])
            case "zeros", (template,):
                shape = add_node("Concat", [1], add_node("Shape", template, start=1), axis=0)
                zero = numpy_helper.from_array(np.zeros(1))
                return add_node("ConstantOfShape", shape, value=zero)
            case "take", (values,):
                return add_node("Gather", values, attribute.astype(np.int32))
            case "join", _:
                return add_node("Concat", *inputs, axis=0)
            case "split", (values,):
                add_node("Split", values, attribute)
                self.nodes[-1].output.extend(next(self._names) for _ in attribute[1:])
                return list(self.nodes[-1].output)
            case "clip", (values, low, high):
                return add_node("Min", add_node("Max", values, low), high)
            case "greater", _:
                return add_node("Cast", add_node("Greater", *inputs), to=TensorProto.DOUBLE)
            case "replace_zeros", (values, otherwise):
                is_zero = add_node("Cast", add_node("Equal", values, 0.0), to=TensorProto.DOUBLE)
                return add_node("Add", values, add_node("Mul", is_zero, otherwise))
            case "odds", (probabilities,):
                weights = probabilities, add_node("Sub", 1.0, probabilities)
                return add_node("Div", *(add_node("Max", x, MIN_WEIGHT) for x in weights))
            case "logaddexp", _:
                maximum = add_node("Max", *inputs)
                ratio = add_node("Exp", add_node("Sub", add_node("Min", *inputs), maximum))
                return add_node("Add", maximum, add_node("Log", add_node("Add", ratio, 1.0)))
            case name, _ if name in _REDUCE_OPERATORS:
                return self._reduce_segments(_REDUCE_OPERATORS[name], attribute, *inputs)
        return add_node(_ELEMENTWISE_OPERATORS[operation.name], *inputs)

    def _reduce_segments(
        self, operator: str, segments: Segments, values: str, weights: str | None = None
    ) -> str:
        """Gather the segments of each length into a block, and reduce its middle axis."""
        add_node, parts = self.add_node, []
        lengths = np.bincount(segments.targets)
        starts = np.cumsum(lengths) - lengths
        for length in np.unique(lengths):
            entries = starts[lengths == length, None] + np.arange(length)
            block = add_node("Gather", values, segments.sources[entries].astype(np.int32))
            if weights is not None:
                factors = add_node("Gather", weights, entries)
                factors = add_node("Transpose", factors, perm=[0, 2, 1])
                parts.append(add_node("Squeeze", add_node("MatMul", factors, block), [1]))
            elif length == 1:
                parts.append(add_node("Squeeze", block, [1]))
            else:
                parts.append(self._add_reduction(operator, block, keepdims=0))
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.argsort(lengths, kind="stable")).astype(np.int32)
        return add_node("Gather", add_node("Concat", *parts, axis=0), order)

    def _add_reduction(self, operator: str, values: str, keepdims: int) -> str:
        """Reduce axis 1."""
        if operator == "ReduceSum" or self._opset >= _AXES_INPUT_OPSET:
            return self.add_node(operator, values, [1], keepdims=keepdims)
        return self.add_node(operator, values, axes=[1], keepdims=keepdims)

    def _add_constant(self, numbers: ArrayLike) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(numbers), next(self._names)))
        return self.constants[-1].name
