"""Aligning the rows of two tables, and columns with labels.

If both sides have names or ids, they are matched by those, and a mismatch is an error. If either
has none, they are matched by position, and neither is reordered.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from entail_logic.utils.errors import EntailError, format_names
from entail_logic.utils.names import normalize_name

type RowIds = pd.Index | int  # a table's index, or only its row count


def sort_labels(names: Iterable[str]) -> list[str]:
    """Sort tags into column order: by value if all are integers, and otherwise alphabetically."""
    ordered = sorted(names)
    return sorted(ordered, key=int) if all(map(str.isdecimal, ordered)) else ordered


def match_names(requested: Sequence[str], header: Sequence[str], owner: str) -> dict[str, int]:
    """Find the position in `header` of each requested name that it has. An exact match wins.

    `owner` is what has the header, such as "The scores" or a file's name, for errors.

    >>> match_names(["sea", "US", "us", "sky"], ["us", "Sea ", "US"], "The scores")
    {'sea': 1, 'US': 2, 'us': 0}
    """
    matches: dict[str, int] = {}
    for normalize in (str, str.strip, normalize_name):
        missing = [name for name in dict.fromkeys(requested) if name not in matches]
        if not missing or len(matches) == len(header):
            break
        taken, candidates = set(matches.values()), defaultdict(list)
        for position, column_name in enumerate(header):
            if position not in taken:
                candidates[normalize(column_name)].append(position)
        for name in missing:
            positions = candidates.get(normalize(name), [])
            if len(positions) > 1:
                numbers = " and ".join(str(position + 1) for position in positions)
                raise EntailError(f'{owner}: columns {numbers} are each "{name}". Keep one.')
            if positions and positions[0] in taken:
                alternatives = [other for other in missing if normalize(other) == normalize(name)]
                raise EntailError(
                    f'{owner}: "{header[positions[0]]}" could be any of '
                    f"{format_names(alternatives)}. Spell it exactly as one of them."
                )
            if positions:
                matches[name] = positions[0]
                taken.add(positions[0])
    return {name: matches[name] for name in requested if name in matches}


def has_ids(index: Any) -> bool:
    """Whether an index names its rows or columns. A count, or pandas' default index, does not."""
    if index is None or isinstance(index, int):
        return False
    is_range = isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)
    return not (is_range and index.name is None)


def count_rows(rows: RowIds) -> int:
    return rows if isinstance(rows, int) else len(rows)


def find_rows(ids: pd.Index, among: pd.Index, owner: str) -> NDArray[np.intp]:
    """Find the position of each id in `among`, the index of `owner`, or -1. 7 matches "7"."""
    if (ids.dtype.kind in "iuf") != (among.dtype.kind in "iuf"):
        ids, among = ids.map(str), among.map(str)
    _validate_unique(among, owner)
    return among.get_indexer(ids)


def align_rows(
    left: RowIds,
    right: RowIds,
    owners: tuple[str, str] = ("the labels", "the scores"),
    *,
    allow_extra_rows: bool = False,
    hint: str = "To pair them by position, pass one as an array.",
) -> NDArray[np.intp] | slice:
    """Return the indexer that puts the right table's rows in the order of the left table's.

    `owners` names the two tables in errors, and `hint` ends each error about ids. With
    `allow_extra_rows`, the right table may have ids that the left lacks.
    """
    left_owner, right_owner = owners
    if (
        isinstance(left, int)
        or isinstance(right, int)
        or _holds_positions(left, right)
        or _holds_positions(right, left)
    ):
        if count_rows(left) != count_rows(right):
            raise EntailError(
                f"There are {count_rows(right):,} rows of {right_owner} for {count_rows(left):,} "
                f"rows of {left_owner}. Give the same rows in the same order, or ids on both sides."
            )
        return slice(None)
    if left.equals(right):
        return slice(None)
    _validate_unique(left, left_owner, hint)
    _validate_unique(right, right_owner, hint)
    order = find_rows(left, right, right_owner)
    _validate_matched(left[order < 0], left_owner, right_owner, hint)
    if not allow_extra_rows:
        _validate_matched(right.delete(order), right_owner, left_owner, hint)
    return order


def validate_row_ids(left: RowIds | None, right: RowIds | None, owners: tuple[str, str]) -> None:
    """Refuse two pandas indexes that could be aligned both by id and by position.

    pandas stores the ids 0, 1, 2... exactly as it does its default index. If the other side has
    those numbers in another order, the two readings differ. Pass a count or None for a non-table.
    """
    for ordered, shuffled, owner in ((left, right, owners[1]), (right, left, owners[0])):
        if not (isinstance(ordered, pd.Index) and isinstance(shuffled, pd.Index)):
            continue
        if has_ids(ordered) or shuffled.dtype.kind not in "iu" or ordered.equals(shuffled):
            continue
        if ordered.equals(shuffled.sort_values()):
            raise EntailError(
                f"The index of {owner} holds the numbers 0 to {len(ordered) - 1} out of order, "
                "beside a table that has them in order, so rows could be aligned by id or by "
                "position. For ids, name both indexes with rename_axis('id'). For positions, call "
                "reset_index(drop=True)."
            )


def _holds_positions(index: pd.Index, other: pd.Index) -> bool:
    """Whether `index` is pandas' default, or a slice of it beside text ids that it cannot match."""
    is_slice = isinstance(index, pd.RangeIndex) and index.step == 1 and index.name is None
    if is_slice and has_ids(index) and other.dtype.kind not in "iuf":
        return not index.map(str).isin(other).all()
    return not has_ids(index)


def _validate_matched(unmatched: pd.Index, owner: str, other_owner: str, hint: str) -> None:
    if len(unmatched):
        noun, verb = ("id", "is") if len(unmatched) == 1 else ("ids", "are")
        raise EntailError(
            f"The {noun} {format_names(list(unmatched), 3)} {verb} in {owner} but not in "
            f"{other_owner}. Give both the same rows. {hint}"
        )


def _validate_unique(ids: pd.Index, owner: str, hint: str = "") -> None:
    if not ids.is_unique:
        raise EntailError(
            f'The id "{ids[ids.duplicated()][0]}" is repeated in {owner}, so its rows cannot be '
            f"matched. Make the ids distinct. {hint}".rstrip()
        )
