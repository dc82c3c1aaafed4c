"""Running recorded functions as PyTorch operations, on any device and with any derivative."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.backends.tensor.circuit import CircuitRecorder
from entail_logic.backends.tensor.recorder import Recording
from entail_logic.weights.ops import MIN_WEIGHT

_TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-6}
_OBJECTS_BY_HANDLE: WeakValueDictionary[str, Any] = WeakValueDictionary()


def create_handle(instance: object) -> str:
    """Return a name for `instance`, since torch.compile passes strings but not objects."""
    handle = uuid.uuid4().hex
    _OBJECTS_BY_HANDLE[handle] = instance
    return handle


def resolve_handle(handle: str) -> Any:
    """Return the object that `create_handle` named."""
    return _OBJECTS_BY_HANDLE[handle]


def is_transforming() -> bool:
    """Whether torch.export, torch.jit or torch.func is tracing. They need standard operators."""
    return (
        torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


class RecordedFunction:
    """`function(ops, *inputs)` on tensors of shape (rows, columns), recorded on first use.

    `create_kernel` is that of `CircuitRecorder`, and its results are `CircuitKernel`s.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        create_kernel: Callable[[Evaluator], object] | None = None,
    ) -> None:
        self._function, self._create_kernel = function, create_kernel
        self._handle = create_handle(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordedFunction, (self._function, self._create_kernel)

    def __call__(self, inputs: Sequence[Tensor], parameters: Mapping[str, Tensor]) -> Tensor:
        """Run the function. `parameters` replace the recorded ones of the same names."""
        widths = tuple(int(tensor.shape[1]) for tensor in inputs)
        device, dtype = inputs[0].device, inputs[0].dtype
        if is_transforming() and not torch.compiler.is_dynamo_compiling():
            # The constants are created as fake or wrapped tensors, which must not be cached.
            return self.create_replay(widths, device, dtype).run(inputs, parameters)
        attribute_name = _cache_replay(self._handle, widths, device, dtype)
        return getattr(self, attribute_name).run(inputs, parameters)

    def create_replay(
        self, widths: tuple[int, ...], device: torch.device, dtype: torch.dtype
    ) -> Replay:
        recorder = CircuitRecorder(widths, _TOLERANCES[dtype], self._create_kernel)
        return Replay(recorder.record(self._function), device, dtype)


@torch.compiler.assume_constant_result
def _cache_replay(
    handle: str, widths: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> str:
    """Store a `Replay` as an attribute of a `RecordedFunction`, and return the attribute's name.

    torch.compile calls this without tracing it, provided that only plain values go in and out.
    """
    function = resolve_handle(handle)
    attribute_name = f"_replay_{len(widths)}_{device.type}_{device.index}_{dtype.itemsize}"
    if not hasattr(function, attribute_name):
        with torch.inference_mode(False):  # inference tensors could not be used in training later
            setattr(function, attribute_name, function.create_replay(widths, device, dtype))
    return attribute_name


class Replay:
    """A recording with one output, and its constants on a device."""

    def __init__(self, recording: Recording, device: torch.device, dtype: torch.dtype) -> None:
        def move_to_device(attribute: Any) -> Any:
            if isinstance(attribute, np.ndarray):
                is_float = attribute.dtype.kind == "f"
                return torch.tensor(attribute, dtype=dtype if is_float else None, device=device)
            if isinstance(attribute, tuple):
                return list(map(move_to_device, attribute))
            return attribute

        (self._output,) = recording.outputs
        self._operations, live_ids = [], {self._output}
        for name, operands, results, attribute in reversed(recording.operations):
            last_uses = tuple(set(operands) - live_ids)
            live_ids.update(operands)
            self._operations.append((name, operands, results, move_to_device(attribute), last_uses))
        self._operations.reverse()

    def run(self, inputs: Sequence[Tensor], parameters: Mapping[str, Tensor]) -> Tensor:
        tensors = {id: tensor.T.contiguous() for id, tensor in enumerate(inputs)}
        for name, operands, results, attribute, last_uses in self._operations:
            arguments = [tensors[id] for id in operands]
            if name == "parameter":
                parameter_name, result = attribute
                if parameter_name in parameters:
                    result = parameters[parameter_name].to(result.dtype)[:, None]
            elif attribute is None:
                result = _IMPLEMENTATIONS[name](*arguments)
            else:
                result = _IMPLEMENTATIONS[name](attribute, *arguments)
            for id, tensor in zip(results, result if name == "split" else [result], strict=True):
                tensors[id] = tensor
            for id in last_uses:
                del tensors[id]
        return tensors[self._output].T


def _sum_segments(segments: list[Any], values: Tensor, weights: Tensor | None = None) -> Tensor:
    sources, targets, segment_count = segments
    terms = values.index_select(0, sources)
    terms = terms if weights is None else terms * weights
    return terms.new_zeros(segment_count, terms.shape[1]).index_add(0, targets, terms)


def _max_segments(segments: list[Any], values: Tensor) -> Tensor:
    sources, targets, segment_count = segments
    terms = values.index_select(0, sources)
    initial = terms.new_full((segment_count, terms.shape[1]), -torch.inf)
    return initial.scatter_reduce(0, targets[:, None].expand_as(terms), terms, "amax")


def _compute_logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """The second derivative of `torch.logaddexp` is NaN where `a` and `b` are far apart."""
    shift = torch.maximum(a.detach(), b.detach())
    return shift + ((a - shift).exp() + (b - shift).exp()).log()


def _compute_odds(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=MIN_WEIGHT) / (1 - probabilities).clamp(min=MIN_WEIGHT)


def _clip(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The gradient of `torch.clamp` is 0 for every operand where all three are equal."""
    return torch.where(values < low, low, torch.where(values > high, high, values))


def _run_kernel(method_name: str) -> Callable[..., Tensor]:
    def run(
        kernel: Any, log_odds: Tensor, log_factors: Tensor, given: Tensor | None = None
    ) -> Tensor:
        method = getattr(kernel, method_name)
        return method(log_odds.T, log_factors[:, 0], None if given is None else given.T).T

    return run


# An operation's attribute, if it has one, is passed before its operands.
_IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "constant": lambda numbers: numbers,
    "zeros": lambda template: template.new_zeros(1, template.shape[1]),
    "take": lambda columns, values: values.index_select(0, columns),
    "join": lambda *parts: torch.cat(parts),
    "split": lambda widths, values: values.split(widths),
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "clip": _clip,
    "greater": lambda a, b: (a > b).to(a.dtype),
    "replace_zeros": lambda values, otherwise: torch.where(values == 0, otherwise, values),
    "apply_given": lambda values, given: torch.where(given.isnan(), values, given),
    "odds": _compute_odds,
    "log": torch.log,
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "logaddexp": _compute_logaddexp,
    "segment_sum": _sum_segments,
    "segment_max": _max_segments,
    "segment_min": lambda segments, values: -_max_segments(segments, -values),
    "marginals": _run_kernel("compute_marginals"),
    "mpe": _run_kernel("compute_mpe"),
}
