"""Ontologies in the OBO flat file format, version 1.4.

A term implies what it is (is_a, the genus of an intersection, a union that contains it, an
equivalent term) and what it is part of. Those are the links along which an annotation holds.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from entail_logic.logic.hierarchy import Hierarchy, Link
from entail_logic.logic.relations import Source
from entail_logic.taxonomy.links import deduplicate_links
from entail_logic.utils.errors import EntailError, EntailWarning, format_count

_LINK_TAGS = ("is_a", "relationship", "intersection_of", "union_of", "equivalent_to")
_TAGS = ("id", "name", "alt_id", "is_obsolete", "replaced_by", *_LINK_TAGS)
# Searching for the line break is many times faster than anchoring at the start of each line.
_LINE = re.compile(
    rf"\n[ \t]*+(?:\[(\w+)\]|({'|'.join(_TAGS)}|xref(?=: *BFO)):((?:[^\n\\]++|\\[\s\S])*+))"
)
_BRACED_TEXT = r'(?:"(?:[^"\\]|\\.)*+"|[^"{}])*+\}'
_BEFORE_COMMENT = re.compile(rf"(?:[^!\\{{]++|\\[\s\S]|\{{{_BRACED_TEXT}|\{{)*+")
_QUALIFIER_BLOCK = re.compile(rf"(?<!\\)\{{\s*+[\w:]++\s*+={_BRACED_TEXT}$")
_QUALIFIER = re.compile(r'(?<![\w:])([\w:]++)\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"|([^\s,}]*+))')
_ESCAPES = {"n": "\n", "t": "\t", "W": " ", "\n": ""}
_PART_OF = ("part_of", "BFO:0000050", "OBO_REL:part_of")


class _Clause(NamedTuple):
    tag: str
    value: str
    qualifiers: dict[str, str]
    line_number: int


def read_obo(text: str, file_name: str) -> Hierarchy:
    frames = _parse_frames(text, file_name)
    part_relations = _find_part_relations(frames["Typedef"])
    links, skipped_links = list[Link](), list[Link]()
    names, aliases, replacements = {}, {}, {}
    for term, clauses in frames["Term"].items():
        if any(clause.tag == "is_obsolete" and clause.value == "true" for clause in clauses):
            successors = {clause.value for clause in clauses if clause.tag == "replaced_by"}
            if len(successors) == 1:
                replacements[term] = successors.pop()
            continue
        names[term] = term
        for tag, value, qualifiers, line_number in clauses:
            if tag == "name":
                names[term] = value
            elif tag == "alt_id":
                aliases[value] = term
            elif tag in _LINK_TAGS:
                target = links if _is_unconditional(qualifiers) else skipped_links
                pairs = _list_pairs(term, tag, value.split(), part_relations)
                target += [Link(*pair, Source(file_name, line_number)) for pair in pairs]
    for obsolete_term in list(replacements):
        chain = [obsolete_term]  # a replacement may be obsolete in turn
        while chain[-1] in replacements:
            chain.append(replacements.pop(chain[-1]))
        for term in chain[:-1]:
            aliases.setdefault(term, aliases.get(chain[-1], chain[-1]))
    if skipped_links:
        warnings.warn(
            f"Left out {format_count(len(skipped_links), 'link')} that a qualifier limits or "
            f"negates, the first in {skipped_links[0].source}.",
            EntailWarning,
            stacklevel=2,
        )
    aliases = {alias: term for alias, term in aliases.items() if alias not in names}
    renamed = (Link(aliases.get(c, c), aliases.get(p, p), source) for c, p, source in links)
    tree = Hierarchy(deduplicate_links(renamed), names, aliases)
    if not (tree or skipped_links):
        raise EntailError(f"{file_name} links no term to a parent. Give its terms is_a lines.")
    return tree


def _parse_frames(text: str, file_name: str) -> dict[str, dict[str, list[_Clause]]]:
    """Return the relevant clauses, by frame type and id. Frames with the same id are merged."""
    frames: dict[str, dict[str, list[_Clause]]] = defaultdict(dict)
    text, frame_type, clauses = "\n" + text, "", None
    line_number = counted_offset = 0
    for match in _LINE.finditer(text):
        if match[1]:
            frame_type, clauses = match[1], None
            continue
        line_number += text.count("\n", counted_offset, match.start(2))
        counted_offset = match.start(2)
        clause = _Clause(match[2], *_parse_value(match[3]), line_number)
        if clause.tag == "id" and frame_type:
            clauses = frames[frame_type].setdefault(clause.value, [])
        elif clauses is not None:
            clauses.append(clause)
        elif frame_type == "Term" and clause.tag in _LINK_TAGS:
            raise EntailError(
                f"{Source(file_name, line_number)}: this term has no id yet. Put its id: "
                "line first."
            )
    return frames


def _parse_value(text: str) -> tuple[str, dict[str, str]]:
    """Parse what follows a tag: a value, optional {qualifiers}, and an optional ! comment."""
    if "{" not in text and "\\" not in text:
        return text.partition("!")[0].strip(), {}
    match = _BEFORE_COMMENT.match(text)
    value, qualifiers = match[0].strip() if match else "", {}
    if block := _QUALIFIER_BLOCK.search(value):
        value = value[: block.start()].rstrip()
        qualifiers = {key: quoted or bare for key, quoted, bare in _QUALIFIER.findall(block[0])}
    unescaped = re.sub(r"\\([\s\S])", lambda escape: _ESCAPES.get(escape[1], escape[1]), value)
    return unescaped, qualifiers


def _find_part_relations(relations: dict[str, list[_Clause]]) -> set[str]:
    """Return the ids of part_of and of its subrelations."""
    subrelations = defaultdict(list)
    for relation, clauses in relations.items():
        for clause in clauses:
            if clause.tag in ("name", "xref", "is_a"):
                subrelations[clause.value.replace(" ", "_")].append(relation)
    queue = list(_PART_OF)
    for relation in queue:  # grows during the loop
        queue += subrelations.pop(relation, ())
    return set(queue)


def _list_pairs(
    term: str, tag: str, words: list[str], part_relations: set[str]
) -> Iterator[tuple[str, str]]:
    """Yield the (child, parent) pairs that a clause states."""
    if len(words) == 2 and words[0] in part_relations:
        yield term, words[1]
    elif (len(words) == 1 and tag != "relationship") or (words and tag == "is_a"):
        if tag != "union_of":
            yield term, words[0]
        if tag in ("union_of", "equivalent_to"):
            yield words[0], term


def _is_unconditional(qualifiers: dict[str, str]) -> bool:
    """Whether every instance of the term has such a relative."""
    min_count = qualifiers.get("cardinality", qualifiers.get("minCardinality"))
    is_optional = min_count == "0" or (min_count is None and "maxCardinality" in qualifiers)
    flags = {key for key, value in qualifiers.items() if value.lower() == "true"}
    is_only_universal = "all_only" in flags and "all_some" not in flags
    has_context = qualifiers.keys() & {"gci_relation", "gci_filler"}
    return not (is_optional or is_only_universal or flags & {"not", "negated"} or has_context)
