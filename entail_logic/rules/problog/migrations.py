"""Convert rule files of earlier formats to the current one, before the reader sees them.

| format | release | record |
|---|---|---|
| 1 | 0.1.0 | zlib-compressed JSON in `%~` comments; evidence in `% support` comments |
| 2 | 0.2.0 | a subject and a JSON object in each `%~` comment |

A migration fills a `Record` and marks the old prelude and record as obsolete. It moves no text, so
error messages keep the file's line numbers. The constants here are frozen with those releases.
"""

import base64
import json
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from entail_logic.logic.cardinality import CardinalityWeights
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import (
    Evidence,
    Gate,
    Leak,
    Literal,
    Relation,
    Source,
    unescape_name,
)
from entail_logic.rules.problog import writer
from entail_logic.rules.problog.facts import Declaration, Fact, UndeclaredLabel, parse_fact
from entail_logic.rules.problog.grounder import (
    find_called_functors,
    ground_program,
    rename_tables,
    validate_clause,
    validate_references,
)
from entail_logic.rules.problog.metadata import (
    FORMAT_VERSION,
    RECORD_FUNCTORS,
    Record,
    Subject,
    add_subjects,
    compute_checksum,
    compute_digest,
    format_reference,
)
from entail_logic.rules.problog.parser import (
    RawStatement,
    Statement,
    find_comments,
    parse_statement,
    parse_statements,
    split_statements,
)
from entail_logic.rules.problog.prelude import (
    PRELUDE,
    index_clauses,
    is_variable_order_clause,
    separate_prelude,
)
from entail_logic.rules.problog.weights import WeightFact, build_fit_contents, parse_weight
from entail_logic.rules.problog.writer import Item, get_labels, get_leaks, get_relations
from entail_logic.utils.errors import EntailError, EntailWarning, ErrorCollector

_PRELUDE_1 = r"""% Prelude, format 1. Do not edit.
% What breaks an implication, and its leak.
broken(implies(A,B)) :- implies(A,B), has(A), \+has(B).
broken(leak(H,S)) :- leak(H,S), all_imply(S,H), \+has(H).
broken(leak(H,S)) :- possible(leak(H,S)), all_imply(S,H), has(H), \+some(S), \+leak(H,S).
% What breaks an exclusive set, and its leak.
broken(exclusive(S)) :- exclusive(S), more_than(1,S).
broken(none_of(S)) :- none_of(S), hard(exclusive(S)), some(S).
broken(none_of(S)) :- possible(none_of(S)), hard(exclusive(S)), \+some(S), \+none_of(S).
% What breaks each other relation.
broken(exactly_one(S)) :- exactly_one(S), (more_than(1,S); \+some(S)).
broken(at_least_one(S)) :- at_least_one(S), \+some(S).
broken(never(S)) :- never(S), every(S).
broken(at_most(K,S)) :- at_most(K,S), more_than(K,S).
broken(at_least(K,S)) :- at_least(K,S), K > 0, J is K-1, \+more_than(J,S).
% Conditions, which your own broken/1 rules can use too.
has(L) :- label(L).
has(no(L)) :- \+has(L).
has(L) :- L \= no(_), \+possible(label(L)), error('unknown label ', L).
some([L|T]) :- has(L); some(T).
every([]).  every([L|T]) :- has(L), every(T).
more_than(0,S) :- some(S).
more_than(K,[L|T]) :- K > 0, J is K-1, (has(L), more_than(J,T); more_than(K,T)).
hard(R) :- subquery(R,P), P >= 1.
all_imply([],_).  all_imply([A|T],H) :- hard(implies(A,H)), all_imply(T,H).
all_labels(S) :- findall(L, possible(label(L)), S).
implies(_,_) :- fail.  exclusive(_) :- fail.  leak(_,_) :- fail.  none_of(_) :- fail.  never(_) :- fail.
exactly_one(_) :- fail.  at_least_one(_) :- fail.  at_most(_,_) :- fail.  at_least(_,_) :- fail.
% Condition on no rule being broken, and ask for every label.
inconsistent :- broken(_).
evidence(inconsistent, false).
query(label(_)).
"""  # noqa: E501
_PRELUDE_2_ADDITIONS = r"""% One label against many, the number of labels in a row, and labels that are not declared.
broken(excludes(A,S)) :- excludes(A,S), has(A), some(S).
P::at_most(K,S) :- labels_per_row(F,W), size_step(F,W,K,A,B), A > B, P is 1-B/A, all_labels(S).
P::at_least(K,S) :- labels_per_row(F,W), size_step(F,W,J,A,B), A < B, P is 1-A/B, K is J+1, all_labels(S).
size_step(K,[A,B|_],K,A,B).  size_step(F,[_|W],K,A,B) :- G is F+1, size_step(G,W,K,A,B).
0.5::label(L) :- undeclared_label(L).
excludes(_,_) :- fail.  labels_per_row(_,_) :- fail.  undeclared_label(_) :- fail.
"""  # noqa: E501
_PRELUDE_2 = _PRELUDE_1.replace("format 1", "format 2") + _PRELUDE_2_ADDITIONS
_ORDER_GUARD_2 = re.compile(
    r"stock_problog_order_unsafe:-\([R=a-z_(),;]*\),clause\(R,B\),B\\=true,B\\=fail\."
)
_RECORD_HEADING_1 = "% What was written above, packed, so that mining again can respect your edits."
_OBSOLETE_COMMENTS = {
    _RECORD_HEADING_1,
    "% Rules, one a line. Delete, comment out or add any, then run entail-logic check.",
    "% A record of what was written above, so that your edits can be followed. Keep it.",
    "% For stock ProbLog: an order for its variables. It saves time, and changes no number.",
    *find_comments(_PRELUDE_1 + _PRELUDE_2),
}
# The other comment lines that format 2 generated, apart from notes and topic headings.
_HEADINGS_2 = """\
% Rules, one a line. Delete, change or add any, then run: entail-logic check
% A hard rule has no number before it. Labels that break it are ruled out.
% A soft rule starts with its strength: 0.8 cuts the odds of breaking it by 80%. That is not how
% often it holds, which its comment says. A leak is an extra input for "none of these labels".
% The blank lines let git merge your edits with someone else's.
% ---- Your own rules ----
% ---- The number of labels in a row: a higher weight favours that number ----
% Tables, and rules over them.
% The labels, in order, with one example row. Your own rows take its place.
% Leaks: a head without its antecedents, or none of an exclusive set.
% Each applies while the rules that it names are there and hard.
% These rules declare no labels. Only stock ProbLog reads this list, and needs it.
% Fitted weights. They follow your edits to the rules, so leave them as they are.""".splitlines()

