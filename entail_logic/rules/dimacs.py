"""Parse DIMACS CNF. Each clause becomes an `at_least_one` relation."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Literal, Relation, Source
from entail_logic.utils.errors import EntailError

MAX_VARIABLES = 1_000_000

_HEADER = re.compile(r"p\s+cnf\s+(\d{1,18})\s+(\d{1,18})")
_NAME_COMMENT = re.compile(r"c\s+(?:var\s+)?(\d{1,9})\s+(\S.*)")
_INTEGER = re.compile(r"[-+]?\d{1,18}", re.ASCII)


class _CnfHeader(NamedTuple):
    variable_count: int
    clause_count: int
    source: Source


def parse_dimacs(text: str, file_name: str, variable_names: Sequence[str] = ()) -> Logic:
    """Variable n is the label "n", unless comments (`c 1 cat`) or `variable_names` name all."""
    header: _CnfHeader | None = None
    comment_names: dict[int, str] = {}
    clauses: list[tuple[list[int], Source]] = []
    is_clause_open = False
    for line_number, line in enumerate(map(str.strip, text.split("\n")), 1):
        source = Source(file_name, line_number)
        if line == "%":  # terminates the files of the SATLIB collection
            break
        if not line or line[0] == "c":
            if match := _NAME_COMMENT.fullmatch(line):
                comment_names[int(match[1])] = match[2]
        elif header is None:
            header = _parse_header(line, source)
        else:
            for token in line.split():
                literal = _parse_literal(token, header.variable_count, source)
                if not is_clause_open:
                    clauses.append(([], source))
                if is_clause_open := literal != 0:
                    clauses[-1][0].append(literal)
    header = header or _parse_header("", Source(file_name, 1))
    if len(clauses) != header.clause_count:
        raise EntailError(
            f"{header.source}: the header promises {header.clause_count} clauses, and the file "
            f"has {len(clauses)}. End each clause with 0, or write: "
            f"p cnf {header.variable_count} {len(clauses)}"
        )
    labels = _choose_labels(header.variable_count, comment_names, variable_names)
    relations = (
        Relation(
            "at_least_one",
            tuple(Literal(labels[abs(number) - 1], number > 0) for number in dict.fromkeys(clause)),
            source=source,
        )
        for clause, source in clauses
    )
    return Logic(tuple(relations), labels)


def _parse_header(line: str, source: Source) -> _CnfHeader:
    match = _HEADER.fullmatch(line)
    if match is None or int(match[1]) > MAX_VARIABLES:
        raise EntailError(
            f"{source}: a DIMACS file starts with its numbers of variables (at most "
            f"{MAX_VARIABLES:,}) and clauses. Write a line such as: p cnf 3 2"
        )
    return _CnfHeader(int(match[1]), int(match[2]), source)


def _parse_literal(token: str, variable_count: int, source: Source) -> int:
    if not _INTEGER.fullmatch(token) or abs(int(token)) > variable_count:
        raise EntailError(
            f'{source}: "{token[:20]}" is no variable from 1 to {variable_count}. '
            "Correct it, or the header."
        )
    return int(token)


def _choose_labels(
    variable_count: int, comment_names: Mapping[int, str], variable_names: Sequence[str]
) -> tuple[str, ...]:
    numbers = range(1, variable_count + 1)
    # Comments count only if they name every variable, so "c 3 clauses follow" is not a name.
    if len({comment_names[n] for n in numbers if n in comment_names}) == variable_count:
        return tuple(comment_names[number] for number in numbers)
    numeric_labels = tuple(map(str, numbers))
    if len(variable_names) == variable_count and set(variable_names) != set(numeric_labels):
        return tuple(variable_names)
    return numeric_labels
