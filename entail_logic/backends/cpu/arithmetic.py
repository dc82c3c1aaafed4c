"""Logarithms, exponentials and extended-range arithmetic on SIMD vectors.

An extended float is a pair (fraction, exponent) with the value fraction * 2**exponent. It cannot
overflow or underflow, and it rounds exactly as float64 does, since scaling by 2 is exact.
numba's `log` and `exp` are scalar, and would cost more per row than a whole circuit.
"""

import math

from entail_logic.backends.cpu.simd import (
    Vector,
    broadcast_like,
    compute_power_of_two,
    extract_exponent,
    extract_fraction,
    is_float32,
    maximum,
    minimum,
    multiply_add,
)
from entail_logic.utils.jit import inlined

type ExtendedFloat = tuple[Vector, Vector]

_LN2 = math.log(2)
_SQRT2 = math.sqrt(2)
# ln(2) in two parts. Integer multiples of the first are exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.42860682030941723212e-6
# Taylor coefficients, highest power first. The first omitted term is below 1e-14 in float64, and
# below the rounding error in float32.
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(11, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))
_EXP_FLOAT32_TERMS, _ATANH_FLOAT32_TERMS = 8, 4


@inlined
def _evaluate_polynomial(coefficients: tuple[float, ...], float32_terms: int, x: Vector) -> Vector:
    """Second-order Horner evaluation, which halves the dependency chain. Term counts are even."""
    first = len(coefficients) - float32_terms if is_float32(x) else 0
    square = x * x
    total = multiply_add(coefficients[first], x, coefficients[first + 1])
    for index in range(first + 2, len(coefficients), 2):
        pair = multiply_add(coefficients[index], x, coefficients[index + 1])
        total = multiply_add(total, square, pair)
    return total


@inlined
def convert_to_float(fraction: Vector, exponent: Vector) -> Vector:
    """Return fraction * 2**exponent, with the exponent clipped to the range of the type."""
    bias = 127.0 if is_float32(fraction) else 1023.0
    return fraction * compute_power_of_two(minimum(maximum(exponent, -bias), bias))


@inlined
def normalize_extended(fraction: Vector, exponent: Vector) -> ExtendedFloat:
    return extract_fraction(fraction), exponent + extract_exponent(fraction)


@inlined
def align_exponents(
    a: ExtendedFloat, b: ExtendedFloat, c: ExtendedFloat
) -> tuple[Vector, Vector, Vector]:
    """Return (x, y, e) such that a * b is x * b[0] * 2**e, and c is y * 2**e."""
    product_exponent = a[1] + b[1]
    exponent = maximum(product_exponent, c[1])
    x = a[0] * compute_power_of_two(maximum(product_exponent - exponent, -1023.0))
    y = c[0] * compute_power_of_two(maximum(c[1] - exponent, -1023.0))
    return x, y, exponent


@inlined
def compute_exp(value: Vector) -> ExtendedFloat:
    # Adding and subtracting this offset rounds to the nearest integer.
    offset = broadcast_like(value, 1.5 * 2.0**23 if is_float32(value) else 1.5 * 2.0**52)
    exponent = multiply_add(value, 1 / _LN2, offset) - offset
    remainder = multiply_add(exponent, -_LN2_HIGH, value)
    remainder = multiply_add(exponent, -_LN2_LOW, remainder)
    return _evaluate_polynomial(_EXP_SERIES, _EXP_FLOAT32_TERMS, remainder), exponent


@inlined
def compute_log(fraction: Vector, exponent: Vector) -> Vector:
    """Use log(x) = 2 atanh((x - 1) / (x + 1)), with x scaled into [1 / sqrt(2), sqrt(2))."""
    shift = extract_exponent(fraction * _SQRT2)
    scaled = fraction * compute_power_of_two(0.0 - shift)
    ratio = (scaled - 1.0) / (scaled + 1.0)
    series = ratio * _evaluate_polynomial(_ATANH_SERIES, _ATANH_FLOAT32_TERMS, ratio * ratio)
    return multiply_add(exponent + shift, _LN2, series)