# Names that became statements in each format. An older file may use them for its own tables.
_NEW_NAMES_2 = frozenset({"excludes", "labels_per_row", "size_step", "undeclared_label"})
_NEW_NAMES_3 = RECORD_FUNCTORS | {
    "decision_target",
    "fit_contents",
    "fitted_absent",
    "fitted_default_prior",
    "fitted_model",
    "fitted_model_centers",
    "fitted_model_scale",
    "fitted_prior",
    "fitted_zeros",
    "is_declared_label",
    "taxonomy_link",
}

_VERSION_STATEMENT = re.compile(r"file_format\(\s*(\d{1,9})\s*\)\s*\.")
_COMMENT_LINE = re.compile(r"^%.*", re.MULTILINE)
_RECORD_LINE_1 = re.compile(r"^%~ ([^\s{]*)[ \t]*$\n?", re.MULTILINE)
_RECORD_LINE_2 = re.compile(r'^%~ ((?:[^"{\n]++|"[^"\n]*+")*+)(\{.*)', re.MULTILINE)
_EVIDENCE_COMMENT_1 = re.compile(
    r"% support (?P<support>\d{1,18})\b(?:, (?P<exceptions>\d{1,18}) exceptions?)?"
    r"(?:, (?:p (?P<p>\d(?:\.\d+)?(?:e-\d+)?)|(?P<p_underflow>p < 1e-300)))?"
)
_FIT_NOTE_PREFIXES_1 = (
    "The weights ",
    "These rules are unfitted",
    "On so few rows, ",
    "Left out of the fit ",
    "No mined rule is hard",
)
_MAX_RECORD_BYTES = 2**28
_MAX_FINGERPRINT_CANDIDATES = 50


@dataclass
class Document:
    """A rule file between splitting and parsing. A migration modifies it in place."""

    name: str
    text: str
    statements: list[RawStatement]
    record: Record = field(default_factory=Record)
    obsolete_spans: list[tuple[int, int]] = field(default_factory=list)


def migrate_document(document: Document, errors: ErrorCollector) -> Document:
    """Bring `document` to the current format. A hand-written file counts as format 1."""
    version = _detect_format(document)
    if version == 1:
        _migrate_format_1(document, errors)
    elif version == 2:
        _migrate_format_2(document, errors)
    return document


