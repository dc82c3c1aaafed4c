"""Labels and features in ARFF (Mulan, MEKA or Clus) and in extreme classification's text."""

import io
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
from scipy import sparse

from entail_logic.io.datasets.decoder import LabelFile
from entail_logic.io.datasets.features import RawFeatures
from entail_logic.io.datasets.layout import LabelOptions
from entail_logic.io.datasets.values import (
    NO,
    UNKNOWN,
    Codes,
    LabelCells,
    LabelValueMap,
    create_cell_error,
)
from entail_logic.tables.arff import Arff
from entail_logic.tables.sources import InputFile, strip_compression_suffix
from entail_logic.tables.table import Table
from entail_logic.utils.errors import EntailError, LimitError, format_names

MAX_NUMBERED_COLUMNS = 5_000_000
_LABELS_HINT = "Name the label columns with labels=."
_MEKA_COUNT = re.compile(r"[:\s]-C\s+(-?\d{1,9})")
_SIZES_LINE = re.compile(rb"\s*(\d+) +(\d+) +(\d+) *[\r\n]")
_SPARSE_ROW = re.compile(rb"\s*(\d+(, ?\d+)*)? +\d+:[-+.\d]+([eE][-+]?\d+)?( |\r?$)", re.MULTILINE)


def decode_arff(arff: Arff, options: LabelOptions) -> LabelFile:
    if arff.class_cells and options.labels is None:
        labels = _decode_classes(arff, options.value_map)
        return LabelFile(labels, decode_arff_features(arff), "its hierarchical attribute")
    positions, marker = _find_label_positions(arff, options.labels)
    names = [arff.attributes[position].name for position in positions]
    labels = LabelCells.from_columns(names, _decode_labels(arff, positions, options.value_map))
    return LabelFile(labels, decode_arff_features(arff, positions), marker)


def _decode_labels(arff: Arff, positions: list[int], value_map: LabelValueMap) -> Iterator[Codes]:
    matrix = arff.numbers[:, positions].tocsc()
    encode_values = cache(lambda values: value_map.encode(pa.chunked_array([values])))
    for column, position in enumerate(positions):
        attribute = arff.attributes[position]
        if attribute.is_text:
            raise EntailError(f'{arff.name}: "{attribute.name}" is not 0 or 1. {_LABELS_HINT}')
        numbers = matrix[:, [column]].toarray()[:, 0]
        if attribute.values:
            codes = encode_values(attribute.values)[np.nan_to_num(numbers).astype(int)]
        else:
            codes = value_map.encode_numbers(numbers)
        codes[np.isnan(numbers)] = value_map.words.get("?", value_map.empty)
        if (codes < 0).any():
            row = int(np.argmax(codes < 0))
            text = "" if np.isnan(numbers[row]) else f"{numbers[row]:g}"
            text = attribute.values[int(numbers[row])] if attribute.values and text else text
            location = f'{arff.name}, line {arff.line_numbers[row]}, label "{attribute.name}"'
            raise create_cell_error(location, text)
        yield codes


def _decode_classes(arff: Arff, value_map: LabelValueMap) -> LabelCells:
    """In Clus a cell such as "01/02@03" names classes, and the row has their ancestors too."""
    if len(arff.class_cells) > 1:
        raise EntailError(f"{arff.name} has more than one hierarchical attribute. Keep one.")
    ((position, cells),) = arff.class_cells.items()
    parents = arff.attributes[position].parents
    column_of_class = {name: column for column, name in enumerate(parents)}
    missing_code = value_map.words.get("?", value_map.empty)
    rows, columns = [], []
    for row, cell in enumerate(cells):
        location = f"{arff.name}, line {arff.line_numbers[row]}"
        if cell == "?" and missing_code not in (NO, UNKNOWN):
            raise create_cell_error(f"{location}: the class", "")
        frontier = {name.strip() for name in cell.split("@")} - {"?", "root"}
        if undeclared := sorted(frontier - parents.keys()):
            raise EntailError(
                f"{location}: the header lists no class {format_names(undeclared)}. Add it."
            )
        classes: set[str] = set()
        while frontier:
            classes |= frontier
            frontier = {parent for name in frontier for parent in parents[name]} - classes
        rows += [row] * len(classes)
        columns += [column_of_class[name] for name in classes]
    is_incomplete = np.array([cell == "?" and missing_code == UNKNOWN for cell in cells])
    return LabelCells.from_positives(list(parents), rows, columns, is_incomplete)


def decode_arff_features(arff: Arff, label_positions: Sequence[int] = ()) -> RawFeatures:
    """Keep numeric and yes-or-no attributes sparse, and other nominal ones as categories."""
    encode_values = cache(
        lambda values: LabelValueMap().encode(pa.chunked_array([values])).tolist()
    )
    sparse_positions, is_inverted, cells, categories = [], [], {}, {}
    for position in sorted(set(range(len(arff.attributes))) - set(label_positions)):
        attribute = arff.attributes[position]
        codes = encode_values(attribute.values) if attribute.values else [0, 1]
        if codes not in ([0, 1], [1, 0], [0], [1]):
            numbers = arff.numbers[:, [position]].toarray()[:, 0]
            indices = pa.array(numbers, pa.int64(), from_pandas=True)
            cells[attribute.name] = pa.chunked_array([attribute.values]).take(indices)
            categories[attribute.name] = attribute.values or ()
        elif not attribute.is_text:
            sparse_positions.append(position)
            is_inverted.append(codes[0] == 1)
    values, row_count = arff.numbers[:, sparse_positions], len(arff.line_numbers)
    if any(is_inverted):  # a sparse row omits the first declared value, which in {1,0} is 1
        ones = sparse.csr_array(np.ones((row_count, 1))) @ sparse.csr_array([is_inverted])
        values = (ones + values.multiply(np.where(is_inverted, -1, 1))).tocsr()
    names = [arff.attributes[position].name for position in sparse_positions]
    return RawFeatures(arff.name, row_count, cells, None, (), names, values, categories)


