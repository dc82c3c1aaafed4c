"""The record: the statements that describe a rule file and what the library wrote in it.

A deleted line leaves no trace, so only the record distinguishes a rejected rule from a new one.
Each statement is one self-contained line, so the record survives sorting and merges in git. A rule
is referenced as a list, such as `[0.9,"implies","a","b"]`, so that searching for the rule's text,
or deleting the lines that contain it, affects only the rule itself.

To add a statement, extend `RECORD_FUNCTORS`, `Record.add_statement` and `format_record`.
"""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import batched

from entail_logic.logic.relations import (
    KINDS,
    Evidence,
    Gate,
    Leak,
    Literal,
    Relation,
    quote_name,
)
from entail_logic.rules.problog.facts import (
    parse_label_or_leak,
    parse_literal,
    parse_number,
    parse_probability,
    parse_relation,
)
from entail_logic.rules.problog.parser import LIST, Compound, Statement, Term
from entail_logic.utils.errors import EntailError

FORMAT_VERSION = 3
RECORD_FUNCTORS = frozenset(
    {
        "column_order",
        "copied_from",
        "file_digest",
        "file_format",
        "fit_note",
        "fitted_for",
        "learned_rule",
        "mined_rule",
        "mining_note",
        "rejected_rule",
        "term_alias",
        "term_name",
        "written_lines",
    }
)
_COLUMNS_PER_LINE = 20
_CHECKSUMS_PER_LINE = 7

type Subject = Relation | Leak


@dataclass
class Record:
    """The record of one file. Rules and leaks are keyed by `format_reference`."""

    format_version: int | None = None
    column_order: dict[int, tuple[str | Leak, ...]] = field(default_factory=dict)  # by part
    mined: dict[str, Subject] = field(default_factory=dict)  # with evidence and topic
    rejected: dict[str, Subject] = field(default_factory=dict)
    learned: set[str] = field(default_factory=set)
    fitted_for: dict[str, Subject] = field(default_factory=dict)
    checksums: set[str] = field(default_factory=set)  # of the generated labels, leaks and weights
    origins: dict[str, str] = field(default_factory=dict)  # relative path by statement checksum
    notes: dict[int, str] = field(default_factory=dict)  # by position
    fit_notes: dict[int, str] = field(default_factory=dict)
    term_names: dict[str, str] = field(default_factory=dict)
    term_aliases: dict[str, str] = field(default_factory=dict)
    digest: str | None = None  # see `writer.format_file`; None if the file holds a user's edits

    def add_statement(self, statement: Statement) -> None:
        """Parse and store a statement whose functor is in `RECORD_FUNCTORS`."""
        assert statement.head is not None
        try:
            if statement.strength is not None or statement.body is not None:
                raise ValueError("expected a fact")
            self._add_fact(statement.head)
        except ValueError as error:
            raise EntailError(
                f"this {statement.head.functor} statement is damaged ({str(error).rstrip('.')}). "
                "Restore it, or delete it."
            ) from None

    def set_columns(self, columns: Iterable[str | Leak]) -> None:
        self.column_order = dict(enumerate(batched(columns, _COLUMNS_PER_LINE, strict=False), 1))

    def annotate_rule(self, rule: Relation) -> Relation:
        """Return `rule` with its recorded evidence, topic and `learned` flag."""
        if not (self.mined or self.learned):
            return rule
        reference = format_reference(rule)
        if reference in self.learned:
            return replace(rule, learned=True)
        mined = self.mined.get(reference)
        if isinstance(mined, Relation) and not rule.learned:
            return replace(rule, evidence=mined.evidence, topic=mined.topic)
        return rule

    def _add_fact(self, head: Compound) -> None:
        match head:
            case Compound("file_format", (int(version),)):
                self.format_version = version
            case Compound("column_order", (int(part), columns)):
                if part in self.column_order:
                    raise ValueError(f"part {part} is given twice")
                self.column_order[part] = tuple(map(_parse_column, _get_items(columns)))
            case Compound("mined_rule", (reference, fields)):
                add_subjects(self.mined, [_add_evidence(_parse_reference(reference), fields)])
            case Compound("rejected_rule", (reference,)):
                add_subjects(self.rejected, [_parse_reference(reference)])
            case Compound("learned_rule", (reference,)):
                self.learned.add(format_reference(_parse_reference(reference)))
            case Compound("fitted_for", (reference,)):
                add_subjects(self.fitted_for, [_parse_reference(reference)])
            case Compound("written_lines", (checksums,)):
                self.checksums.update(map(str, _get_items(checksums)))
            case Compound("copied_from", (str(checksum), str(path))) if "\0" not in path:
                self.origins[checksum] = str(path)
            case Compound("mining_note", (int(position), str(note))):
                self.notes[position] = str(note)
            case Compound("fit_note", (int(position), str(note))):
                self.fit_notes[position] = str(note)
            case Compound("term_name", (str(term), str(name))):
                self.term_names[str(term)] = str(name)
            case Compound("term_alias", (str(alias), str(term))):
                self.term_aliases[str(alias)] = str(term)
            case Compound("file_digest", (str(digest),)):
                self.digest = str(digest)
            case _:
                raise ValueError("unexpected arguments")