def parse_facts(texts: Iterable[str]) -> Iterator[Fact]:
    """Parse the facts in `texts`, which come from comments, and skip anything else."""
    for text in texts:
        with suppress(EntailError):
            yield from filter(None, map(parse_fact, parse_statements(text)))


def _detect_format(document: Document) -> int:
    versions = {
        int(match[1]): raw.source
        for raw in document.statements
        if (match := _VERSION_STATEMENT.fullmatch(raw.text))
    }
    if versions:
        if (version := max(versions)) > FORMAT_VERSION:
            raise EntailError(
                f"{versions[version]}: this file has format {version}, and this version of "
                f"entail-logic reads up to format {FORMAT_VERSION}. Upgrade it: "
                "pip install --upgrade entail-logic"
            )
        return FORMAT_VERSION
    texts = {raw.compact_text for raw in document.statements}
    if not texts.isdisjoint(index_clauses(PRELUDE).keys() - index_clauses(_PRELUDE_2).keys()):
        return FORMAT_VERSION
    has_prelude_2 = not texts.isdisjoint(index_clauses(_PRELUDE_2_ADDITIONS))
    return 2 if has_prelude_2 or _RECORD_LINE_2.search(document.text) else 1


def _migrate_format_1(document: Document, errors: ErrorCollector) -> None:
    text_without_record = _RECORD_LINE_1.sub("", document.text).replace(
        f"{_RECORD_HEADING_1}\n", ""
    )
    _rename_tables(document, _NEW_NAMES_2 | _NEW_NAMES_3)
    has_prelude = _remove_boilerplate(document, _PRELUDE_1, errors)
    if not (has_prelude or "%~" in document.text or "% support" in document.text):
        return
    record, items = document.record, _parse_items(document)
    fields = _unpack_record_1(document)
    written = list(parse_facts(fields["written"])) if fields else []
    written_rules = [rule for fact in written for rule in get_relations(fact)]
    written_texts = set(map(str, written_rules))
    for index, item in items.items():
        raw = document.statements[index]
        if isinstance(item, Relation) and (match := _EVIDENCE_COMMENT_1.match(raw.comment)):
            exceptions = int(match["exceptions"]) if match["exceptions"] else None
            p_value = float(match["p"]) if match["p"] else 0.0 if match["p_underflow"] else None
            # Without a record the comment marks a mined rule, unless the user made it soft.
            is_plausible = item.hard or exceptions is not None
            if str(item) in written_texts if fields else is_plausible:
                evidence = Evidence(int(match["support"]), exceptions, p_value)
                mined = replace(item, evidence=evidence, source=None)
                add_subjects(record.mined, [mined])
                comment = writer.format_comment(mined, {}) + raw.comment[match.end() :]
                document.statements[index] = raw._replace(comment=comment)
    fitted_for: list[Subject] | None = None
    if fields:
        add_subjects(record.mined, get_leaks(written))
        unclaimed = [rule for rule in written_rules if format_reference(rule) not in record.mined]
        add_subjects(record.rejected, [*_parse_subjects(fields["rejected"]), *unclaimed])
        record.checksums.update(map(compute_checksum, fields["written"]))
        for position, note in enumerate(fields["notes"]):
            notes = record.fit_notes if note.startswith(_FIT_NOTE_PREFIXES_1) else record.notes
            notes[position] = note
        _add_origins(document, items, fields["copied"])
        if fields["fitted_for"]:
            copied = [
                rule for fact in parse_facts(fields["copied"]) for rule in get_relations(fact)
            ]
            logic = _ground_items(list(items.values()))
            relations = _recover_fitted_rules(
                document.name, fields["fitted_for"], [*written_rules, *copied], logic.relations
            )
            leaks = get_leaks(written) or logic.leaks
            fitted_for = [*relations, *Logic(tuple(relations), None, leaks).active_leaks]
        if fields["digest"] == compute_digest(text_without_record):
            record.digest = compute_digest(document.text)
    if has_prelude or fields:
        _add_fit_statements(document, list(items.values()), fitted_for)


