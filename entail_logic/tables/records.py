"""Reading and writing JSON: one row per line, an array of rows, or a single row."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import IO, Any

import orjson
import pyarrow as pa

from entail_logic.tables.cells import infer_type
from entail_logic.tables.sources import InputFile
from entail_logic.tables.table import BARE_LIST_KEY, BareList, JsonChunk, Table, list_keys
from entail_logic.utils.errors import EntailError

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
BLOCK_CHARACTERS = 1 << 20
# Maps each digit to "0", keeps ".", and maps every other byte to a space.
_DIGIT_MASK = bytes(48 if 48 <= byte <= 57 else 46 if byte == 46 else 32 for byte in range(256))
_LONG_INTEGER = b" " + b"0" * 19


def open_json(source: InputFile) -> Table:
    """Open a JSON file. The header has the keys of the first chunk; later rows may add others."""

    @cache
    def infer_file_types() -> dict[str, pa.DataType]:
        examples: dict[str, list[Any]] = {}  # a value of each type that a key has in some chunk
        for chunk in _read_chunks(source):
            for key in list_keys(chunk.data):
                examples.setdefault(key, []).extend(_list_examples(r.get(key) for r in chunk.data))
        return {key: infer_type(values) or pa.string() for key, values in examples.items()}

    def read_chunks() -> Iterator[JsonChunk]:
        for chunk in _read_chunks(source):
            yield replace(chunk, infer_file_types=infer_file_types)

    first_chunk = next(_read_chunks(source), None)
    if not (first_chunk and (keys := list_keys(first_chunk.data))):
        raise EntailError(f"{source.name} is empty. It needs a JSON object on each line.")
    return Table(source.name, keys, read_chunks)


def _list_examples(values: Iterable[Any]) -> list[Any]:
    """Return a few values from which `infer_type` infers the same type as from all `values`."""
    examples: dict[object, Any] = {}
    for value in values:
        if type(value) is list:
            examples.update(((list, type(item)), [item]) for item in value)
        is_too_large = type(value) is int and value.bit_length() > 63
        examples[type(value), is_too_large] = str(value) if is_too_large else value
    return list(examples.values())


def _read_chunks(source: InputFile) -> Iterator[JsonChunk]:
    with source.open_text() as stream:
        lines = stream.readlines(BLOCK_CHARACTERS)
        lines += [stream.readline()]
        if _is_single_document(source, [line.strip() for line in lines if line.strip()]):
            document = _parse_rows(source, {1: "".join(lines) + stream.read()})[0]
            rows = document if type(document) is list else [document]
            yield _build_chunk(source, "row", range(1, len(rows) + 1), rows, 1.0)
            return
        first_line = 1
        while lines:
            texts = {n: line for n, line in enumerate(lines, first_line) if line.strip()}
            if texts:
                fraction = source.estimate_fraction(sum(map(len, lines)))
                yield _build_chunk(source, "line", [*texts], _parse_rows(source, texts), fraction)
            first_line += len(lines)
            lines = stream.readlines(BLOCK_CHARACTERS)


def _is_single_document(source: InputFile, lines: Sequence[str]) -> bool:
    if len(lines) < 2:
        is_array_of_rows = lines and re.match(r"\[\s*[{\[]", lines[0])
        return bool(is_array_of_rows) and source.suffix not in JSON_LINES_SUFFIXES
    return not (lines[0].endswith(("]", "}")) and lines[1].startswith(("[", "{")))


def _parse_rows(source: InputFile, texts: dict[int, str]) -> list[Any]:
    """Parse each text, given by the number of its first line."""
    # orjson is faster, but it rounds integers beyond 64 bits and refuses NaN.
    if _LONG_INTEGER not in "".join(texts.values()).encode().translate(_DIGIT_MASK):
        try:
            return list(map(orjson.loads, texts.values()))
        except orjson.JSONDecodeError:
            pass
    rows = []
    for line_number, text in texts.items():
        try:
            rows.append(json.loads(text.rstrip()))
            json.dumps(rows[-1], ensure_ascii=False).encode()  # refuses half a surrogate pair
        except UnicodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise EntailError(
                f"{source.name}, line {line_number + getattr(error, 'lineno', 1) - 1} is not JSON: "
                f"{getattr(error, 'msg', error)}. Expected an object or a list on each line, or "
                "one JSON document."
            ) from error
    return rows


def _build_chunk(
    source: InputFile, unit: str, numbers: Sequence[int], rows: list[Any], fraction: float
) -> JsonChunk:
    for index, row in enumerate(rows):
        if type(row) is list:
            rows[index] = BareList({BARE_LIST_KEY: row})
        elif type(row) is not dict:
            raise EntailError(
                f"{source.name}, {unit} {numbers[index]}: a row must be an object or a list."
            )
    return JsonChunk.create(rows, f"{source.name}, {unit}", numbers, fraction)


def encode_json_lines(records: Sequence[Any]) -> bytes:
    """Serialize one record per line. NaN becomes null."""
    try:
        option = orjson.OPT_APPEND_NEWLINE | orjson.OPT_NON_STR_KEYS
        return b"".join([orjson.dumps(record, str, option) for record in records])
    except orjson.JSONEncodeError:  # an integer beyond 64 bits
        lines = (json.dumps(record, ensure_ascii=False, default=str) for record in records)
        return "".join(f"{line}\n" for line in lines).encode()


def write_json_array(blocks: Iterable[bytes], file: IO[bytes]) -> None:
    """Write blocks of JSON Lines as one array."""
    file.write(b"[")
    for index, block in enumerate(filter(None, blocks)):
        file.write((b",\n" if index else b"\n") + block[:-1].replace(b"\n", b",\n"))
    file.write(b"\n]\n")