def format_record(record: Record) -> Iterator[str]:
    """Yield the record's statements, except `file_digest`."""
    yield f"file_format({FORMAT_VERSION})."
    for part, columns in record.column_order.items():
        yield f"column_order({part}, [{', '.join(map(_format_column, columns))}])."
    for position, note in record.notes.items():
        yield f"mining_note({position}, {_quote_text(note)})."
    for position, note in record.fit_notes.items():
        yield f"fit_note({position}, {_quote_text(note)})."
    # A rejection is inserted after its rule's unchanged line, because git cannot merge changes
    # to adjacent lines.
    for reference in sorted({*record.mined, *record.rejected, *record.learned}):
        if reference in record.mined:
            yield f"mined_rule({reference}, [{_format_evidence(record.mined[reference])}])."
        if reference in record.rejected:
            yield f"rejected_rule({reference})."
        if reference in record.learned:
            yield f"learned_rule({reference})."
    for reference in sorted(record.fitted_for):
        yield f"fitted_for({reference})."
    for checksum, path in sorted(record.origins.items()):
        yield f'copied_from("{checksum}", {_quote_text(path)}).'
    for term, name in sorted(record.term_names.items()):
        yield f"term_name({quote_name(term)}, {_quote_text(name)})."
    for alias, term in sorted(record.term_aliases.items()):
        yield f"term_alias({quote_name(alias)}, {quote_name(term)})."
    for checksums in batched(sorted(record.checksums), _CHECKSUMS_PER_LINE, strict=False):
        yield f"written_lines([{', '.join(map(quote_name, checksums))}])."


def add_subjects(table: dict[str, Subject], subjects: Iterable[Subject]) -> None:
    """Add rules and leaks to one of the tables of a `Record`."""
    table.update((format_reference(subject), subject) for subject in subjects)


def format_reference(subject: Subject) -> str:
    """Format a rule or leak as a list: a soft rule's strength, the functor, and the arguments."""
    if isinstance(subject, Leak):
        members = _format_list(map(quote_name, subject.members))
        if subject.head is None:
            return f'["none_of",{members}]'
        return f'["leak",{quote_name(subject.head)},{members}]'
    items = [] if subject.hard else [repr(float(subject.strength))]
    items.append(f'"{subject.kind}"')
    if subject.kind == "broken":
        items.append(quote_name(subject.term))
        items += [_format_list([low, high, *inputs]) for inputs, low, high in subject.gates]
        return _format_list(items)
    literals = iter(subject.literals)
    for argument_type in KINDS[subject.kind].arguments:
        if argument_type == "count":
            items.append(str(subject.count))
        elif argument_type == "label":
            items.append(str(next(literals)))
        else:
            items.append('"all_labels"' if subject.over_all_labels else _format_list(literals))
    return _format_list(items)


