"""Assembling instructions into a program for the interpreter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from entail_logic.backends.cpu.opcodes import Op
from entail_logic.backends.cpu.passes import (
    TERMS_PER_INSTRUCTION,
    InstructionRun,
    ValueIds,
    allocate_slots,
    differentiate_nodes,
    fuse_accumulations,
    schedule_instructions,
)
from entail_logic.backends.cpu.stability import is_stable_in_float32
from entail_logic.compiler.graph import FIRST_VARIABLE, ONE, ZERO
from entail_logic.weights.ops import IndexArray

_SWEEP_OPS = (Op.SUM_PRODUCT, Op.FAST_SUM_PRODUCT, Op.MAX_PRODUCT)
_SIDE_EFFECT_OPS = (Op.READ, Op.READ_CHECKED, Op.WRITE, Op.BACKTRACK)


class Program(NamedTuple):
    """Code for the interpreter, and the constants that it refers to.

    The first row of `code` holds the slot count. Each run of instructions follows a header row
    (op, length, detail), where `detail` is as in `InstructionRun`.
    """

    code: NDArray[np.uint32]
    constants: NDArray[np.float64]
    supports_float32: bool


class Assembler:
    """Builds a program in static single assignment form. Each value is a column of the batch.

    Value ids start with ZERO and ONE, and are mapped to slots by `build_program`. A negative id
    refers to the constant at index `~id`.
    """

    def __init__(self) -> None:
        self._constants: list[float] = []
        self._runs: list[InstructionRun] = []
        self._outputs: list[ValueIds] = []
        self._value_count = ONE + 1
        self._array_count = 0

    def emit_op(self, op: Op, a: ArrayLike, b: ArrayLike = ZERO, c: ArrayLike = ZERO) -> ValueIds:
        """Add one instruction per element of `a`, and return the values that they define."""
        code = np.empty((np.size(a), 4), np.int32)
        code[:, 0], code[:, 1], code[:, 2], code[:, 3] = self._create_values(len(code)), a, b, c
        self._runs.append(InstructionRun(op, code, self._array_count))
        return code[:, 0].copy()

    def emit_side_effect(self, op: Op, a: ValueIds) -> None:
        """Add instructions that define no value."""
        self.emit_op(op, a)
        self._runs[-1].code[:, 0] = ZERO

    def add_constants(self, numbers: ArrayLike) -> ValueIds:
        """Append `numbers` to the program's constants, and return their negative ids."""
        first = len(self._constants)
        self._constants += np.ravel(numbers).tolist()
        return ~np.arange(first, len(self._constants), dtype=np.int32)

    def get_constants(self, ids: ValueIds) -> NDArray[np.float64]:
        """The inverse of `add_constants`."""
        return np.array([self._constants[~constant_id] for constant_id in ids.tolist()])

    def load_constants(self, *numbers: float) -> ValueIds:
        """Return values that hold `numbers` in every row."""
        return self.emit_op(Op.CONSTANT, self.add_constants(numbers))

    def read_columns(
        self, column_count: int, between: tuple[float, float] | None = None
    ) -> ValueIds:
        """Read the next array, and check it against the bounds `between`. Inputs come first."""
        unused = np.full(column_count, ZERO)
        if between:
            columns = self.emit_op(Op.READ_CHECKED, unused, *self.load_constants(*between))
        else:
            columns = self.emit_op(Op.READ, unused)
        self._array_count += 1
        return columns

    def write_columns(self, columns: ValueIds) -> None:
        """Write the next array, after all other instructions."""
        self._outputs.append(columns)

    def join(self, parts: Sequence[ArrayLike]) -> ValueIds:
        return np.concatenate(parts, dtype=np.int32, casting="unsafe")

    def multiply_at(self, weights: ValueIds, positions: IndexArray, factors: ValueIds) -> ValueIds:
        """Multiply each factor into the weight at its position. Positions may repeat."""
        products, multiplicands = weights.tolist(), []
        for value, position in enumerate(positions.tolist(), self._value_count):
            multiplicands.append(products[position])
            products[position] = value
        self.emit_op(Op.SUM_PRODUCT, multiplicands, factors)
        return np.array(products, np.int32)

    def reduce_groups(
        self, op: Op, groups: IndexArray, terms: ValueIds, weights: ArrayLike | None = None
    ) -> ValueIds:
        """Reduce the `terms` of each group with WEIGHTED_SUM, MAXIMUM or MINIMUM.

        `groups` has each term's group number. Every group from 0 up must have a term.
        """
        order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
        padding = -sizes % TERMS_PER_INSTRUCTION
        positions = np.arange(len(order)) + (np.cumsum(padding) - padding)[groups[order]]
        operands = np.full(len(order) + padding.sum(), ZERO)
        operands[positions] = terms[order]
        results = self._create_values(len(sizes))
        code = np.full((len(operands) // TERMS_PER_INSTRUCTION, 4), ZERO, np.int32)
        code[:, 1:] = operands.reshape(-1, TERMS_PER_INSTRUCTION)
        code[np.cumsum(sizes + padding) // TERMS_PER_INSTRUCTION - 1, 0] = results
        self._runs.append(InstructionRun(op, code, len(self._constants)))
        if weights is None:  # padding must not take part in an extreme, so b repeats a
            code[:, 2] = np.where(code[:, 2] == ZERO, code[:, 1], code[:, 2])
        else:
            coefficients = np.zeros(len(operands))
            coefficients[positions] = np.broadcast_to(weights, order.shape)[order]
            self.add_constants(coefficients)
        return results

    def sum_columns(self, floats: ValueIds) -> ValueIds:
        terms = self.join([[ZERO], floats])
        return self.reduce_groups(Op.WEIGHTED_SUM, np.zeros(len(terms), int), terms, 1.0)

    def evaluate_nodes(
        self, op: Op, nodes: ValueIds, weights: ValueIds, roots: ValueIds
    ) -> ValueIds:
        """Add the nodes of a `Graph`, at these `weights` of its variables, and return `roots`."""
        values = self.join([[ZERO, ONE], weights, self._create_values(len(nodes))])
        node_values = values[FIRST_VARIABLE + len(weights) :]
        self._runs.append(InstructionRun(op, np.column_stack([node_values, values[nodes]])))
        return values[roots]

    def differentiate_log_roots(self, roots: ValueIds, weights: ValueIds) -> ValueIds:
        """Return the derivatives of sum(log(roots)) by `weights`, right after `evaluate_nodes`."""
        forward = self._runs[-1].code
        seeds = self.emit_op(Op.RECIPROCAL, roots)
        adjoints = np.full(self._value_count, ZERO, np.int32)
        adjoints[roots] = seeds
        backward = np.empty((3 * len(forward), 4), np.int32)
        count = differentiate_nodes(forward, adjoints, self._value_count, backward)
        self._runs.append(InstructionRun(Op.FAST_SUM_PRODUCT, backward[:count]))
        self._value_count += count
        return adjoints[weights]

    def propagate_tangents(
        self, inputs: ValueIds, direction: ValueIds, outputs: ValueIds
    ) -> ValueIds:
        """Return the forward-mode derivatives of `outputs` as `inputs` move in `direction`."""

        def multiply_add(a: ArrayLike, b: ArrayLike, c: ArrayLike = ZERO) -> ValueIds:
            return self.emit_op(Op.FAST_SUM_PRODUCT, a, b, c)

        runs, self._runs = self._runs, []
        minus_one, infinity = self.load_constants(-1, np.inf)
        tangents = np.full(self._value_count, ZERO, np.int32)
        tangents[inputs] = direction
        for run in runs:
            out, a, b, _ = run.code.T
            if run.op in (Op.SUM_PRODUCT, Op.FAST_SUM_PRODUCT, Op.MULTIPLY_ADD):
                self._emit_products_with_tangents(run, tangents)
                continue
            self._runs.append(run)
            if run.op == Op.EXP and tangents[a].any():
                tangents[out] = multiply_add(out, tangents[a])
            elif run.op == Op.RECIPROCAL:
                relative_change = multiply_add(multiply_add(tangents[a], out), minus_one)
                tangents[out] = multiply_add(relative_change, out)
            elif run.op == Op.TO_FLOAT:
                change = multiply_add(tangents[a], b, multiply_add(a, tangents[b]))
                tangents[out] = self.emit_op(Op.TO_FLOAT, change, ONE, infinity)
            elif run.op == Op.WEIGHTED_SUM:
                tangents[out] = np.where(out == ZERO, ZERO, self._create_values(len(out)))
                self._runs.append(InstructionRun(run.op, tangents[run.code], len(self._constants)))
                self.add_constants(self._constants[run.coefficient_slice])
            elif run.op == Op.CLIP:  # here it only corrects rounding errors
                tangents[out] = tangents[a]
        return tangents[outputs]

    def build_program(self) -> Program:
        """Schedule the instructions, eliminate dead code and allocate slots."""
        self._emit_writes()
        constants = np.array(self._constants, float)
        supports_float32 = is_stable_in_float32(self._runs, constants, self._value_count)
        self._fuse_odds_into_read()
        runs, self._runs = [run for run in self._runs if len(run.code)], []
        code = np.concatenate([np.empty((0, 4), np.int32), *(run.code for run in runs)])
        use_counts = np.bincount(code[:, 1:].clip(ZERO).ravel(), minlength=self._value_count)
        code = np.concatenate([code[:0], *(_reorder_run(run, use_counts) for run in runs)])
        lengths = [len(run.code) for run in runs]
        is_live = np.repeat(np.array([run.op in _SIDE_EFFECT_OPS for run in runs], bool), lengths)
        slot_of, free_slots = np.zeros((2, self._value_count), np.int32)
        slot_count = allocate_slots(code, slot_of, free_slots, is_live)
        parts: list[ArrayLike] = [[(slot_count, 0, 0, 0)]]
        for run, stop in zip(runs, np.cumsum(lengths), strict=True):
            span = slice(stop - len(run.code), stop)
            live_code = code[span].compress(is_live[span], axis=0)
            if len(live_code):
                parts += [[(run.op, len(live_code), run.detail, 0)], live_code]
            if run.op == Op.WEIGHTED_SUM and len(live_code) < len(run.code):
                coefficients = constants[run.coefficient_slice].reshape(len(run.code), -1)
                coefficients[: len(live_code)] = coefficients[is_live[span]]
        return Program(self.join(parts).view(np.uint32), constants, supports_float32)

    def _emit_writes(self) -> None:
        """Slots are allocated backwards, so distinct outputs get adjacent ones."""
        values = self.join([[ZERO, ONE], *self._outputs])
        first_occurrences = np.unique(values, return_index=True)[1]
        duplicates = np.setdiff1d(np.arange(len(values)), first_occurrences)
        no_bounds = self.load_constants(-np.inf, np.inf)
        values[duplicates] = self.emit_op(Op.CLIP, values[duplicates], *no_bounds)
        for columns in np.split(values, np.cumsum([2, *map(len, self._outputs)]))[1:-1]:
            self.emit_side_effect(Op.WRITE, columns)
            self._array_count += 1

    def _fuse_odds_into_read(self) -> None:
        """Compute the odds while reading each column that is used for nothing else."""
        read_run = next((run for run in self._runs if run.op == Op.READ_CHECKED), None)
        odds_run = next((run for run in self._runs if run.op == Op.ODDS), None)
        if read_run is None or odds_run is None:
            return
        odds, probabilities, lower_bounds, _ = odds_run.code.T
        if not np.array_equal(probabilities, read_run.code[:, 0]):
            return
        operands = self.join([run.code[:, 1:].ravel() for run in self._runs if run is not odds_run])
        is_fused = ~np.isin(probabilities, operands, kind="table") & (lower_bounds == ZERO)
        read_run.code[is_fused, 0], read_run.code[is_fused, 1] = odds[is_fused], ONE
        odds[is_fused] = self._create_values(is_fused.sum())  # makes those instructions dead code

    def _emit_products_with_tangents(self, run: InstructionRun, tangents: ValueIds) -> None:
        """For out = a * b + c the tangent is a' * b + (a * b' + c'). Zero terms are omitted."""
        out, a, b, c = run.code.T
        tangents[out] = self._create_values(len(out))
        has_inner_product = tangents[b] != ZERO
        inner = np.where(has_inner_product, self._create_values(len(out)), tangents[c])
        instructions = [
            [out, a, b, c],
            [inner, a, tangents[b], tangents[c]],
            [tangents[out], tangents[a], b, inner],
        ]
        code = np.array(instructions).transpose(2, 0, 1)
        is_needed = np.ones(code.shape[:2], bool)
        is_needed[:, 1] = has_inner_product
        if run.op == Op.SUM_PRODUCT:  # its range check would reject a negative tangent
            self._runs.append(run)
            is_needed[:, 0] = False
        op = Op.MULTIPLY_ADD if run.op == Op.MULTIPLY_ADD else Op.FAST_SUM_PRODUCT
        self._runs.append(InstructionRun(op, code[is_needed]))

    def _create_values(self, count: int) -> ValueIds:
        self._value_count += int(count)
        return np.arange(self._value_count - count, self._value_count, dtype=np.int32)


def _reorder_run(run: InstructionRun, use_counts: NDArray[np.intp]) -> ValueIds:
    if run.op not in _SWEEP_OPS:
        return run.code
    code = fuse_accumulations(run.code, use_counts) if run.op == Op.FAST_SUM_PRODUCT else run.code
    return schedule_instructions(code, len(use_counts))
