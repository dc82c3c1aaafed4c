"""The kernel that runs a program on one block of rows at a time.

One source serves three number types. The type of `constants` selects float32 or float64. A block
that leaves the range of float32 is run again in float64, and one that leaves the range of float64
is run again with extended floats, where each slot is followed by a slot for its exponent.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from entail_logic.backends.cpu.arithmetic import (
    ExtendedFloat,
    align_exponents,
    compute_exp,
    compute_log,
    convert_to_float,
    normalize_extended,
)
from entail_logic.backends.cpu.blocks import read_tile, write_tile
from entail_logic.backends.cpu.opcodes import Op
from entail_logic.backends.cpu.simd import (
    CACHE_LINE,
    LANES,
    SLOT_BYTES,
    TILE,
    Address,
    Vector,
    apply_mask,
    broadcast_like,
    cast_address,
    compare_greater,
    compute_power_of_two,
    get_lane_count,
    is_float32,
    load,
    load_integer,
    maximum,
    minimum,
    multiply_add,
    prefetch,
    replace_zeros,
    select_if_nan,
    set_flush_to_zero,
    store,
)
from entail_logic.utils.jit import inlined, internal, kernel
from entail_logic.weights.ops import MIN_WEIGHT

type Code = NDArray[np.uint32]
type Masks = NDArray[np.uint32]  # one bit per lane

INVALID_INPUT = -1
_DONE, _OUT_OF_RANGE = 0, 1

FLOAT32_BLOCK_ROWS = 2 * LANES
# Weights and derivatives must stay below the limit, and checked weights above its reciprocal.
FLOAT32_LIMIT, _FLOAT64_LIMIT = 1e30, 1e280

_MAX_SLOTS_IN_CACHE = 50_000
_PREFETCH_DISTANCE = 128  # in instructions
_EXTENDED_BLOCKS = 16  # the number of blocks to run with extended floats before retrying float64
_EXPONENT_OF_ZERO = -1e18
_LOW_32_BITS = 2**32 - 1


class _Frame(NamedTuple):
    """What is needed to locate the operands of an instruction."""

    instructions: np.intp  # the address of the code
    slots: Address  # of the first slot, ZERO
    is_extended: bool


def get_workspace_size(code: Code) -> int:
    """Count the 32-bit words for the masks, alignment, one tile, the slots and their exponents."""
    slot_count = int(code[0, 0])
    return slot_count + len(code) + (CACHE_LINE + (TILE + 2 * slot_count) * SLOT_BYTES) // 4


@kernel
def run_rows(
    code: Code,
    constants: NDArray[np.floating],
    layouts: NDArray[np.intp],
    start: int,
    stop: int,
    workspace: NDArray[np.uint32],
    needs_float64: NDArray[np.bool_],
    extended_blocks: int,
) -> int:
    """Evaluate rows `start` to `stop`, the first `extended_blocks` blocks with extended floats.

    `layouts` has an `ArrayLayout` for each array that the program reads or writes.
    `needs_float64` has a flag for every FLOAT32_BLOCK_ROWS rows: a float32 run clears it if it
    succeeds, and a float64 run skips the rows whose flag is clear.
    Returns `extended_blocks` for the next rows, or INVALID_INPUT if an input is out of bounds.
    """
    mask_bytes = 4 * (np.intp(code[0, 0]) + len(code))
    tile = (np.intp(workspace.ctypes.data) + mask_bytes + CACHE_LINE - 1) & -CACHE_LINE
    slots = cast_address(tile + TILE * SLOT_BYTES, constants)
    lane_count = get_lane_count(slots)
    was_flushing = is_float32(slots) and set_flush_to_zero(True)
    row, status = start, _DONE
    while row < stop and status != INVALID_INPUT:
        status = _DONE
        if needs_float64[row // FLOAT32_BLOCK_ROWS]:
            block = layouts, row, min(lane_count, stop - row)
            status = _run_block(code, constants, block, slots, extended_blocks > 0, workspace)
        if is_float32(slots):
            needs_float64[row // FLOAT32_BLOCK_ROWS] = status != _DONE
        elif status == _OUT_OF_RANGE:
            extended_blocks = _EXTENDED_BLOCKS
            continue
        row, extended_blocks = row + lane_count, max(extended_blocks - 1, 0)
    if is_float32(slots):
        set_flush_to_zero(was_flushing)
    return INVALID_INPUT if status == INVALID_INPUT else extended_blocks


@internal
def _run_block(
    code: Code,
    constants: NDArray[np.floating],
    block: tuple[NDArray[np.intp], int, int],
    slots: Address,
    is_extended: bool,
    masks: Masks,
) -> int:
    """Run the program on `block`, which is (layouts, first row, row count), and return a status."""
    is_extended = is_extended and not is_float32(slots)
    frame = _Frame(np.intp(code.ctypes.data), slots, is_extended)
    slot_count = np.intp(code[0, 0])
    # One mask for each slot, set where it is in the maximal product, and one for each instruction,
    # set where MAX_PRODUCT chose the product.
    is_best, chose_product = masks[:slot_count], masks[slot_count:]
    use_prefetch = slot_count > _MAX_SLOTS_IN_CACHE
    store(slots, 0.0)
    store(slots + SLOT_BYTES, _EXPONENT_OF_ZERO if is_extended else 1.0)
    if is_extended:
        store(slots + 2 * SLOT_BYTES, 1.0)
        store(slots + 3 * SLOT_BYTES, 0.0)
    max_product_start = max_product_stop = np.intp(0)
    stop = np.intp(1)
    while stop < len(code):
        op, length, detail = code[stop, 0], np.intp(code[stop, 1]), np.intp(code[stop, 2])
        start, stop = stop + 1, stop + 1 + length
        is_in_range = True
        if op <= Op.WRITE:
            if not _transfer_columns(frame, op, start, stop, block, detail):
                return INVALID_INPUT
        elif op <= Op.SIGMOID:
            _run_float_ops(frame, op, start, stop, code, constants, detail)
        elif op <= Op.LOG:
            is_in_range = _run_weight_ops(frame, op, start, stop)
        elif op <= Op.FAST_SUM_PRODUCT:
            is_in_range = _run_sum_product(frame, op, start, stop, use_prefetch)
        elif op == Op.MAX_PRODUCT:
            max_product_start, max_product_stop = start, stop
            is_in_range = _run_max_product(frame, start, stop, chose_product)
        elif op == Op.BACKTRACK:
            nodes = code[max_product_start:max_product_stop]
            _backtrack_choices(code[start:stop], nodes, chose_product[max_product_start:], is_best)
        else:
            for index in range(start, stop):
                out, _, b, _ = _get_operands(frame, index)
                store(out, apply_mask(is_best[code[index, 1] // LANES], load(b)))
        if not is_in_range:
            return _OUT_OF_RANGE
    return _DONE


@inlined
def _get_operands(frame: _Frame, index: int) -> tuple[Address, Address, Address, Address]:
    """An operand is its slot number times LANES, so that x86 addressing can scale it by 8."""
    instruction, scale = frame.instructions + 16 * index, 16 if frame.is_extended else 8
    first_pair, second_pair = load_integer(instruction), load_integer(instruction + 8)
    return (
        frame.slots + scale * (first_pair & _LOW_32_BITS),
        frame.slots + scale * (first_pair >> 32),
        frame.slots + scale * (second_pair & _LOW_32_BITS),
        frame.slots + scale * (second_pair >> 32),
    )


@inlined
def _prefetch_operands(frame: _Frame, index: int) -> None:
    for slot in _get_operands(frame, index):
        for offset in range(0, 2 * SLOT_BYTES if frame.is_extended else SLOT_BYTES, CACHE_LINE):
            prefetch(slot + offset)


@inlined
def _load_weight(frame: _Frame, slot: Address) -> ExtendedFloat:
    fraction = load(slot)
    return fraction, load(slot + SLOT_BYTES) if frame.is_extended else broadcast_like(fraction, 0.0)


@inlined
def _store_weight(frame: _Frame, slot: Address, fraction: Vector, exponent: Vector) -> None:
    store(slot, fraction)
    if frame.is_extended:
        store(slot + SLOT_BYTES, exponent)


@inlined
def _is_in_range(low: Vector, high: Vector) -> bool:
    limit = FLOAT32_LIMIT if is_float32(low) else _FLOAT64_LIMIT
    return not (compare_greater(1 / limit, low) | compare_greater(high, limit))


@inlined
def _clip_vector(value: Vector, low: Address, high: Address) -> Vector:
    return minimum(load(high), maximum(load(low), value))


@inlined
def _compute_odds(probability: Vector) -> Vector:
    return maximum(probability, MIN_WEIGHT) / maximum(1.0 - probability, MIN_WEIGHT)


@inlined
def _transfer_columns(
    frame: _Frame, op: int, start: int, stop: int, block: Any, array_index: int
) -> bool:
    """Run the reads or writes of one array. Returns False if a checked input is out of bounds."""
    layouts, row, row_count = block
    fields = layouts[array_index]
    layout = fields[0], fields[1], fields[2], fields[3], fields[4]
    tile, tile_width = frame.slots + -TILE * SLOT_BYTES, min(stop - start, TILE)
    zero = broadcast_like(load(tile), 0.0)
    invalid_lanes = np.uint32(0)
    for tile_start in range(start, stop, TILE):
        first = min(tile_start, stop - tile_width)  # the last tile overlaps the previous one
        _, first_slot, low, high = _get_operands(frame, first)
        if op == Op.WRITE:
            slot_stride = -2 * SLOT_BYTES if frame.is_extended else -SLOT_BYTES
            write_tile(layout, row, row_count, first - start, tile_width, first_slot, slot_stride)
            continue
        read_tile(layout, row, row_count, first - start, tile_width, tile)
        lower_bound, upper_bound = load(low), load(high)
        for offset in range(tile_width):
            value = load(tile + offset * SLOT_BYTES)
            out, a, _, _ = _get_operands(frame, first + offset)
            _store_weight(frame, out, value if a == frame.slots else _compute_odds(value), zero)
            invalid_lanes |= compare_greater(
                maximum(lower_bound, value), minimum(upper_bound, value)
            )
    return op != Op.READ_CHECKED or not invalid_lanes


@inlined
def _run_float_ops(
    frame: _Frame,
    op: int,
    start: int,
    stop: int,
    code: Code,
    constants: NDArray[np.floating],
    first_constant: int,
) -> None:
    zero = broadcast_like(load(frame.slots), 0.0)
    if op == Op.CONSTANT:
        for index in range(start, stop):
            value = broadcast_like(zero, constants[code[np.uintp(index), 1]])
            _store_weight(frame, _get_operands(frame, index)[0], value, zero)
    elif op == Op.WEIGHTED_SUM:
        total, position = zero, np.uintp(first_constant)  # unsigned indices skip a wraparound test
        for index in range(start, stop):
            out, a, b, c = _get_operands(frame, index)
            value = load(a) * constants[position]
            value = multiply_add(load(b), constants[position + np.uintp(1)], value)
            if c != frame.slots:
                value = multiply_add(load(c), constants[position + np.uintp(2)], value)
            total = total + value
            position += np.uintp(3)
            if out != frame.slots:
                store(out, total)
                total = zero
    elif op == Op.MAXIMUM:
        _reduce_extremes(frame, start, stop, True)
    elif op == Op.MINIMUM:
        _reduce_extremes(frame, start, stop, False)
    elif op == Op.MULTIPLY_ADD:
        for index in range(start, stop):
            out, a, b, c = _get_operands(frame, index)
            store(out, multiply_add(load(a), load(b), load(c)))
    elif op == Op.DIVIDE:
        for index in range(start, stop):
            out, a, b, _ = _get_operands(frame, index)
            store(out, load(a) / load(b))
    elif op == Op.CLIP:
        for index in range(start, stop):
            out, a, b, c = _get_operands(frame, index)
            store(out, _clip_vector(load(a), b, c))
    elif op == Op.REPLACE_ZERO:
        for index in range(start, stop):
            out, a, b, _ = _get_operands(frame, index)
            store(out, replace_zeros(load(a), load(b)))
    elif op == Op.FLOAT_LOG:
        for index in range(start, stop):
            out, a, _, _ = _get_operands(frame, index)
            store(out, compute_log(load(a), zero))
    elif op == Op.SIGMOID:
        for index in range(start, stop):
            out, a, _, _ = _get_operands(frame, index)
            fraction, exponent = compute_exp(0.0 - load(a))
            store(out, 1.0 / multiply_add(fraction, compute_power_of_two(exponent), 1.0))


@inlined
def _reduce_extremes(frame: _Frame, start: int, stop: int, is_maximum: bool) -> None:
    extreme = identity = broadcast_like(load(frame.slots), -np.inf if is_maximum else np.inf)
    for index in range(start, stop):
        out, a, b, c = _get_operands(frame, index)
        value = maximum(load(a), load(b)) if is_maximum else minimum(load(a), load(b))
        if c != frame.slots:
            value = maximum(value, load(c)) if is_maximum else minimum(value, load(c))
        extreme = maximum(value, extreme) if is_maximum else minimum(value, extreme)
        if out != frame.slots:
            store(out, extreme)
            extreme = identity


@inlined
def _run_weight_ops(frame: _Frame, op: int, start: int, stop: int) -> bool:
    """Returns False if a weight is out of range."""
    low = high = broadcast_like(load(frame.slots), 1.0)
    zero = broadcast_like(low, 0.0)
    if op == Op.ODDS:
        for index in range(start, stop):
            out, a, b, c = _get_operands(frame, index)
            odds = _compute_odds(load(a))
            _store_weight(frame, out, odds if b == frame.slots else _clip_vector(odds, b, c), zero)
    elif op == Op.FALSE_WEIGHT:
        for index in range(start, stop):
            out, a, _, _ = _get_operands(frame, index)
            _store_weight(frame, out, maximum(1.0 - load(a), MIN_WEIGHT), zero)
    elif op == Op.EXP:
        for index in range(start, stop):
            out, a, b, c = _get_operands(frame, index)
            value, exponent = compute_exp(_clip_vector(load(a), b, c))
            if not frame.is_extended:
                value = convert_to_float(value, exponent)
                low, high = minimum(value, low), maximum(value, high)
            _store_weight(frame, out, value, exponent)
    elif op == Op.OVERRIDE:
        one = broadcast_like(low, 1.0)
        for index in range(start, stop):
            out, a, b, _ = _get_operands(frame, index)
            power, (value, exponent) = load(a), _load_weight(frame, b)
            if frame.is_extended:
                value = select_if_nan(power, value, one)
            else:
                value = select_if_nan(power, value, convert_to_float(one, power))
                high = maximum(value, high)
            _store_weight(frame, out, value, select_if_nan(power, exponent, power))
    elif op == Op.RECIPROCAL:
        for index in range(start, stop):
            out, a, _, _ = _get_operands(frame, index)
            value, exponent = _load_weight(frame, a)
            _store_weight(frame, out, 1.0 / value, 0.0 - exponent)
            if not frame.is_extended:
                low = minimum(value, low)
    elif op == Op.TO_FLOAT:
        for index in range(start, stop):
            out, a, b, c = _get_operands(frame, index)
            value = load(a) * load(b)
            if frame.is_extended:
                value = convert_to_float(value, load(a + SLOT_BYTES) + load(b + SLOT_BYTES))
            store(out, minimum(value, load(c)))
    elif op == Op.LOG:
        for index in range(start, stop):
            out, a, _, _ = _get_operands(frame, index)
            value, exponent = _load_weight(frame, a)
            store(out, compute_log(value, exponent))
    return _is_in_range(low, high)


@inlined
def _run_sum_product(frame: _Frame, op: int, start: int, stop: int, use_prefetch: bool) -> bool:
    """Returns False if a weight is out of range."""
    low = high = broadcast_like(load(frame.slots), 1.0)
    total = exponent = zero = broadcast_like(low, 0.0)
    if frame.is_extended:
        is_accumulating = False
        for index in range(start, stop):
            if use_prefetch:
                _prefetch_operands(frame, min(index + _PREFETCH_DISTANCE, stop - 1))
            out, a, b, c = _get_operands(frame, index)
            left, right = _load_weight(frame, a), _load_weight(frame, b)
            if c == frame.slots and not is_accumulating:
                total, exponent = left[0] * right[0], left[1] + right[1]
            else:
                addend = (total, exponent) if is_accumulating else _load_weight(frame, c)
                factor, total, exponent = align_exponents(left, right, addend)
                total = multiply_add(factor, right[0], total)
            is_accumulating = out == frame.slots
            if not is_accumulating:
                total, exponent = normalize_extended(total, exponent)
                _store_weight(frame, out, total, exponent)
    elif op == Op.FAST_SUM_PRODUCT:
        for index in range(start, stop):
            if use_prefetch:
                _prefetch_operands(frame, min(index + _PREFETCH_DISTANCE, stop - 1))
            out, a, b, c = _get_operands(frame, index)
            if c != frame.slots:
                total = load(c)
            total = multiply_add(load(a), load(b), total)
            if out != frame.slots:
                store(out, total)
                high, total = maximum(total, high), zero
    else:
        for index in range(start, stop):
            out, a, b, c = _get_operands(frame, index)
            value = multiply_add(load(a), load(b), load(c))
            store(out, value)
            low, high = minimum(value, low), maximum(value, high)
    return _is_in_range(low, high)


@inlined
def _run_max_product(frame: _Frame, start: int, stop: int, chose_product: Masks) -> bool:
    """Returns False if a weight is out of range."""
    low = high = broadcast_like(load(frame.slots), 1.0)
    for index in range(start, stop):
        out, a, b, c = _get_operands(frame, index)
        if frame.is_extended:
            product, alternative, exponent = align_exponents(
                _load_weight(frame, a), _load_weight(frame, b), _load_weight(frame, c)
            )
            product = product * load(b)
            value, exponent = normalize_extended(maximum(product, alternative), exponent)
            _store_weight(frame, out, value, exponent)
        else:
            product, alternative = load(a) * load(b), load(c)
            value = maximum(product, alternative)
            store(out, value)
            low, high = minimum(value, low), maximum(value, high)
        chose_product[np.uintp(index)] = compare_greater(product, alternative)
    return _is_in_range(low, high)


@internal
def _backtrack_choices(roots: Code, nodes: Code, chose_product: Masks, is_best: Masks) -> None:
    """Mark, for each lane, the slots whose weights are factors of the maximal product."""
    scale = np.uint32(LANES)
    for slot in range(len(is_best)):
        is_best[slot] = 0
    for index in range(len(roots)):
        is_best[roots[index, 1] // scale] = _LOW_32_BITS
    for index in range(len(nodes) - 1, -1, -1):
        node = np.uintp(index)
        out = nodes[node, 0] // scale
        lanes, product_lanes = is_best[out], chose_product[node]
        is_best[out] = 0  # before this instruction, the slot held another weight
        is_best[nodes[node, 1] // scale] |= lanes & product_lanes
        is_best[nodes[node, 2] // scale] |= lanes & product_lanes
        is_best[nodes[node, 3] // scale] |= lanes & ~product_lanes