def read_mulan_labels(path: Path) -> list[str]:
    """Return the names in a Mulan XML file, however they are nested."""
    try:
        with InputFile(path).open_binary() as stream:
            elements = ElementTree.parse(stream).iterfind(".//{*}label[@name]")
    except ElementTree.ParseError as error:
        raise EntailError(f"{path} is not well-formed XML: {error}.") from error
    if names := [element.attrib["name"] for element in elements]:
        return names
    raise EntailError(f'{path} has no <label name="..."> elements. {_LABELS_HINT}')


def find_mulan_file(path: Path) -> Path | None:
    """Find the XML file beside a data file. scene.xml also serves scene-train.arff."""
    stem = strip_compression_suffix(path).stem
    matches = [
        xml_path
        for xml_path in path.parent.glob("*.xml", case_sensitive=False)
        if re.match(rf"{re.escape(xml_path.stem.lower())}($|[-_. ])", stem)
    ]
    return max(matches, key=lambda xml_path: len(xml_path.name), default=None)


def _find_label_positions(arff: Arff, selectors: Sequence[str] | None) -> tuple[list[int], str]:
    """Return the positions of the labels, and what marks them."""
    names = [attribute.name for attribute in arff.attributes]
    table, marker = Table(arff.name, names, lambda: iter(())), "labels="
    if selectors is None and (xml_path := find_mulan_file(Path(arff.name))):
        # The XML file is right where MEKA's count is out of date.
        selectors, marker = read_mulan_labels(xml_path), f'labels="{xml_path}"'
        if missing := sorted(set(selectors) - set(names)):
            raise EntailError(f"{xml_path} names {format_names(missing)}, which {arff.name} lacks.")
    if selectors:
        return sorted(column.position for column in table.select_columns(selectors)), marker
    match = _MEKA_COUNT.search(arff.relation)
    if match and 0 < abs(count := int(match[1])) <= len(names):
        positions = list(range(len(names)))
        return positions[:count] if count > 0 else positions[count:], f"its -C {count}"
    raise EntailError(
        f"{arff.name} does not say which attributes are labels: there is no Mulan XML file beside "
        f"it and no -C in its @relation line. {_LABELS_HINT}"
    )


def is_sparse_text(source: InputFile) -> bool:
    """Whether the file has lines such as "3,7 12:0.5 40:1"."""
    head = source.head.removeprefix("\ufeff".encode())
    has_suffix = source.suffix in (".svm", ".libsvm")
    return has_suffix or bool(_SIZES_LINE.match(head) or _SPARSE_ROW.match(head))


def read_sparse_text(source: InputFile, min_feature_count: int = 0) -> LabelFile:
    """Read numbered labels and features. The first line may count rows, features and labels."""
    from sklearn.datasets import load_svmlight_file

    with source.open_text() as stream:
        text = stream.read().encode()
    sizes = _SIZES_LINE.match(text)
    row_count, feature_count, label_count = map(int, sizes.groups()) if sizes else (0, 0, 0)
    body = text[sizes.end() if sizes else 0 :].replace(b", ", b",")
    if sizes and len(lines := body.splitlines()) == row_count:
        # scikit-learn would skip a row that has neither labels nor features.
        body = b"\n".join(line if line.strip() else b"0:0" for line in lines)
    try:
        X, tags = load_svmlight_file(io.BytesIO(body), multilabel=True, zero_based=True)
    except (ValueError, OverflowError) as error:
        raise EntailError(
            f'Cannot read {source.name}: {error}. Each line must be like "3,7 12:0.5 40:1".'
        ) from error

    if not tags or (sizes and len(tags) != row_count):
        raise EntailError(
            f"{source.name} has {len(tags):,} rows, but should have {row_count or 'some'}."
        )
    columns = np.array([tag for row in tags for tag in row])
    is_invalid = ~(columns >= 0) | (columns % 1 != 0) | (columns >= (label_count or np.inf))
    if is_invalid.any():
        tag = columns[is_invalid][0]
        limit = f", here below {label_count:,} as its first line states" if sizes else ""
        raise EntailError(
            f"{source.name} uses the label {tag:g}. Labels are integers from 0{limit}."
        )
    label_count = label_count or int(columns.max(initial=-1)) + 1
    feature_count = max(feature_count, X.shape[1], min_feature_count)
    if max(label_count, feature_count) > MAX_NUMBERED_COLUMNS:
        raise LimitError(f"{source.name} has over {MAX_NUMBERED_COLUMNS:,} labels or features.")

    rows = np.repeat(np.arange(len(tags)), list(map(len, tags)))
    names = list(map(str, range(max(label_count, feature_count))))
    labels = LabelCells.from_positives(
        names[:label_count], rows, columns, np.zeros(len(tags), bool)
    )
    values = sparse.csr_array((X.data, X.indices, X.indptr), (len(tags), feature_count))
    features = RawFeatures(source.name, len(tags), {}, None, (), names[:feature_count], values)
    return LabelFile(labels, features, "its numbered labels", lists_every_label=bool(sizes))