def _migrate_format_2(document: Document, errors: ErrorCollector) -> None:
    _rename_tables(document, _NEW_NAMES_3)
    _remove_boilerplate(document, _PRELUDE_2, errors)
    record, items = document.record, _parse_items(document)
    parser, is_damaged = _RecordParser2(record), False
    for subject, fields in _RECORD_LINE_2.findall(document.text):
        try:
            parser.add_line(subject.strip(), dict(json.loads(fields)))
        except ValueError, TypeError, OverflowError, RecursionError:
            is_damaged = True
    if is_damaged:
        _warn_of_damage(document.name)
    _add_origins(document, items, parser.origins)
    # A mined rule was the user's once it had lost the comment with its evidence.
    for index, item in items.items():
        mined = [rule for rule in map(record.annotate_rule, get_relations(item)) if rule.mined]
        if mined and _has_evidence_comment_2(document.statements[index].comment, item, mined[0]):
            for rule in mined:
                record.rejected.pop(format_reference(rule), None)
        else:
            add_subjects(record.rejected, [replace(rule, source=None) for rule in mined])
    if parser.is_edited is False and _is_unedited_2(document, items):
        record.digest = compute_digest(document.text)
    _add_fit_statements(document, list(items.values()), parser.fitted_for)


class _RecordParser2:
    """Parses the `%~` lines of format 2 into a `Record`."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.is_edited: bool | None = None
        self.fitted_for: list[Subject] | None = None
        self.origins: dict[str, str] = {}  # by the text of a fact or the checksum of a clause

    def add_line(self, subject: str, fields: dict[str, Any]) -> None:
        record = self.record
        match fields:
            case {"edited": bool(is_edited), "fitted": bool(is_fitted)}:
                self.is_edited = is_edited
                if is_fitted:
                    self._add_fitted([])
            case {"note": str(note)}:
                record.notes[len(record.notes)] = note
            case {"fit note": str(note)}:
                record.fit_notes[len(record.fit_notes)] = note
            case {"checksums": str(checksums)}:
                record.checksums.update(checksums.split())
            case {"name": str(name)}:
                record.term_names[unescape_name(subject[1:-1])] = name
            case {"term": str(term), "strength": float(strength), "gates": list(gates)}:
                condition = tuple(self._parse_gate(gate, index) for index, gate in enumerate(gates))
                self._add_fitted(
                    [Relation("broken", strength=strength, term=term, gates=condition)]
                )
            case _:
                parts = subject.split('"')  # the spacing was changed outside the names
                parts[::2] = [part.replace(",", ", ").replace(" (", "(") for part in parts[::2]]
                self._add_statement_fields('"'.join(parts) + ".", fields)

    def _add_statement_fields(self, text: str, fields: dict[str, Any]) -> None:
        if "from" in fields:
            self.origins[text] = str(fields["from"])
        subjects = _parse_subjects([text]) if fields.keys() != {"from"} else []
        if "support" in fields:
            exceptions, p_value = fields.get("exceptions"), fields.get("p")
            evidence = Evidence(
                abs(int(fields["support"])),
                None if exceptions is None else abs(int(exceptions)),
                None if p_value is None else float(p_value),
            )
            topic = str(fields["about"]) if "about" in fields else None
            rules = (subject for subject in subjects if isinstance(subject, Relation))
            add_subjects(
                self.record.mined, [replace(rule, evidence=evidence, topic=topic) for rule in rules]
            )
        elif "written" in fields:
            add_subjects(self.record.mined, [leak for leak in subjects if isinstance(leak, Leak)])
            self.record.checksums.add(compute_checksum(text))
        if "rejected" in fields:
            add_subjects(self.record.rejected, subjects)
        if "fitted" in fields:
            self._add_fitted(subjects)

    def _add_fitted(self, subjects: Iterable[Subject]) -> None:
        if self.fitted_for is None:
            self.fitted_for = []
        self.fitted_for += subjects

    @staticmethod
    def _parse_gate(fields: Any, index: int) -> Gate:
        items, low, high = fields
        inputs = tuple(item if isinstance(item, int) else Literal(*item) for item in items)
        for item in inputs:
            if not (0 <= item < index if isinstance(item, int) else type(item.label) is str):
                raise ValueError("an input is neither a label nor an earlier gate")
        return Gate(inputs, int(low), int(high))


def _has_evidence_comment_2(comment: str, item: Item, rule: Relation) -> bool:
    if isinstance(item, CardinalityWeights):
        return comment.startswith(f"% from {item.first} ")
    assert rule.evidence is not None
    support, exceptions, _ = rule.evidence
    return f"{support:,} of {support + (exceptions or 0):,} rows" in comment


def _is_unedited_2(document: Document, items: dict[int, Item]) -> bool:
    """Whether every statement and comment is one that format 2 generated, and none is missing."""
    record, text = document.record, document.text
    notes = writer.wrap_notes([*record.notes.values(), *record.fit_notes.values()])
    generated_comments = {*_OBSOLETE_COMMENTS, *_HEADINGS_2, *notes}
    user_rules_start = text.find("% ---- Your own rules") if "% ---- About " in text else 0
    checksums: set[str] = set()
    references: set[str] = set()
    for index, item in items.items():
        raw = document.statements[index]
        assert raw.span is not None
        start, end = raw.span
        if isinstance(item, Statement):
            generated_comments.update(find_comments(text[start:end]))
            continue
        if isinstance(item, Relation):
            item = record.annotate_rule(item)
        if raw.text != f"{item}." or raw.comment != writer.format_comment(item, record.term_names):
            return False
        generated_comments.add(raw.comment)
        references.update(map(format_reference, writer.get_subjects([item])))
        if not writer.is_rule(item):
            checksums.add(compute_checksum(raw.text))
            continue
        is_mined = all(format_reference(rule) in record.mined for rule in get_relations(item))
        if text[end : end + 2] != "\n\n" or not (is_mined or 0 <= user_rules_start <= start):
            return False
    return (
        checksums == record.checksums
        and references >= record.mined.keys() - record.rejected.keys()
        and text.rstrip().rpartition("\n")[2].startswith("%~ ")
        and all(
            comment in generated_comments or comment.startswith(("%~ ", "% ---- About "))
            for comment in find_comments(text)
        )
    )


def _unpack_record_1(document: Document) -> dict[str, Any] | None:
    if not (packed := "".join(_RECORD_LINE_1.findall(document.text))):
        return None
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(packed), _MAX_RECORD_BYTES)
        fields = json.loads(data)
        return {
            **{key: list(map(str, fields[key])) for key in ("written", "rejected", "notes")},
            **{key: str(fields[key]) for key in ("fitted_for", "digest")},
            "copied": {text: str(name) for text, name in fields["copied"].items()},
        }
    except ValueError, TypeError, KeyError, AttributeError, RecursionError, zlib.error:
        _warn_of_damage(document.name)
        return None


def _recover_fitted_rules(
    file_name: str, fingerprint: str, recorded: Sequence[Relation], current: Sequence[Relation]
) -> list[Relation]:
    """Find the rules whose digest is `fingerprint`. Format 1 recorded all but the user's own."""
    recorded_rules, current_rules = (
        {f"{rule}{rule.gates or ''}": rule for rule in rules} for rules in (recorded, current)
    )
    rules_by_text = recorded_rules | current_rules
    known = list(recorded_rules)
    unknown = [text for text in current_rules if text not in recorded_rules]
    unknown.sort(key=lambda text: not rules_by_text[text].derived)  # a copied clause's come first
    candidates = [list(current_rules), known, known + unknown]
    for index in reversed(range(len(unknown))[-_MAX_FINGERPRINT_CANDIDATES:]):
        candidates.append(known + unknown[:index])  # the rules from `index` on were added later
        candidates.append(known + unknown[:index] + unknown[index + 1 :])  # or only that one was
    for texts in candidates:
        if compute_digest("\n".join(sorted(texts))) == fingerprint:
            return [rules_by_text[text] for text in texts]
    warnings.warn(
        f"Your own rules in {file_name} have changed since its weights were fitted, and its "
        "format does not record how. To fit the weights to them, run: entail-logic mine "
        f"LABELS --probabilities SCORES --no-mine -o {file_name}",
        EntailWarning,
        stacklevel=2,
    )
    identities = {rule.identity for rule in recorded}
    return [*recorded, *(rule for rule in current if rule.identity not in identities)]


