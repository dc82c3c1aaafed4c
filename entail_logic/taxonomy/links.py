"""Decoding rows, paths and levels into the links of a hierarchy."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from entail_logic.logic.hierarchy import Hierarchy, Link
from entail_logic.logic.relations import Source
from entail_logic.tables.table import Chunk, Table
from entail_logic.taxonomy.layout import TaxonomyLayout, guess_role, read_relatives, read_texts
from entail_logic.utils.errors import EntailError, LimitError

type SourcedRow = tuple[Source | None, Sequence[str]]

_MAX_PATH_DEPTH = 1000


def decode_table(
    table: Table, rows: Chunk, layout: TaxonomyLayout, sources: Sequence[Source | None]
) -> Hierarchy:
    """Return the hierarchy in `rows`, each of which comes from its entry of `sources`."""
    ids = read_texts(rows, layout.id) if layout.id else []
    names = read_texts(rows, layout.name) if layout.name else []
    if layout.path and layout.separator:
        paths = read_texts(rows, layout.path)
        return decode_paths(paths, layout.separator, sources, ids, names)
    if not (layout.parents or layout.children):
        columns = (read_texts(rows, column) for column in layout.levels or table.columns)
        cells = zip(*columns, strict=True)
        if layout.first:
            return decode_groups(zip(sources, cells, strict=True), layout.first)
        return decode_levels(zip(sources, _fill_down(cells), strict=True), ids)

    assert layout.id is not None
    links, terms = [], set(ids)
    for column in (*layout.parents, *layout.children):
        relatives = read_relatives(rows, column, terms)
        for term, others, source in zip(ids, relatives, sources, strict=True):
            # A table of child and parent may list a root as a parent with no child.
            if others and not term and guess_role(layout.id.name) != "child":
                raise EntailError(f'{source or table.name}: "{layout.id.name}" is empty.')
            for other in others:
                pair = (term, other) if column in layout.parents else (other, term)
                links.append(Link(*pair, source))
    aliases = zip(read_texts(rows, layout.alias) if layout.alias else (), ids, strict=False)
    return Hierarchy(
        deduplicate_links(links),
        {term: name for term, name in zip(ids, names, strict=False) if name and name != term},
        {alias: term for alias, term in aliases if alias and alias not in terms},
    )


def deduplicate_links(links: Iterable[Link]) -> tuple[Link, ...]:
    """Keep the first link of each pair of distinct terms. Some files make a root its own parent."""
    distinct: dict[tuple[str, str], Link] = {}
    for link in links:
        if link.child and link.child != link.parent:
            distinct.setdefault((link.child, link.parent), link)
    return tuple(distinct.values())


def decode_groups(rows: Iterable[SourcedRow], first: str) -> Hierarchy:
    """Each row is a term and then its relatives. `first` is "child" or "parent"."""
    pairs = ((row[0], other, source) for source, row in rows for other in row[1:])
    return Hierarchy(
        deduplicate_links(
            Link(term, other, source) if first == "child" else Link(other, term, source)
            for term, other, source in pairs
            if term and other
        )
    )


def decode_paths(
    cells: Sequence[str],
    separator: str,
    sources: Sequence[Source | None],
    ids: Sequence[str] = (),
    names: Sequence[str] = (),
) -> Hierarchy:
    """Link "a/b/c" to "a/b", and that to "a". A term is its id, or else its path as written.

    A term with an id may have several paths: in several rows, or in a cell joined by "|" or ";".
    """

    def split_path(path: str) -> tuple[str, ...]:
        steps = tuple(filter(None, map(str.strip, path.split(separator))))
        if len(steps) > _MAX_PATH_DEPTH:
            raise LimitError(f"The path {path[:40]!r} has over {_MAX_PATH_DEPTH:,} levels.")
        return steps

    are_codes = ids and separator == "."
    paths = [
        (row, path.strip())
        for row, cell in enumerate(cells)
        for path in (re.split(r"[|;]", cell) if are_codes else [cell])
    ]
    terms = {split_path(path): path for _, path in reversed(paths)}
    links: dict[str, Link] = {}
    for row, path in paths:
        steps = split_path(path)
        while len(steps) > 1 and terms[steps] not in links:
            prefix = terms[steps].rstrip().removesuffix(separator).rpartition(separator)[0]
            parent = terms.setdefault(steps[:-1], prefix.rstrip())
            links[terms[steps]] = Link(terms[steps], parent, sources[row])
            steps = steps[:-1]
    # A term's name is its last step, unless that is a number, as in "01/03".
    term_names = {term: key[-1] for key, term in terms.items() if key and not key[-1].isdecimal()}
    term_names |= {path: names[row] for row, path in paths if names and names[row]}
    tree = Hierarchy(tuple(links.values()), term_names)
    return _assign_ids(tree, {path: ids[row] for row, path in paths if ids})


def decode_levels(rows: Iterable[SourcedRow], ids: Sequence[str] = ()) -> Hierarchy:
    """Each row is a term's ancestors from the top, and then the term.

    Terms are their names if those are unique, and else their paths.
    """
    # Tables often pad a short path by repeating its last name.
    paths = [(source, tuple(k for k, _ in groupby(filter(None, row)))) for source, row in rows]
    sources = {
        path[:end]: source for source, path in paths[::-1] for end in range(len(path), 0, -1)
    }
    are_unique = len({path[-1] for path in sources}) == len(sources)
    terms = {path: path[-1] if are_unique else " > ".join(path) for path in reversed(sources)}
    links = (Link(terms[path], terms[path[:-1]], sources[path]) for path in terms if path[1:])
    tree = Hierarchy(tuple(links), {} if are_unique else {terms[path]: path[-1] for path in terms})
    return _assign_ids(tree, {terms[p]: id for (_, p), id in zip(paths, ids, strict=False) if p})


def _assign_ids(tree: Hierarchy, ids: Mapping[str, str]) -> Hierarchy:
    """Rename terms to their ids. The former spellings become aliases."""
    ids = {term: id for term, id in ids.items() if id}
    if not ids:
        return tree
    links = (Link(ids.get(c, c), ids.get(p, p), source) for c, p, source in tree.links)
    names = {ids.get(term, term): tree.names.get(term, term) for term in tree.terms}
    return replace(tree, links=deduplicate_links(links), names=names, aliases=ids)


def _fill_down(rows: Iterable[Sequence[str]]) -> Iterator[list[str]]:
    """Fill the empty cells before a row's first name from the row above, as in an outline."""
    previous: list[str] = []
    for row in rows:
        indent = next((position for position, cell in enumerate(row) if cell), 0)
        previous = [*previous[:indent], *row[indent:]]
        yield previous
