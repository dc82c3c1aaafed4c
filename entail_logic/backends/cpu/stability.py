"""Static analysis of whether a program stays within 1e-5 of its float64 result in float32."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from entail_logic.backends.cpu.interpreter import FLOAT32_LIMIT
from entail_logic.backends.cpu.opcodes import Op
from entail_logic.backends.cpu.passes import InstructionRun, ValueIds
from entail_logic.compiler.graph import ONE, ZERO
from entail_logic.utils.jit import kernel

_SELECTION_OPS = (Op.CLIP, Op.REPLACE_ZERO, Op.MAXIMUM, Op.MINIMUM)
_FLOAT64_ONLY_OPS = (Op.OVERRIDE, Op.MAX_PRODUCT, Op.FALSE_WEIGHT, Op.LOG)
_MAX_FLOAT32_LOGARITHM = 1e3
_MAX_COMPLEMENT_ERROR = 1e-6  # relative, in 1 - c for a constant c that is rounded to float32

# Equal scores make all additions round the same way, each by up to 2**-24.
_MAX_ADDITIONS = 1e-5 * 2**24
_MAX_SIGMOID_SLOPE = 0.25  # the change in a probability per relative change in its odds
# A sum over a row is scaled by fitted weights, so this limit (1,200 terms) is empirical.
_MAX_SUM_INSTRUCTIONS = 400


def is_stable_in_float32(
    runs: Sequence[InstructionRun], constants: NDArray[np.float64], value_count: int
) -> bool:
    """Whether float32 arithmetic is accurate for every block that passes the range checks."""
    return not (
        any(run.op in _FLOAT64_ONLY_OPS for run in runs)
        or _has_long_accumulation(runs, constants, value_count)
        or _has_extreme_constant(runs, constants, value_count)
        or _has_odds_of_rounded_value(runs, constants, value_count)
        or _has_division_by_difference(runs, constants, value_count)
    )


def _has_extreme_constant(
    runs: Sequence[InstructionRun], constants: NDArray[np.float64], value_count: int
) -> bool:
    """A product of constants has no derivative in the program that would reveal its underflow."""
    known_values = np.full(value_count, np.nan)
    known_values[[ZERO, ONE]] = 0, 1
    for op, code, _ in runs:
        if op == Op.CONSTANT:
            known_values[code[:, 0]] = constants[~code[:, 1]]
        elif op in (Op.SUM_PRODUCT, Op.FAST_SUM_PRODUCT):
            _propagate_constants(code, known_values)
        elif op == Op.EXP and not (abs(known_values[code[:, 2:]]) < _MAX_FLOAT32_LOGARITHM).all():
            return True
    magnitudes = abs(np.concatenate([known_values, constants]))
    is_too_large = np.isfinite(magnitudes) & (magnitudes > FLOAT32_LIMIT)
    is_too_small = (known_values != 0) & (abs(known_values) < 1 / FLOAT32_LIMIT)
    return bool(is_too_large.any() or is_too_small.any())


def _has_odds_of_rounded_value(
    runs: Sequence[InstructionRun], constants: NDArray[np.float64], value_count: int
) -> bool:
    """Rounding a probability near 1 loses 1 - p. Inputs, and selections of them, are exact."""
    is_exact = np.arange(value_count) <= ONE
    for op, code, _ in runs:
        out = code[code[:, 0] != ZERO, 0]
        if op == Op.ODDS and not is_exact[code[:, 1]].all():
            return True
        if op == Op.CONSTANT:
            values = constants[~code[:, 1]].clip(0, 1)
            rounding_errors = abs(values.astype(np.float32) - values)
            is_exact[out] = rounding_errors <= _MAX_COMPLEMENT_ERROR * (1 - values)
        elif op in (Op.READ, Op.READ_CHECKED):
            is_exact[out] = True
        elif op in _SELECTION_OPS:
            is_exact[out] = is_exact[code[:, 1:]].all()
    return False


def _has_division_by_difference(
    runs: Sequence[InstructionRun], constants: NDArray[np.float64], value_count: int
) -> bool:
    """A difference can lose all relative accuracy, which a divisor or a logarithm needs."""
    is_difference = np.zeros(value_count, bool)
    for run in runs:
        op, code, _ = run
        out = code[code[:, 0] != ZERO, 0]
        if op == Op.DIVIDE and is_difference[code[:, 2]].any():
            return True
        if op == Op.FLOAT_LOG and is_difference[code[:, 1]].any():
            return True
        if op == Op.WEIGHTED_SUM and (constants[run.coefficient_slice] < 0).any():
            is_difference[out] = True
        elif op in (Op.WEIGHTED_SUM, Op.MULTIPLY_ADD, Op.DIVIDE, *_SELECTION_OPS):
            is_difference[out] = is_difference[code[:, 1:]].any()
    return False


@kernel
def _propagate_constants(code: ValueIds, known_values: NDArray[np.float64]) -> None:
    """Evaluate the a * b + c nodes that depend on constants alone. The others stay NaN."""
    for index in range(len(code)):
        product = known_values[code[index, 1]] * known_values[code[index, 2]]
        known_values[code[index, 0]] = product + known_values[code[index, 3]]


def _has_long_accumulation(
    runs: Sequence[InstructionRun], constants: NDArray[np.float64], value_count: int
) -> bool:
    """Whether the rounding errors of one run's additions can add up to 1e-5 in a result."""
    marginal_weight = _find_marginal_weight(runs, constants, value_count)
    for op, code, _ in runs:
        if op == Op.WEIGHTED_SUM:
            sum_lengths = np.diff(np.flatnonzero(code[:, 0] != ZERO), prepend=-1)
            if sum_lengths.max(initial=0) > _MAX_SUM_INSTRUCTIONS:
                return True
        elif op in (Op.SUM_PRODUCT, Op.FAST_SUM_PRODUCT):
            sequential, compounded = np.zeros((2, value_count))
            _count_additions(code, sequential, compounded)
            # An error in a total moves a marginal by as much; one in a product acts on its odds.
            count = max(sequential.max(), _MAX_SIGMOID_SLOPE * compounded.max())
            if marginal_weight * count > _MAX_ADDITIONS:
                return True
    return False


def _find_marginal_weight(
    runs: Sequence[InstructionRun], constants: NDArray[np.float64], value_count: int
) -> float:
    """Return the largest factor by which a marginal is used. A mixture scales its error down."""
    is_marginal, factors = np.zeros(value_count, bool), []
    for run in runs:
        if run.op == Op.CONSTANT:
            continue
        uses_marginal = is_marginal[run.code[:, 1:]].ravel()
        if uses_marginal.any():
            is_scaled = run.op == Op.WEIGHTED_SUM
            coefficients = constants[run.coefficient_slice][uses_marginal] if is_scaled else 1.0
            factors.append(float(np.abs(coefficients).max()))
        if run.op == Op.TO_FLOAT:
            is_marginal[run.code[:, 0]] = True
    return max(factors, default=1.0)


@kernel
def _count_additions(
    code: ValueIds, sequential: NDArray[np.float64], compounded: NDArray[np.float64]
) -> None:
    """Count the additions behind each a * b + c node.

    `sequential` follows the longest path. `compounded` adds up the counts of a product's factors.
    """
    for index in range(len(code)):
        out, a, b, c = code[index, 0], code[index, 1], code[index, 2], code[index, 3]
        increment = 0 if c == ZERO else 1
        sequential[out] = max(sequential[a], sequential[b], sequential[c]) + increment
        compounded[out] = max(compounded[a] + compounded[b], compounded[c]) + increment