def _add_fit_statements(
    document: Document, items: Sequence[Item], fitted_for: Sequence[Subject] | None
) -> None:
    """Add `fit_contents`, and the statements for what formats 1 and 2 left implicit."""
    record = document.record
    facts = [item for item in items if isinstance(item, WeightFact)]
    if fitted_for is None:
        if all(fact.is_editable for fact in facts):
            return
        logic = _ground_items(items)  # the record is lost, so assume that no rule was edited
        fitted_for = [*logic.relations, *logic.active_leaks]
    add_subjects(record.fitted_for, fitted_for)
    counts = {"fitted_for": 0} | writer.count_fit_statements(facts, record)
    if "fitted_score" in counts:
        counts["fitted_terms"] = counts["fitted_score"]  # always written in pairs
        # Each label and weight had a checksum. An edit replaces one, and a deletion does not.
        columns = {*writer.get_columns(items)}
        subjects = [fact.subject for fact in facts if fact.functor == "fitted_score"]
        subjects += [subject for subject in record.mined.values() if isinstance(subject, Leak)]
        line_count = sum(isinstance(x, Declaration | UndeclaredLabel | WeightFact) for x in items)
        if columns.issuperset(subjects) and line_count < len(record.checksums):
            counts["weights"] = len(record.checksums) - line_count
    added = [build_fit_contents(counts)]
    if any(fact.functor == "fitted_mix" and not fact.values[0] for fact in facts):
        added.append(WeightFact("fitted_zeros", None, ("absent",)))
    document.statements += [RawStatement(f"{fact}.", Source(document.name, 1)) for fact in added]


