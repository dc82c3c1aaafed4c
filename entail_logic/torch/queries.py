"""A layer's queries: the pipeline's stages on logits, and the choice of how to run them."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from entail_logic.backends.tensor.circuit import CircuitRecorder
from entail_logic.backends.tensor.recorder import SymbolicTensor
from entail_logic.inference.ops import KernelFunction
from entail_logic.inference.stages import CircuitStages
from entail_logic.torch import kernels
from entail_logic.torch.parameters import STRENGTH_LOGIT, extract_parameters, get_strength_logits
from entail_logic.torch.replay import RecordedFunction


class StageQuery:
    """The method `name` of `stages`, as a function of logits and optional given labels.

    It runs in one of three ways:

    - as one program for the CPU kernel, if no derivative is needed;
    - as tensor operations around a `CircuitKernel`;
    - as tensor operations only, if `use_kernel` is false.
    """

    def __init__(self, stages: CircuitStages, name: str) -> None:
        self._stages, self._name = stages, name
        record = partial(_record_stage, stages, name)
        self._by_levels = RecordedFunction(record)
        self._with_kernels = RecordedFunction(record, kernels.CircuitKernel)

    def __reduce__(self) -> tuple[Any, ...]:
        return StageQuery, (self._stages, self._name)

    def __call__(
        self,
        logits: Tensor,
        given: Tensor | None,
        parameters: Mapping[str, Tensor],
        use_kernel: bool,
    ) -> Tensor:
        inputs = [logits] if given is None else [logits, given]
        if use_kernel and given is None and self._can_run_program(logits, parameters):
            scores = logits.double().sigmoid().numpy(force=True)
            return torch.from_numpy(self._cpu_function([scores], torch.get_num_threads()))
        function = self._with_kernels if use_kernel else self._by_levels
        return function([kernels.to_widest_float(tensor) for tensor in inputs], parameters)

    def _can_run_program(self, logits: Tensor, parameters: Mapping[str, Tensor]) -> bool:
        """The program has constant weights, no derivatives, and does not propagate NaN."""
        if _needs_autograd(logits, *parameters.values()) or logits.sum().isnan():
            return False
        return all(map(torch.equal, parameters.values(), self._initial_values, strict=True))

    @cached_property
    def _initial_values(self) -> list[Tensor]:
        return list(map(torch.from_numpy, extract_parameters(self._stages.transform).values()))

    @cached_property
    def _cpu_function(self) -> KernelFunction:
        return KernelFunction(getattr(self._stages, self._name), len(self._stages.transform.names))


def record_log_odds(
    stages: CircuitStages, ops: CircuitRecorder, logits: SymbolicTensor
) -> SymbolicTensor:
    """Record the calibrated log-odds that the circuit reads."""
    return stages.transform.compute_circuit_inputs(ops, ops.sigmoid(logits))[1]


def _record_stage(
    stages: CircuitStages,
    name: str,
    ops: CircuitRecorder,
    logits: SymbolicTensor,
    given: SymbolicTensor | None = None,
) -> SymbolicTensor:
    strength_logits = ops.parameter(STRENGTH_LOGIT, get_strength_logits(stages.transform))
    ops.trained_log_factors = ops.apply("subtract", 0.0, ops.apply("logaddexp", strength_logits, 0))
    ops.trained_circuits = stages.circuit, stages.joint_circuit
    result = getattr(stages, name)(ops, ops.sigmoid(logits), given)
    # A decision cannot agree with given labels that violate a mined rule, unless they are copied.
    return result if given is None else ops.apply_given(result, given)


def _needs_autograd(*tensors: Tensor) -> bool:
    """Whether the operations must be visible to autograd or to torch.compile."""
    return (
        torch.compiler.is_compiling()
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
    )
