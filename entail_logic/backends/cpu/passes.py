"""Compiler passes over the instructions of a program, of which there can be millions.

Instructions are rows (out, a, b, c) of value ids, as in `Assembler`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from entail_logic.backends.cpu.opcodes import Op
from entail_logic.backends.cpu.simd import LANES
from entail_logic.compiler.graph import ONE, ZERO
from entail_logic.utils.jit import kernel

type ValueIds = NDArray[np.int32]

TERMS_PER_INSTRUCTION = 3

_ISSUE_WIDTH = 16  # independent instructions per cycle of the schedule
_MAX_HOIST_CYCLES = 64


class InstructionRun(NamedTuple):
    """Consecutive instructions with the same operation."""

    op: Op
    code: ValueIds
    detail: int = 0  # the index of the array that it reads or writes, or of its first constant

    @property
    def coefficient_slice(self) -> slice:
        """The position of a WEIGHTED_SUM run's coefficients among the constants."""
        return slice(self.detail, self.detail + TERMS_PER_INSTRUCTION * len(self.code))


@kernel
def differentiate_nodes(
    forward: ValueIds, adjoints: ValueIds, first_free_id: int, backward: ValueIds
) -> int:
    """Write the reverse-mode derivative of a * b + c nodes into `backward`; return its length.

    `adjoints` maps each value to the value that holds its accumulated derivative, or to ZERO.
    """
    count = 0
    for index in range(len(forward) - 1, -1, -1):
        adjoint = adjoints[forward[index, 0]]
        if adjoint == ZERO:
            continue
        for position in range(1, 4):
            operand = forward[index, position]
            factor = ONE if position == 3 else forward[index, 3 - position]
            if operand <= ONE:
                continue
            if factor == ONE and adjoints[operand] == ZERO:
                adjoints[operand] = adjoint
            else:
                backward[count, 0], backward[count, 1] = first_free_id + count, adjoint
                backward[count, 2], backward[count, 3] = factor, adjoints[operand]
                adjoints[operand] = first_free_id + count
                count += 1
    return count


@kernel
def allocate_slots(
    code: ValueIds, slot_of: ValueIds, free_slots: ValueIds, is_live: NDArray[np.bool_]
) -> int:
    """Replace value ids by slot operands, in place, and return the number of slots.

    Going backwards, a value takes a slot at its last use and frees it at its definition. The most
    recently freed slot is reused first, as it is still in cache. `is_live` marks the instructions
    with side effects, and is extended to those that they depend on.
    """
    slot_count, free_count = ONE + 1, 0
    slot_of[ONE] = ONE
    for index in range(len(code) - 1, -1, -1):
        out = code[index, 0]
        if not is_live[index]:  # an instruction with no `out` accumulates for the next one
            is_live[index] = is_live[index + 1] if out == ZERO else slot_of[out] != ZERO
        if not is_live[index]:
            continue
        for position in range(4):
            value = code[index, position]
            if value < 0:  # a constant
                code[index, position] = ~value
                continue
            if value != ZERO and slot_of[value] == ZERO:
                if free_count:
                    free_count -= 1
                    slot_of[value] = free_slots[free_count]
                else:
                    slot_of[value] = slot_count
                    slot_count += 1
            code[index, position] = slot_of[value] * LANES
            if position == 0 and value != ZERO:
                free_slots[free_count] = slot_of[value]
                free_count += 1
    return slot_count


def fuse_accumulations(code: ValueIds, use_counts: NDArray[np.intp]) -> ValueIds:
    """Keep each result that is used only as the addend of another instruction in the accumulator.

    Such a chain moves down to its last instruction. This saves a store and a load for each link.
    """
    code, chain_ends = code.copy(), np.arange(len(code), dtype=np.int32)
    _link_chains(code, use_counts, np.full(len(use_counts), -1, np.int32), chain_ends)
    return code.take(np.argsort(chain_ends, kind="stable"), axis=0)


@kernel
def _link_chains(
    code: ValueIds,
    use_counts: NDArray[np.intp],
    definitions: NDArray[np.int32],
    chain_ends: NDArray[np.int32],
) -> None:
    for index in range(len(code)):
        definitions[code[index, 0]] = index
    for index in range(len(code) - 1, -1, -1):
        addend = code[index, 3]
        if definitions[addend] >= 0 and use_counts[addend] == 1:
            chain_ends[definitions[addend]] = chain_ends[index]
            code[definitions[addend], 0] = code[index, 3] = ZERO


def schedule_instructions(code: ValueIds, value_count: int) -> ValueIds:
    """Reorder a run so that independent instructions hide the latency of store forwarding."""
    occupancy, cycles = np.zeros((2, len(code) + 1), np.int32)
    _assign_cycles(code, np.zeros(value_count, np.int32), occupancy, cycles)
    return code.take(np.argsort(cycles[:-1], kind="stable"), axis=0)


@kernel
def _assign_cycles(
    code: ValueIds,
    ready_cycles: NDArray[np.int32],
    occupancy: NDArray[np.int32],
    cycles: NDArray[np.int32],
) -> None:
    """List scheduling of whole chains. Hoisting is limited, so that few more slots are live."""
    first_open_cycle = cycle = chain_start = 0
    for index in range(len(code)):
        for position in range(1, 4):
            cycle = max(cycle, ready_cycles[max(code[index, position], ZERO)])
        if code[index, 0] == ZERO:
            continue
        while occupancy[cycle] == _ISSUE_WIDTH:
            cycle += 1
        occupancy[cycle] += 1
        for member in range(chain_start, index + 1):
            cycles[member] = cycle
        ready_cycles[code[index, 0]] = cycle + 1
        if occupancy[first_open_cycle] == _ISSUE_WIDTH:
            first_open_cycle += 1
        cycle = first_open_cycle = max(first_open_cycle, cycle - _MAX_HOIST_CYCLES)
        chain_start = index + 1
