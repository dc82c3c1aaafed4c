"""Taxonomies in JSON: a mapping, a nested tree, or records that refer to each other."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from entail_logic.logic.hierarchy import Hierarchy
from entail_logic.logic.relations import Source
from entail_logic.tables.cells import to_list
from entail_logic.tables.reader import build_table
from entail_logic.tables.table import Table, TextRow, list_keys
from entail_logic.taxonomy.layout import (
    SHAPES,
    TaxonomyOptions,
    detect_direction,
    format_term,
    has_links,
)
from entail_logic.taxonomy.links import SourcedRow, decode_groups, decode_levels
from entail_logic.utils.errors import EntailError

type JsonObject = dict[str, Any]

_NON_SPACE = re.compile(r"\S")


def read_json(text: str, name: str, options: TaxonomyOptions) -> Hierarchy | Table:
    """Return the hierarchy, or the table that the document amounts to. Numbers become text."""
    decoder = json.JSONDecoder(
        parse_int=str,
        parse_float=lambda number: number.removesuffix(".0"),
        object_pairs_hook=_merge_repeated_keys,
    )
    values, end = [], 0
    try:
        while start := _NON_SPACE.search(text, end):  # JSON Lines counts as a list
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
        return _Document(name, options).decode(values[0] if len(values) == 1 else values)
    except json.JSONDecodeError as error:
        raise EntailError(f"{name}, line {error.lineno}: this is not JSON: {error.msg}.") from None
    except RecursionError:
        raise EntailError(f"{name} is nested too deeply. Give child and parent columns.") from None


def _merge_repeated_keys(pairs: list[tuple[str, Any]]) -> JsonObject:
    merged: JsonObject = {}
    for key, value in pairs:
        merged[key] = [*to_list(merged[key]), *to_list(value)] if key in merged else value
    return merged


def _is_list_of(value: Any, item_type: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, item_type) for v in value)


@dataclass(frozen=True)
class _Document:
    name: str
    options: TaxonomyOptions

    def decode(self, value: Any) -> Hierarchy | Table:
        if _is_list_of(value, str) or _is_list_of(value, list):
            rows = [TextRow(0, list(map(format_term, to_list(item)))) for item in value]
            return build_table(self.name, "row", None, rows)
        if isinstance(value, dict) and self._is_record(value) and self._list_children(value):
            has_root = self._get_field(value, "id", "name")
            return self._decode_records([value] if has_root else self._list_children(value))
        items = list(value.values()) if isinstance(value, dict) else value
        if _is_list_of(items, dict) and any(map(self._is_record, items)):
            if isinstance(value, dict) and not any(self._get_field(item, "id") for item in items):
                id_key = str(self.options.named_fields.get("id", "id"))
                items = [{id_key: key, **item} for key, item in value.items()]
            return self._decode_records(items)
        for records in self._find_record_lists(value):  # as in {"version": 3, "categories": [...]}
            return self._decode_records(records)
        if isinstance(value, dict) and not any(
            isinstance(item, dict) for each in items for item in to_list(each)
        ):
            return self._decode_mapping(value)
        return decode_levels(self._walk_keys(value, ()))

    def _is_record(self, value: JsonObject) -> bool:
        """Whether the keys are field names, and not terms."""
        for key, item in value.items():
            role = self.options.get_role(key)
            if role in ("parent", "children") and not isinstance(item, dict):
                return True
            if role in ("id", "name", "child", "path", "level") and isinstance(item, str):
                return True
        return False

    def _find_record_lists(self, value: Any) -> Iterator[list[JsonObject]]:
        """Yield the lists of records, at any depth, that state links."""
        if _is_list_of(value, dict) and any(map(self._is_record, value)):
            roles = list(map(self.options.get_role, list_keys(value)))
            if has_links(roles) or self._list_children(value[0]):
                yield value
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from self._find_record_lists(item)

    def _list_child_keys(self, record: JsonObject) -> list[str]:
        return [key for key in record if self.options.get_role(key) in ("children", "subcategory")]

    def _list_children(self, record: JsonObject) -> list[Any]:
        """Return the record's children, if they are nested in it as records."""
        lists = (record[key] for key in self._list_child_keys(record))
        children = [child for items in lists if isinstance(items, list) for child in items]
        return children if any(isinstance(child, dict) for child in children) else []

    def _get_field(self, record: Any, *roles: str) -> str:
        if not isinstance(record, dict):
            return format_term(record)
        keys = (key for role in roles for key in record if self.options.get_role(key) == role)
        return format_term(next((record[key] for key in keys), None))

    def _decode_records(self, roots: list[Any]) -> Hierarchy | Table:
        """Flatten nested records into a table. Those with no ids are identified by their paths."""
        roots = [root for root in roots if isinstance(root, dict)]
        if not any(map(self._list_children, roots)):
            return Table.from_records(self.name, roots)
        has_ids, records = bool(self._get_field(roots[0], "id")), []
        stack: list[tuple[Any, tuple[str, ...]]] = [(root, ()) for root in reversed(roots)]
        while stack:
            record, ancestors = stack.pop()
            term = (
                self._get_field(record, "id") if has_ids else self._get_field(record, "name", "id")
            )
            if not term:
                raise EntailError(
                    f"{self.name}: a term under {' > '.join(ancestors) or 'the top'} has no "
                    f"{'id' if has_ids else 'name'}. Give every term one, or name its key, as in "
                    'load_hierarchy(name="KEY").'
                )
            record = record if isinstance(record, dict) else {}
            keys = self._list_child_keys(record)
            stack += [(c, (*ancestors, term)) for k in keys for c in to_list(record[k])[::-1]]
            fields = {k: v for k, v in record.items() if self.options.get_role(k) in ("", "status")}
            if has_ids:
                fields |= {"id": term, "name": self._get_field(record, "name")}
                records.append({**fields, "parent": ancestors[-1] if ancestors else None})
            else:
                levels = {f"level {depth}": name for depth, name in enumerate([*ancestors, term])}
                records.append(fields | levels)
        return FlatTree.from_records(self.name, records)

    def _walk_keys(self, value: Any, ancestors: tuple[str, ...]) -> Iterator[SourcedRow]:
        """Yield the path to each term of a nested tree whose keys are names."""
        source = Source(self.name, 0)
        yield source, ancestors
        for item in to_list(value):
            if isinstance(item, dict) and self._is_record(item):
                raise EntailError(
                    f"{self.name}: the records under {' > '.join(ancestors)} do not name their "
                    'parents or children. Name those keys, as in load_hierarchy(id="KEY", '
                    f'parent="KEY"). {SHAPES}'
                )
            if isinstance(item, dict):
                for key, subtree in item.items():
                    yield from self._walk_keys(subtree, (*ancestors, key.strip()))
            elif isinstance(value, list) and isinstance(item, str):
                yield source, (*ancestors, item.strip())

    def _decode_mapping(self, mapping: JsonObject) -> Hierarchy:
        rows = [[key.strip(), *map(format_term, to_list(value))] for key, value in mapping.items()]
        pairs = [(row[0], other) for row in rows for other in row[1:] if other]
        # With one value for each key, two keys that share a value are its children.
        is_function = not any(isinstance(value, list) for value in mapping.values())
        is_many_to_one = is_function and len({other for _, other in pairs}) < len(pairs)
        first = self.options.first or ("child" if is_many_to_one else detect_direction(pairs))
        if first is None:
            raise EntailError(
                f"{self.name}: it is not clear whether each key is a parent or a child. Pass "
                'load_hierarchy(first="parent") if keys list their children, or else first="child".'
            )
        return decode_groups(((Source(self.name, 0), row) for row in rows), first)


class FlatTree(Table):
    """The records of a nested tree as a table, whose columns already have standard names."""
