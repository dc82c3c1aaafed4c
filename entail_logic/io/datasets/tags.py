"""Splitting the cells of one column into tags, or into a flag for each label."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from entail_logic.tables.cells import (
    MISSING_WORDS,
    Cells,
    build_cells,
    is_list_type,
    list_distinct,
    parse_collection,
    to_floats,
    to_trimmed_text,
)
from entail_logic.tables.table import Chunk, Column, list_keys
from entail_logic.utils.errors import EntailError

SCORES_HINT = "A model's scores are not labels: pass them as probabilities=, or to `correct`."
_SEPARATORS = "|;,\t\n"
_RARE_IN_NAMES, _COMMON_IN_NAMES = "#@^~", "/\\:+&"
_ANGLE_BRACKETED = re.compile(r"(<[^<>]++>[\s,;|]*+)++")  # "<sea><sky>", or URIs
_FRACTION = re.compile(r"[-+]?\d*+\.\d++(e[-+]?\d+)?|.*(: ?|=|\()[01]\.\d++\)?")
_LIST_FRAGMENT = re.compile(r"""(['"]).*\1|[\[{(]\s*+['"].*|.*['"]\s*+[\]}].*|.*\w \([^()]*+""")


def has_flat_lists(cells: Cells) -> bool:
    return is_list_type(cells.type) and not pa.types.is_nested(cells.type.value_type)


def _parse_lists(texts: Sequence[str], location: str) -> dict[str, list[str]]:
    """Return the tags of each of these distinct cells that is a printed list."""
    if all(_ANGLE_BRACKETED.fullmatch(text) for text in texts if text):
        return {text: re.findall(r"<([^<>]+)>", text) for text in texts}
    lists = {}
    for text in texts:
        items = parse_collection(text) if text.endswith(("]", "}", ")")) else None
        if items is None:
            continue
        if (isinstance(items, dict) and items) or any(map(_is_collection, items)):
            raise EntailError(
                f"{location} holds nested values, such as {text[:60]!r}. "
                "Name the field of the tags "
                f'with a dotted path, as in tags="COLUMN.FIELD". {SCORES_HINT}'
            )
        lists[text] = ["" if item is None else str(item) for item in items]
    return lists


def _is_collection(value: object) -> bool:
    return isinstance(value, list | tuple | set | dict)


def split_tags(cells: Cells, separator: str | None, location: str) -> pa.Array:
    """Return a list of tags for each cell. A printed list needs no separator."""
    if has_flat_lists(cells):
        return cells.combine_chunks()
    encoded = to_trimmed_text(cells).combine_chunks().dictionary_encode()
    texts = encoded.dictionary.to_pylist()
    lists = _parse_lists(texts, location)
    tags = [
        lists[text] if text in lists else text.split(separator) if separator else [text]
        for text in texts
    ]
    return pa.array(tags, pa.large_list(pa.string())).take(encoded.indices)


def detect_separator(cells: Cells, location: str, has_repeated_ids: bool) -> str | None:
    """Return what separates the tags in a cell, or None if each cell is one tag or a list.

    With repeated ids the table may be long form, where punctuation is part of a name.
    """
    if has_flat_lists(cells):
        return None
    texts = list_distinct(cells)
    lists = _parse_lists(texts, location)
    texts = [text for text in texts if text and text not in lists]
    if text := next(filter(re.compile(r"""\[.*\]|\{.*\}|[\[{]['"].*""").fullmatch, texts), None):
        raise EntailError(
            f'{location}: cannot read {text[:60]!r} as a list. Write it as ["a", "b"]. To keep '
            'each cell whole, pass separator="|" and exact_tags=True.'
        )
    joined = "\0".join(texts)
    marks = [mark for mark in _SEPARATORS if mark in joined]
    if "," in marks and marks != [","] and not re.search(r",(?! )", joined):
        marks.remove(",")  # the commas are punctuation, as in "Salem, OR;sea"
    if len(marks) > 1:
        raise EntailError(
            f"{location} holds {' and '.join(map(repr, marks))}. Name the one that separates tags "
            "with separator=."
        )
    if marks:
        (mark,) = marks
        # After punctuation comes a space or, as in "1,2-dioxane", a digit.
        if has_repeated_ids and mark in ",;" and not re.search(rf"{mark}[^\s\d]", joined):
            if not _are_parts_reordered(texts, mark):
                return None
        elif mark != "," or re.search(r",(?! )", joined) or _are_parts_reordered(texts, mark):
            return mark
        elif not re.search(r",(?! [A-Z]{2}(\0|$))", joined):  # as in "Washington, DC"
            return None
        raise _create_separator_error(texts, mark, location)
    for mark in filter(joined.__contains__, _RARE_IN_NAMES + _COMMON_IN_NAMES):
        is_inside = mark in _RARE_IN_NAMES and any(mark in text.strip(mark) for text in texts)
        if (is_inside and not has_repeated_ids) or _are_parts_reordered(texts, mark):
            raise _create_separator_error(texts, mark, location)
    if not has_repeated_ids and _may_be_space_separated(texts, len(cells)):
        raise _create_separator_error(texts, " ", location)
    return None


def _are_parts_reordered(texts: Sequence[str], mark: str) -> bool:
    """Whether parts that follow `mark` also start cells, as tags do and the "DC" of a name not."""
    rows = [[part.strip() for part in text.split(mark) if part.strip()] for text in texts]
    first_parts = {row[0] for row in rows if row}
    is_reordered = [not first_parts.isdisjoint(row[1:]) for row in rows if len(row) > 1]
    return 2 * sum(is_reordered) >= len(is_reordered) > 0


def _may_be_space_separated(texts: Sequence[str], row_count: int) -> bool:
    """Names such as "red wine" share words too, so spaces need more evidence than other marks."""
    rows = [words for words in map(str.split, texts) if len(words) > 1]
    combined_count = sum(map(set(texts).issuperset, rows))
    long_count = sum(len(words) > 2 for words in rows)
    word_count = len({word for text in texts for word in text.split()})
    return (
        combined_count >= max(3, len(rows) / 2)
        or (long_count > 0 and word_count < len(texts))
        or (long_count >= 10 and 2 * len(texts) > row_count)
    )


def _create_separator_error(texts: Sequence[str], mark: str, location: str) -> EntailError:
    example = next((text for text in texts if mark in text.strip(mark)), texts[0])
    return EntailError(
        f'{location}: "{example[:60]}" may be one tag or several. Pass separator="{mark}" to split '
        'it, or separator="|" to keep each cell whole.'
    )


def validate_tags(tags: Sequence[str], known_labels: Collection[str], location: str) -> None:
    """Refuse what is more likely a score, a missing value or a piece of a list than a name."""
    for tag in sorted(set(tags).difference(known_labels)):
        is_unbalanced = tag.count("[") != tag.count("]") or tag.count("{") != tag.count("}")
        if _FRACTION.fullmatch(tag):
            problem = f"holds a number with a fraction. {SCORES_HINT}"
        elif tag.lower() in MISSING_WORDS and tag not in ("none", "na"):
            problem = (
                f'may mark a missing value. Pass negative="{tag}" if such a row has no tags, or '
                f'unknown="{tag}" if its tags are unknown.'
            )
        elif is_unbalanced or _LIST_FRAGMENT.fullmatch(tag[:200]):
            problem = "looks like a piece of a list. Check the cell, and separator=."
        else:
            continue
        raise EntailError(
            f"{location}: the tag {tag[:60]!r} {problem} If it is a name, pass exact_tags=True. "
            "If the tags are in another column, name it with tags=."
        )


def expand_flags(rows: Chunk, column: Column) -> dict[str, Cells] | None:
    """Return the cells of each label if the column holds flags, and else None.

    Flags are objects such as {"sea": 1, "sky": 0}, or lists such as [1, 0, 0] of equal length.
    """
    values: list[Any] = rows.get_values(column)
    if any(values) and all(isinstance(value, dict) or not value for value in values):
        objects = [value or {} for value in values]
        if any(_is_collection(item) for value in objects for item in value.values()):
            return None
        return {
            str(k): build_cells([value.get(k) for value in objects]) for k in list_keys(objects)
        }
    lengths = {len(value) if isinstance(value, list) else 0 for value in values}
    if len(lengths) != 1 or (width := lengths.pop()) < 2:
        return None
    items = build_cells([item for value in values for item in value])
    words = pc.utf8_lower(to_trimmed_text(items))
    is_flag_word = pc.is_in(words, pa.array(["true", "false", "", "nan"])).to_numpy()
    numbers = np.where(is_flag_word, 0, to_floats(words)).reshape(-1, width)
    has_repeats = (np.diff(np.sort(numbers), axis=1) == 0).any()  # which a list of tags has not
    if np.isnan(numbers).any() or not (has_repeats or np.isin(numbers, (-1, 0, 1)).all()):
        return None
    return {str(position): items[position::width] for position in range(width)}