def compute_checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='backslashreplace')):08x}"


def compute_digest(text: str) -> str:
    """Hash the text of a rule file, ignoring leading and trailing whitespace."""
    return sha256(text.strip().encode(errors="replace")).hexdigest()[:16]


def _parse_reference(term: Term) -> Subject:
    """The inverse of `format_reference`."""
    items = _get_items(term)
    strength = 1.0
    if items and isinstance(items[0], int | float):
        strength, items = parse_probability(items[0]), items[1:]
    match items:
        case ("leak" | "none_of" as functor, *arguments):
            leak = parse_label_or_leak(Compound(str(functor), tuple(arguments)))
            assert isinstance(leak, Leak)  # a compound is never a label
            return leak
        case ("broken", str(name), *gates) if gates:
            condition = tuple(_parse_gate(gate, position) for position, gate in enumerate(gates))
            return Relation("broken", strength=strength, term=str(name), gates=condition)
        case (str(kind), *arguments) if kind in KINDS:
            if KINDS[kind].arguments[-1] == "list" and arguments[-1:] == ["all_labels"]:
                head = Compound(str(kind), (*arguments[:-1], Compound(LIST, ())))
                return replace(parse_relation(head, strength, None), over_all_labels=True)
            return parse_relation(Compound(str(kind), tuple(arguments)), strength, None)
    raise ValueError("expected a rule or a leak")


def _parse_gate(term: Term, position: int) -> Gate:
    match _get_items(term):
        case (int(low), int(high), *terms):
            inputs = tuple(item if isinstance(item, int) else parse_literal(item) for item in terms)
            if all(isinstance(item, Literal) or 0 <= item < position for item in inputs):
                return Gate(inputs, low, high)
    raise ValueError("expected a gate over labels and earlier gates")


def _parse_column(term: Term) -> str | Leak:
    column = str(term) if isinstance(term, str) else _parse_reference(term)
    if isinstance(column, Relation):
        raise ValueError("expected a label or a leak")
    return column


def _add_evidence(subject: Subject, term: Term) -> Subject:
    """Parse a list of alternating keys and values into the evidence and topic of a mined rule."""
    items = _get_items(term)
    if isinstance(subject, Leak):
        return subject
    fields = dict(zip(items[::2], items[1::2], strict=True))
    support, exceptions = fields.get("support"), fields.get("exceptions")
    if not (isinstance(support, int) and isinstance(exceptions, int | None)):
        raise ValueError("support and exceptions must be integers")
    if not (0 <= support < 2**63 and 0 <= (exceptions or 0) < 2**63):
        raise ValueError("support and exceptions must be row counts")
    p_value = parse_number(fields["p"]) if "p" in fields else None
    topic = str(fields["about"]) if "about" in fields else None
    return replace(subject, evidence=Evidence(support, exceptions, p_value), topic=topic)


def _format_evidence(subject: Subject) -> str:
    if isinstance(subject, Leak) or subject.evidence is None:
        return ""
    support, exceptions, p_value = subject.evidence
    fields = [f'"support", {int(support)}']
    if exceptions is not None:
        fields.append(f'"exceptions", {int(exceptions)}')
    if p_value is not None:
        fields.append(f'"p", {float(f"{p_value:.2g}")}')
    if subject.topic is not None:
        fields.append(f'"about", {quote_name(subject.topic)}')
    return ", ".join(fields)


def _get_items(term: Term) -> tuple[Term, ...]:
    if not isinstance(term, Compound) or term.functor != LIST:
        raise ValueError("expected a list")
    return term.arguments


def _format_list(items: Iterable[object]) -> str:
    return f"[{','.join(map(str, items))}]"


def _format_column(column: str | Leak) -> str:
    return quote_name(column) if isinstance(column, str) else format_reference(column)


def _quote_text(text: str) -> str:
    """Quote free text. % is escaped, so that a line-based comment stripper leaves it intact."""
    return quote_name(text).replace("%", "\\u0025")
