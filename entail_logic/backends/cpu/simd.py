"""SIMD vectors for numba, with one lane for each row of a block, and arithmetic on them.

Auto-vectorized loops pay for alias checks and remainders on every instruction of a circuit, which
costs more than its one multiply-add. LLVM lowers these vectors to the registers that the CPU has.

A vector fills one slot of SLOT_BYTES: 16 float64 lanes or 32 float32 lanes. Its type follows from
the address that it is loaded from. Addresses are in bytes, and a plain integer addresses float64.
A scalar that is combined with a vector is broadcast.
"""

import operator
import platform
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core.typeconv import Conversion

from entail_logic.utils.jit import inlined, intrinsic, primitive

type Vector = Any  # a value of `_VectorType`, inside a kernel
type Address = Any  # an integer or a value of `_AddressType`, inside a kernel

LANES = 16  # of float64
SLOT_BYTES = 8 * LANES
TILE = 8  # the side of the squares in which matrices are transposed
CACHE_LINE = 64

_FLOAT32, _FLOAT64 = ir.FloatType(), ir.DoubleType()
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_MXCSR_FLUSH_TO_ZERO = 1 << 15


# The numba types.


class _VectorType(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        super().__init__(f"entail_logic.Vector({dtype})")
        self.dtype = dtype

    def can_convert_from(self, context: object, other: types.Type) -> Conversion | None:
        return Conversion.safe if isinstance(other, types.Number) else None


class _AddressType(types.Type):
    """The address of numbers of type `dtype`. Supports `+ integer`, `==` and `!=`."""

    def __init__(self, dtype: types.Float) -> None:
        super().__init__(f"entail_logic.Address({dtype})")
        self.dtype = dtype


def _get_dtype(numba_type: types.Type) -> types.Float:
    return getattr(numba_type, "dtype", types.float64)


def _get_llvm_type(numba_type: types.Type) -> ir.VectorType:
    """Return the type of a slot at an address, or of a vector."""
    if _get_dtype(numba_type) == types.float32:
        return ir.VectorType(_FLOAT32, 2 * LANES)
    return ir.VectorType(_FLOAT64, LANES)


def _infer_elementwise(*argument_types: types.Type) -> Any:
    """Return the signature in which the result and all arguments are vectors of one type."""
    vectors = {argument for argument in argument_types if isinstance(argument, _VectorType)}
    if len(vectors) != 1:
        return None
    (vector,) = vectors
    return vector(*[vector] * len(argument_types))


@extending.lower_cast(types.Number, _VectorType)
def _broadcast_scalar(
    context: Any, builder: ir.IRBuilder, source: types.Type, target: _VectorType, value: ir.Value
) -> ir.Value:
    llvm_type = _get_llvm_type(target)
    scalar = context.cast(builder, value, source, target.dtype)
    first_lane = builder.insert_element(llvm_type(None), scalar, _INT32(0))
    return _emit_shuffle(builder, first_lane, first_lane, [0] * llvm_type.count)


def _register_vector_operator(function: Any, instruction: str) -> None:
    extending.type_callable(function)(lambda _: lambda a, b: _infer_elementwise(a, b))
    extending.lower_builtin(function, _VectorType, _VectorType)(
        lambda _, builder, __, values: getattr(builder, instruction)(*values)
    )


def _register_address_comparison(function: Any, predicate: str) -> None:
    extending.type_callable(function)(
        lambda _: lambda a, b: types.boolean if isinstance(a, _AddressType) and a == b else None
    )
    extending.lower_builtin(function, _AddressType, _AddressType)(
        lambda _, builder, __, values: builder.icmp_unsigned(predicate, *values)
    )


extending.register_model(_VectorType)(
    lambda manager, vector: extending.models.PrimitiveModel(manager, vector, _get_llvm_type(vector))
)
extending.register_model(_AddressType)(
    lambda manager, address: extending.models.PrimitiveModel(manager, address, _INT64)
)
_register_vector_operator(operator.add, "fadd")
_register_vector_operator(operator.sub, "fsub")
_register_vector_operator(operator.mul, "fmul")
_register_vector_operator(operator.truediv, "fdiv")
_register_address_comparison(operator.eq, "==")
_register_address_comparison(operator.ne, "!=")
extending.type_callable(operator.add)(
    lambda _: lambda a, b: a(a, types.int64) if isinstance(a, _AddressType) else None
)
extending.lower_builtin(operator.add, _AddressType, types.int64)(
    lambda _, builder, __, values: builder.add(*values)
)


# Helpers that emit LLVM IR.


def _emit_shuffle(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, indices: list[int]
) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(indices))(indices))


def _emit_load(builder: ir.IRBuilder, address: ir.Value, llvm_type: ir.Type) -> ir.Value:
    return builder.load(builder.inttoptr(address, llvm_type.as_pointer()), align=1)


