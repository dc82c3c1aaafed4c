"""Copying a block of rows between an array and slots, up to TILE columns at a time.

`layout` is the first five fields of a `data.columns.Columns`. `tile` is the address of the first
column's slot. float32 slots are copied only from and to float32 arrays.
"""

from entail_logic.backends.cpu.simd import (
    CACHE_LINE,
    SLOT_BYTES,
    TILE,
    Address,
    cast_to_float32_address,
    copy_cell,
    copy_lanes,
    get_lane_count,
    is_float32,
    load_integer,
    prefetch,
    store,
    transpose_tile,
)
from entail_logic.utils.jit import inlined

type ArrayLayout = tuple[int, int, int, int, int]

_PADDING = 0.5  # a valid input for the lanes after the last row


@inlined
def read_tile(
    layout: ArrayLayout, row: int, row_count: int, column: int, column_count: int, tile: Address
) -> None:
    """Fill `column_count` adjacent slots from the cells that start at (`row`, `column`)."""
    if row_count < get_lane_count(tile):
        for index in range(column_count):
            store(tile + index * SLOT_BYTES, _PADDING)
    _copy_tile(layout, (row, row_count, column, column_count), tile, SLOT_BYTES, True)


@inlined
def write_tile(
    layout: ArrayLayout,
    row: int,
    row_count: int,
    column: int,
    column_count: int,
    tile: Address,
    slot_stride: int = SLOT_BYTES,
) -> None:
    """The inverse of `read_tile`, for slots that are `slot_stride` bytes apart."""
    _copy_tile(layout, (row, row_count, column, column_count), tile, slot_stride, False)


@inlined
def _copy_tile(
    layout: ArrayLayout,
    region: tuple[int, int, int, int],
    tile: Address,
    slot_stride: int,
    is_read: bool,
) -> None:
    if is_float32(tile) or layout[4] == 4:
        _copy_typed_tile(layout, cast_to_float32_address(0), region, tile, slot_stride, is_read)
    else:
        _copy_typed_tile(layout, 0, region, tile, slot_stride, is_read)


@inlined
def _copy_typed_tile(
    layout: ArrayLayout,
    origin: Address,
    region: tuple[int, int, int, int],
    tile: Address,
    slot_stride: int,
    is_read: bool,
) -> None:
    """`origin` is the address 0, with the type of the array's cells."""
    start, has_column_addresses, column_stride, row_stride, cell_bytes = layout
    row, row_count, column, column_count = region
    lane_count = get_lane_count(tile)
    lane_bytes = SLOT_BYTES // lane_count
    is_full_block = row_count == lane_count
    is_row_major = column_stride == cell_bytes and not has_column_addresses
    if is_full_block and is_row_major and column_count == TILE:
        for lane in range(0, lane_count, TILE):
            cells = origin + (start + column * column_stride + (row + lane) * row_stride)
            if is_read:
                transpose_tile(cells, row_stride, tile + lane * lane_bytes, slot_stride)
            else:
                transpose_tile(tile + lane * lane_bytes, slot_stride, cells, row_stride)
        # Each tile prefetches an equal part of the next block, in memory order.
        next_block = start + (row + lane_count) * row_stride + column * lane_count * cell_bytes
        for offset in range(0, TILE * lane_count * cell_bytes, CACHE_LINE):
            prefetch(next_block + offset)
        return
    for index in range(column_count):
        column_start = start + (column + index) * column_stride
        if has_column_addresses:
            column_start = load_integer(column_start)
        cells, slot = origin + (column_start + row * row_stride), tile + index * slot_stride
        if is_full_block and row_stride == cell_bytes:
            if is_read:
                copy_lanes(cells, slot)
            else:
                copy_lanes(slot, cells)
            # The hardware prefetcher cannot follow hundreds of columns.
            prefetch(cells + 2 * SLOT_BYTES)
            prefetch(cells + (2 * SLOT_BYTES + CACHE_LINE))
            continue
        for lane in range(row_count):
            if is_read:
                copy_cell(cells + lane * row_stride, slot + lane * lane_bytes)
            else:
                copy_cell(slot + lane * lane_bytes, cells + lane * row_stride)
