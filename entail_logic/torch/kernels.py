"""Circuit queries as differentiable functions, on the CPU kernel or as tensor operations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.backends.tensor.circuit import CircuitRecorder
from entail_logic.backends.tensor.recorder import SymbolicTensor
from entail_logic.torch.cpu import CpuQueries
from entail_logic.torch.replay import RecordedFunction, create_handle, resolve_handle

_DEVICE_TYPES_WITHOUT_FLOAT64 = {"mps"}


def supports_float64(device: torch.device) -> bool:
    return device.type not in _DEVICE_TYPES_WITHOUT_FLOAT64


def to_widest_float(values: Tensor) -> Tensor:
    """Convert to float64 if the device has it, since log-weights grow large and need the digits."""
    return values.double() if supports_float64(values.device) else values.float()


class CircuitKernel:
    """The queries of one circuit.

    `log_odds`, `given` and `targets` have shape (rows, labels), and `log_factors` has shape
    (soft rules,). A method that ends in `_by_levels` runs standard tensor operations in place of
    a kernel, and can be differentiated any number of times.
    """

    def __init__(self, circuit: Evaluator) -> None:
        self.circuit, self.cpu_queries = circuit, CpuQueries(circuit)
        self._handle = create_handle(self)
        self._marginals = RecordedFunction(partial(_record_query, "marginals", circuit))
        self._log_total = RecordedFunction(partial(_record_query, "log_total", circuit))

    def __reduce__(self) -> tuple[Any, ...]:
        return CircuitKernel, (self.circuit,)

    def compute_marginals(
        self, log_odds: Tensor, log_factors: Tensor, given: Tensor | None
    ) -> Tensor:
        return _Marginals.apply(self._handle, log_odds, log_factors, given)

    def compute_mpe(self, log_odds: Tensor, log_factors: Tensor, given: Tensor | None) -> Tensor:
        return _run_query(self._handle, "mpe", [log_odds, log_factors, given])[1]

    def compute_loss(self, log_odds: Tensor, log_factors: Tensor, targets: Tensor) -> Tensor:
        """Compute -log P(targets) for each row."""
        return _Loss.apply(self._handle, log_odds, log_factors, targets)

    def compute_marginals_by_levels(
        self, log_odds: Tensor, log_factors: Tensor, given: Tensor | None
    ) -> Tensor:
        inputs = [log_odds] if given is None else [log_odds, given.to(log_odds.dtype)]
        return self._marginals(inputs, {"log_factors": log_factors})

    def compute_loss_by_levels(
        self, log_odds: Tensor, log_factors: Tensor, targets: Tensor
    ) -> Tensor:
        """Each row is evaluated with and without its targets, in one batch."""
        log_odds = to_widest_float(log_odds)
        given = torch.cat([torch.full_like(targets, torch.nan), targets]).to(log_odds.dtype)
        log_totals = self._log_total([log_odds.repeat(2, 1), given], {"log_factors": log_factors})
        log_total, target_log_total = log_totals.reshape(2, log_odds.shape[0]).unbind()
        # Raising an error would require a synchronization with the device.
        has_invalid_target = ((targets * (1 - targets)).abs() > 0).any(dim=1)
        return (log_total - target_log_total).masked_fill(has_invalid_target, torch.nan)


def _record_query(
    query: str,
    circuit: Evaluator,
    ops: CircuitRecorder,
    log_odds: SymbolicTensor,
    given: SymbolicTensor | None = None,
) -> SymbolicTensor:
    """Record a circuit query whose log-factors are the parameter "log_factors"."""
    log_factors = ops.parameter("log_factors", circuit.log_factors)
    return ops.query_circuit(query, circuit, log_odds, log_factors, given)


def _run_query(handle: str, query: str, tensors: list[Tensor | None]) -> list[Tensor]:
    """Return tensors of the shapes (rows,), (rows, labels) and (rows, soft rules).

    Only torch.compile needs the operator, which would double the time of a small batch.
    """
    run = _query_operator if torch.compiler.is_compiling() else _dispatch_query
    return run(handle, query, tensors)


def _dispatch_query(handle: str, query: str, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return resolve_handle(handle).cpu_queries.run(query, tensors)


@torch.library.custom_op("entail_logic::query", mutates_args=())
def _query_operator(handle: str, query: str, tensors: list[Tensor | None]) -> list[Tensor]:
    assert tensors[0] is not None
    results = _dispatch_query(handle, query, tensors)
    return [result.to(tensors[0].dtype).contiguous() for result in results]


@_query_operator.register_fake
def _allocate_query_results(handle: str, query: str, tensors: list[Tensor]) -> list[Tensor]:
    (row_count, label_count), soft_rule_count = tensors[0].shape, len(tensors[1])
    shapes = (row_count,), (row_count, label_count), (row_count, soft_rule_count)
    return [tensors[0].new_empty(shape) for shape in shapes]


def _backpropagate_by_levels(
    function: Callable[..., Tensor], context: Any, output_gradient: Tensor
) -> tuple[Tensor | None, ...]:
    """Compute gradients that are differentiable themselves, as `create_graph=True` requires."""
    log_odds, log_factors, given = context.saved_tensors[:3]
    is_needed = context.needs_input_grad[1:3]
    inputs = [x for x, needed in zip((log_odds, log_factors), is_needed, strict=True) if needed]
    output = function(log_odds, log_factors, given)
    gradients = iter(
        torch.autograd.grad(output, inputs, output_gradient.to(output.dtype), create_graph=True)
    )
    return None, *(next(gradients) if needed else None for needed in is_needed), None


class _Marginals(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, handle: str, *tensors: Tensor | None) -> Tensor:
        context.handle = handle
        if not torch.compiler.is_compiling():
            context.kernel = resolve_handle(handle)  # keeps it alive until the backward pass
        context.save_for_backward(*tensors)
        return _run_query(handle, "marginals", list(tensors))[1]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            function = context.kernel.compute_marginals_by_levels
            return _backpropagate_by_levels(function, context, gradient)
        # The Jacobian is symmetric, so its product with the gradient is a directional derivative.
        tensors = [*context.saved_tensors, gradient]
        _, log_odds_gradient, log_factor_gradients = _run_query(context.handle, "jvp", tensors)
        return None, log_odds_gradient, log_factor_gradients.sum(0), None


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, handle: str, log_odds: Tensor, log_factors: Tensor, targets: Tensor
    ) -> Tensor:
        if not torch.compiler.is_compiling():
            context.kernel = resolve_handle(handle)
        loss, *gradients = _run_query(handle, "loss", [log_odds, log_factors, targets])
        context.save_for_backward(log_odds, log_factors, targets, *gradients)
        return loss.to(log_odds.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            function = context.kernel.compute_loss_by_levels
            return _backpropagate_by_levels(function, context, gradient)
        *_, log_odds_gradients, log_factor_gradients = context.saved_tensors
        gradient, log_factor_gradient = gradient.unsqueeze(1), None
        if context.needs_input_grad[2]:
            log_factor_gradient = (gradient * log_factor_gradients).sum(0)
        return None, gradient * log_odds_gradients, log_factor_gradient, None