def _emit_store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _emit_conversion(builder: ir.IRBuilder, value: ir.Value, element: ir.Type) -> ir.Value:
    if value.type.element == element:
        return value
    convert = builder.fpext if element == _FLOAT64 else builder.fptrunc
    return convert(value, ir.VectorType(element, value.type.count))


def _emit_call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(result, [value.type for value in values])
    function = builder.module.globals.get(name) or ir.Function(builder.module, function_type, name)
    return builder.call(function, values)


def _get_float_format(vector: ir.Value) -> tuple[ir.VectorType, int, int]:
    """Return the integer vector type of equal size, the fraction bits and the exponent bias."""
    if vector.type.element == _FLOAT32:
        return ir.VectorType(_INT32, vector.type.count), 23, 127
    return ir.VectorType(_INT64, vector.type.count), 52, 1023


# Addresses and memory.


@primitive(lambda address, like: _AddressType(_get_dtype(like))(types.intp, like))
def cast_address(builder: ir.IRBuilder, address: ir.Value, like: ir.Value) -> ir.Value:
    """Make an integer the address of numbers of the same type as the array `like`."""
    return address


@primitive(lambda address: _AddressType(types.float32)(types.intp))
def cast_to_float32_address(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return address


@intrinsic
def is_float32(_: object, value: types.Type) -> Any:
    """Whether a vector, an address or an array holds float32. LLVM folds this constant."""
    result = _get_dtype(value) == types.float32
    return types.boolean(value), lambda context, *_: context.get_constant(types.boolean, result)


@inlined
def get_lane_count(address: Address) -> int:
    return 2 * LANES if is_float32(address) else LANES


@intrinsic
def load(_: object, address: types.Type) -> Any:
    def lower_call(_: object, builder: ir.IRBuilder, __: object, values: Any) -> ir.Value:
        return _emit_load(builder, values[0], _get_llvm_type(address))

    return _VectorType(_get_dtype(address))(address), lower_call


@primitive(lambda address, value: types.void(address, _VectorType(_get_dtype(address))))
def store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    _emit_store(builder, address, value)


@primitive("intp", "intp")
def load_integer(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return _emit_load(builder, address, _INT64)


@primitive(lambda address: types.void(address))
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Start fetching a cache line. An invalid address is harmless."""
    for_reading, keep_in_level_two, is_data = _INT32(0), _INT32(2), _INT32(1)
    line = builder.inttoptr(address, ir.IntType(8).as_pointer())
    _emit_call(
        builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, keep_in_level_two, is_data
    )


def _type_copy(source: types.Type, target: types.Type, count: int) -> Any:
    """Type and lower a copy of `count` adjacent numbers, with conversion of their type."""

    def lower_call(context: Any, builder: ir.IRBuilder, _: object, addresses: Any) -> ir.Value:
        source_type = ir.VectorType(_get_llvm_type(source).element, count)
        value = _emit_load(builder, addresses[0], source_type)
        value = _emit_conversion(builder, value, _get_llvm_type(target).element)
        _emit_store(builder, addresses[1], value)
        return context.get_dummy_value()

    return types.void(source, target), lower_call


@intrinsic
def copy_cell(_: object, source: types.Type, target: types.Type) -> Any:
    return _type_copy(source, target, 1)


@intrinsic
def copy_lanes(_: object, source: types.Type, target: types.Type) -> Any:
    """Copy as many numbers as a slot holds of the wider of the two types."""
    return _type_copy(
        source, target, min(_get_llvm_type(source).count, _get_llvm_type(target).count)
    )


@intrinsic
def transpose_tile(
    _: object,
    source: types.Type,
    source_stride: types.Type,
    target: types.Type,
    target_stride: types.Type,
) -> Any:
    """Copy a TILE by TILE matrix, transposed. Strides are the bytes between its lines."""
    source_element, target_element = _get_llvm_type(source).element, _get_llvm_type(target).element
    narrower_element = _FLOAT32 if source_element != target_element else source_element

    def lower_call(context: Any, builder: ir.IRBuilder, _: object, values: Any) -> ir.Value:
        source_lines, target_lines = (
            [builder.add(start, builder.mul(stride, _INT64(index))) for index in range(TILE)]
            for start, stride in (values[:2], values[2:])
        )
        line_type = ir.VectorType(source_element, TILE)
        lines = [_emit_load(builder, address, line_type) for address in source_lines]
        lines = [_emit_conversion(builder, line, narrower_element) for line in lines]
        for span in (1, 2, 4):  # swap the off-diagonal blocks of ever larger squares
            upper = [TILE + cell - span if cell & span else cell for cell in range(TILE)]
            lower = [cell + span for cell in upper]
            for index in range(TILE):
                if not index & span:
                    pair = lines[index], lines[index + span]
                    lines[index] = _emit_shuffle(builder, *pair, upper)
                    lines[index + span] = _emit_shuffle(builder, *pair, lower)
        for address, line in zip(target_lines, lines, strict=True):
            _emit_store(builder, address, _emit_conversion(builder, line, target_element))
        return context.get_dummy_value()

    return types.void(source, types.intp, target, types.intp), lower_call


# The floating-point mode of the calling thread. Only x86 CPUs are slow on subnormal numbers.


@primitive("uint32", "uint32")
def _set_control_flags(builder: ir.IRBuilder, flags: ir.Value) -> ir.Value:
    """Set the flush-to-zero bit of the MXCSR register as in `flags`; return the old register."""
    if not _IS_X86:
        return flags
    with builder.goto_entry_block():
        buffer = builder.alloca(_INT32)
    _emit_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), buffer)
    previous, bit = builder.load(buffer), _INT32(_MXCSR_FLUSH_TO_ZERO)
    other_bits = builder.and_(previous, builder.not_(bit))
    builder.store(builder.or_(other_bits, builder.and_(flags, bit)), buffer)
    _emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), buffer)
    return previous


@inlined
def set_flush_to_zero(enabled: bool) -> bool:
    """Choose whether subnormal results become zero, and return the previous setting."""
    previous = _set_control_flags(_MXCSR_FLUSH_TO_ZERO if enabled else 0)
    return bool(previous & _MXCSR_FLUSH_TO_ZERO)


# Elementwise primitives.


@primitive(lambda value: _VectorType(types.float64)(_VectorType(types.float64)))
def broadcast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return a float64 vector with `value` in every lane."""
    return value


@primitive(_infer_elementwise)
def broadcast_like(builder: ir.IRBuilder, like: ir.Value, value: ir.Value) -> ir.Value:
    """Return a vector of the same type as `like`, with `value` in every lane."""
    return value


@primitive(_infer_elementwise)
def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    name = f"llvm.fmuladd.v{a.type.count}{a.type.element.intrinsic_name}"
    return _emit_call(builder, name, a.type, a, b, c)


@primitive(_infer_elementwise)
def maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Lanes where either argument is NaN get `b`."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@primitive(_infer_elementwise)
def minimum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Lanes where either argument is NaN get `b`."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@primitive(_infer_elementwise)
def select_if_nan(builder: ir.IRBuilder, test: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Return `a` where `test` is NaN, and `b` elsewhere."""
    return builder.select(builder.fcmp_unordered("uno", test, test), a, b)


@primitive(_infer_elementwise)
def replace_zeros(builder: ir.IRBuilder, value: ir.Value, replacement: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("==", value, value.type(None)), replacement, value)


@primitive(lambda a, b: types.uint32(*_infer_elementwise(a, b).args))
def compare_greater(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Return a mask with one bit per lane, set where a > b or either is NaN."""
    mask = builder.bitcast(builder.fcmp_unordered(">", a, b), ir.IntType(a.type.count))
    return builder.zext(mask, _INT32)


@primitive(lambda mask, value: value(types.uint32, value))
def apply_mask(builder: ir.IRBuilder, mask: ir.Value, value: ir.Value) -> ir.Value:
    """Return `value` in the lanes whose bit is set, and zero in the others."""
    count = value.type.count
    bits = builder.trunc(mask, ir.IntType(count))
    return builder.select(
        builder.bitcast(bits, ir.VectorType(ir.IntType(1), count)), value, value.type(None)
    )


@primitive(_infer_elementwise)
def extract_exponent(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return floor(log2(abs(value))).

    The exponent field becomes the low bits of 2**fraction_bits, which avoids a slow conversion.
    """
    integers, fraction_bits, bias = _get_float_format(value)
    sign_bit = 1 << (integers.element.width - 1)
    magnitude = builder.and_(builder.bitcast(value, integers), integers(sign_bit - 1))
    field = builder.lshr(magnitude, integers(fraction_bits))
    shifted = builder.or_(field, integers((bias + fraction_bits) << fraction_bits))
    return builder.fsub(builder.bitcast(shifted, value.type), value.type(2.0**fraction_bits + bias))


@primitive(_infer_elementwise)
def extract_fraction(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return `value` scaled by a power of two, so that its magnitude is in [1, 2)."""
    integers, fraction_bits, bias = _get_float_format(value)
    sign_and_fraction = -(1 << (integers.element.width - 1)) + 2**fraction_bits - 1
    fraction = builder.and_(builder.bitcast(value, integers), integers(sign_and_fraction))
    return builder.bitcast(builder.or_(fraction, integers(bias << fraction_bits)), value.type)


@primitive(_infer_elementwise)
def compute_power_of_two(builder: ir.IRBuilder, exponent: ir.Value) -> ir.Value:
    """Return 2**exponent for an integer `exponent` up to the bias, and zero at minus the bias."""
    integers, fraction_bits, bias = _get_float_format(exponent)
    biased = builder.fadd(exponent, exponent.type(2.0**fraction_bits + bias))
    field = builder.shl(builder.bitcast(biased, integers), integers(fraction_bits))
    return builder.bitcast(field, exponent.type)