def _add_origins(document: Document, items: dict[int, Item], origins: dict[str, str]) -> None:
    """Convert `origins`, keyed by statement text, relation text or checksum, to current keys."""
    for index, item in items.items() if origins else ():
        text = document.statements[index].text
        keys = [text, f"{compute_checksum(text)}.", *(f"{rule}." for rule in get_relations(item))]
        if (origin := next(filter(None, map(origins.get, keys)), None)) and "\0" not in origin:
            document.record.origins[writer.compute_item_checksum(item, text)] = origin


def _rename_tables(document: Document, names: frozenset[str]) -> None:
    """Rename the tables that a clause reads and whose names have since become statements."""
    clauses = [raw for raw in document.statements if ":-" in raw.text or "<-" in raw.text]
    called: set[str] = set()
    for raw in clauses:
        if raw.compact_text not in index_clauses(_PRELUDE_2) and any(x in raw.text for x in names):
            with suppress(EntailError):  # the reader reports it
                called |= find_called_functors(parse_statements(raw.text))
    if tables := called & names:
        document.text = rename_tables(document.text, tables)
        document.statements = list(split_statements(document.text, document.name, ErrorCollector()))


def _remove_boilerplate(document: Document, prelude: str, errors: ErrorCollector) -> bool:
    """Mark the old prelude, order and record as obsolete. Return whether there was a prelude."""
    others, clauses = separate_prelude(document.statements, prelude, errors)
    has_prelude = len(clauses) > 1
    document.statements = []
    for raw in others:
        is_order = is_variable_order_clause(raw) or (
            raw.text.startswith("stock_problog") and _ORDER_GUARD_2.fullmatch(raw.compact_text)
        )
        (clauses if is_order else document.statements).append(raw)
    spans = [(raw.span[0], raw.span[0] + len(raw.text)) for raw in clauses if raw.span]
    for match in _COMMENT_LINE.finditer(document.text):
        if match[0] in _OBSOLETE_COMMENTS or match[0].startswith("%~ "):
            spans.append(match.span())
    document.obsolete_spans += spans
    return has_prelude


def _parse_items(document: Document) -> dict[int, Item]:
    """Parse the valid statements, by index. The reader reports the others."""
    items: dict[int, Item] = {}
    for index, raw in enumerate(document.statements):
        if statement := parse_statement(raw, ErrorCollector()):
            with suppress(EntailError):
                fact = parse_fact(statement) or parse_weight(statement)
                if fact is None:
                    validate_clause(statement)
                items[index] = fact or statement
    return items


def _parse_subjects(texts: Iterable[str]) -> list[Subject]:
    subjects = writer.get_subjects(list(parse_facts(texts)))
    return [replace(subject, source=None) for subject in subjects]


def _ground_items(items: Sequence[Item]) -> Logic:
    """Collect a file's relations, with those of its clauses if the file alone can ground them."""
    labels = get_labels(items) or None
    all_labels = tuple(map(Literal, labels or ()))
    relations = tuple(
        replace(rule, literals=all_labels) if rule.over_all_labels else rule
        for item in items
        for rule in get_relations(item)
    )
    program = tuple(item for item in items if isinstance(item, Statement))
    with suppress(EntailError):  # the loader reports it
        errors = ErrorCollector()
        validate_references(program, errors)
        errors.raise_if_errors()
        relations += ground_program(program, relations, labels).relations
    return Logic(relations, labels, get_leaks(items))


def _warn_of_damage(file_name: str) -> None:
    warnings.warn(
        f"{file_name}: lines that start with %~ are damaged. The rules are not affected, but the "
        "weights may not follow your edits, and mining again may restore rules that you deleted. "
        "Restore those lines, or delete them.",
        EntailWarning,
        stacklevel=2,
    )
