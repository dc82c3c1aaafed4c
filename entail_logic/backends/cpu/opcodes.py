"""The instruction set of the interpreter.

An instruction has four operands, (out, a, b, c). Each is a slot, which holds one value per row of
a block, unless it is described as a constant. A *weight* may be stored as an extended float; a
*float* never is. Floats that were read, and constants, can also be used as weights.
"""

from enum import IntEnum


class Op(IntEnum):
    READ = 0  # the next column of an array as a float; or its ODDS, if a is ONE
    READ_CHECKED = 1  # the same, but the input is invalid unless it is between the floats b and c
    WRITE = 2  # float a to the next column of an array; the slots must be adjacent and descending

    # Operations whose result is a float.
    CONSTANT = 3  # the constant a
    # Adds the floats a, b and c, each times the next constant, to an accumulator. An instruction
    # whose `out` is not ZERO stores the accumulator and resets it.
    WEIGHTED_SUM = 4
    MAXIMUM = 5  # as WEIGHTED_SUM, for the maximum of the floats; c is ignored if it is ZERO
    MINIMUM = 6  # likewise
    MULTIPLY_ADD = 7  # a * b + c
    DIVIDE = 8  # a / b
    CLIP = 9  # a, clipped to [b, c]; a bound of NaN is ignored
    REPLACE_ZERO = 10  # a; or b, where a is 0
    FLOAT_LOG = 11  # the logarithm of float a
    SIGMOID = 12  # the probability with the logit a

    # Operations that produce or consume weights.
    ODDS = 13  # a / (1 - a), also usable as a float; clipped to [b, c] unless b is ZERO
    FALSE_WEIGHT = 14  # 1 - a
    EXP = 15  # exp(a), with float a clipped to [b, c]
    OVERRIDE = 16  # 2 to the integer power a; or the weight b, where float a is NaN
    RECIPROCAL = 17  # 1 / a
    TO_FLOAT = 18  # the weights' product a * b as a float, at most c
    LOG = 19  # the logarithm of weight a, as a float

    # Sweeps over a graph.
    SUM_PRODUCT = 20  # a * b + c; a result near overflow or underflow needs a wider type
    # As SUM_PRODUCT, but it may underflow or be negative. Only for values whose derivatives are
    # computed with it too: an underflow matters only if the derivative is huge, and vice versa.
    # If `out` is ZERO, the result stays in an accumulator and replaces the next instruction's c.
    FAST_SUM_PRODUCT = 21
    MAX_PRODUCT = 22  # max(a * b, c)
    BACKTRACK = 23  # follows the choices of the last MAX_PRODUCT run back from the roots a
    SELECT_BEST = 24  # float b where weight a is a factor of the maximal product, else 0
