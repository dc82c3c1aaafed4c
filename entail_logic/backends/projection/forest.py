"""Isotonic regression on a shallow forest, for a block of dense rows at once in SIMD registers."""

from typing import NamedTuple

from entail_logic.backends.cpu.blocks import read_tile, write_tile
from entail_logic.backends.cpu.simd import (
    LANES,
    SLOT_BYTES,
    TILE,
    apply_mask,
    broadcast,
    compare_greater,
    load,
    maximum,
    minimum,
    store,
)
from entail_logic.backends.projection.isotonic import IndexVector
from entail_logic.utils.jit import inlined, kernel


class Forest(NamedTuple):
    """Columns in postorder. The descendants of `columns[i]` are `columns[subtree_starts[i]:i]`."""

    columns: IndexVector
    subtree_starts: IndexVector


@kernel
def project_forest(
    source: tuple[int, ...],
    target: tuple[int, ...],
    start: int,
    stop: int,
    forest: Forest,
    column_count: int,
    slots_address: int,
) -> bool:
    """Project rows `start:stop`. Return False if a score is not a probability.

    `source` and `target` are memory layouts for `read_tile` and `write_tile`. `slots_address`
    points to one slot for each column. With an empty `forest` this only validates and copies.
    """
    zero, one = broadcast(0.0), broadcast(1.0)
    for row in range(start, stop, LANES):
        row_count, invalid_lanes = min(LANES, stop - row), 0
        for column in range(0, column_count, TILE):
            tile_width, tile = min(TILE, column_count - column), slots_address + column * SLOT_BYTES
            read_tile(source, row, row_count, column, tile_width, tile)
            for slot in range(tile, tile + tile_width * SLOT_BYTES, SLOT_BYTES):
                scores = load(slot)
                invalid_lanes |= compare_greater(zero, scores) | compare_greater(scores, one)
        if invalid_lanes:
            return False
        _pool_subtrees(forest, slots_address)
        for column in range(0, column_count, TILE):
            tile_width, tile = min(TILE, column_count - column), slots_address + column * SLOT_BYTES
            write_tile(target, row, row_count, column, tile_width, tile)
    return True


@inlined
def _pool_subtrees(forest: Forest, slots_address: int) -> None:
    """Solve each subtree, given the solutions of its children's subtrees.

    Its root takes the level that is the mean of its score and all values above that level, and
    those values are lowered to it. Newton's method finds the level from below, in a few steps.
    """
    one = broadcast(1.0)
    for index in range(len(forest.columns)):
        if forest.subtree_starts[index] == index:
            continue
        descendants = forest.columns[forest.subtree_starts[index] : index]
        root_slot = slots_address + forest.columns[index] * SLOT_BYTES
        level = score = load(root_slot)
        while True:
            total, count = score, one
            for column in descendants:
                value = load(slots_address + column * SLOT_BYTES)
                is_above = compare_greater(value, level)
                total = total + apply_mask(is_above, value)
                count = count + apply_mask(is_above, one)
            mean = total / count
            if not compare_greater(mean, level):
                break
            level = maximum(mean, level)
        for column in descendants:
            slot = slots_address + column * SLOT_BYTES
            store(slot, minimum(load(slot), level))
        store(root_slot, level)
