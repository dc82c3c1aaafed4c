"""Parse one rule file, and distinguish the library's statements from the user's."""

import gc
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from entail_logic.logic.cardinality import CardinalityWeights
from entail_logic.logic.relations import KINDS, Leak, Relation
from entail_logic.rules.problog.facts import Declaration, UndeclaredLabel, parse_fact
from entail_logic.rules.problog.grounder import (
    RESERVED_NAMES,
    quote_atoms,
    rename_tables,
    validate_clause,
)
from entail_logic.rules.problog.metadata import (
    RECORD_FUNCTORS,
    Record,
    Subject,
    compute_digest,
    format_reference,
)
from entail_logic.rules.problog.migrations import Document, migrate_document, parse_facts
from entail_logic.rules.problog.parser import (
    RawStatement,
    Statement,
    parse_statement,
    split_statements,
)
from entail_logic.rules.problog.prelude import PRELUDE, is_variable_order_clause, separate_prelude
from entail_logic.rules.problog.weights import WeightFact, get_expected_counts, parse_weight
from entail_logic.rules.problog.writer import (
    FileContent,
    Item,
    compute_item_checksum,
    count_fit_statements,
    format_digest,
    format_file,
    get_columns,
    get_leaks,
    get_relations,
    wrap_notes,
)
from entail_logic.utils.errors import EntailError, ErrorCollector

_COMMENTED_RULE = re.compile(
    rf"^[ \t]*+%[% \t]*+((?:[\d.e-]++::)?(?:{'|'.join(KINDS)})\(.*)", re.MULTILINE
)
# The statements of the weights that `mine` writes when it has no scores.
_NEUTRAL_FUNCTORS = {"calibration", "fitted_mix", "fitted_for", "column_order"}


class ParsedLine(NamedTuple):
    raw: RawStatement
    item: Item
    is_generated: bool  # written by the library, and not changed since
    origin: str | None  # the file that it was copied from, as a relative path

    @property
    def is_replaceable(self) -> bool:
        return self.is_generated or self.origin is not None


@dataclass(frozen=True)
class RuleFile:
    """A parsed file in the current format. Nothing is grounded yet."""

    name: str
    text: str
    lines: list[ParsedLine]
    record: Record
    variable_order: list[str]
    boilerplate_spans: list[tuple[int, int]]  # of the prelude, variable order and record

    @cached_property
    def items(self) -> list[Item]:
        return [line.item for line in self.lines]

    @cached_property
    def columns(self) -> list[str | Leak]:
        """The labels and leaks in the order of `column_order`, whatever the order of the lines.

        A label that the user inserted keeps its position unless the lines were also reordered.
        """
        parts = (part for _, part in sorted(self.record.column_order.items()))
        recorded = (column for part in parts for column in part)
        positions = {column: position for position, column in enumerate(recorded)}
        columns = get_columns(self.items)
        actual = [positions[column] for column in columns if column in positions]
        if actual == sorted(actual):
            return list(columns)
        return sorted(columns, key=lambda column: positions.get(column, len(positions)))

    def build_content(self, lines: Iterable[ParsedLine] | None = None) -> FileContent:
        """Build the content of the file, or of a subset of its `lines`."""
        items: list[Item] = []
        declarations: list[Declaration] = []
        origins: dict[Item, str] = {}
        for _, item, _, origin in self.lines if lines is None else lines:
            if isinstance(item, Declaration):
                declarations.append(item)
                continue
            parts = item.steps if isinstance(item, CardinalityWeights) else (item,)
            items += parts
            if origin is not None:
                origins.update(dict.fromkeys(parts, origin))
        positions = {column: position for position, column in enumerate(self.columns)}
        declarations.sort(key=lambda declaration: positions[declaration.subject])
        record = self.record
        fitted_for = None
        if "fitted_for" in (self._get_expected_counts() or ()):
            fitted_for = [
                record.annotate_rule(subject) if isinstance(subject, Relation) else subject
                for subject in record.fitted_for.values()
            ]
        return FileContent(
            items=[*declarations, *items],
            notes=[note for _, note in sorted(record.notes.items())],
            fit_notes=[note for _, note in sorted(record.fit_notes.items())],
            rejected=self._find_rejected(),
            fitted_for=fitted_for,
            term_names=record.term_names,
            term_aliases=record.term_aliases,
            origins=origins,
            variable_order=self.variable_order,
        )

    def is_unedited(self) -> bool:
        """Whether the file can be replaced without losing a user's work."""
        digest = self.record.digest
        if digest is None:
            return not self.text.strip()
        if not digest:
            return format_file(self.build_content()) == self.text
        return compute_digest(self.text.replace(format_digest(digest), format_digest(""))) == digest

    def drop_fit(self) -> RuleFile:
        """Return the file without its generated weights. The decision target stays."""
        lines = [
            line
            for line in self.lines
            if not (isinstance(line.item, WeightFact) and line.is_generated)
            or line.item.functor == "decision_target"
        ]
        return replace(self, lines=lines, record=replace(self.record, fitted_for={}))

    def validate_fit(self) -> RuleFile:
        """Return the file if its fit is complete, or its bare rules if the weights were deleted.

        Raises `EntailError` if only part of the fit is missing.
        """
        facts = {fact.functor: fact for fact in self._weight_facts}
        functors = facts.keys() - {"fit_contents", "decision_target"}
        expected = self._get_expected_counts()
        if expected is None:
            is_hand_written = not self.record.fitted_for and (
                self.record.format_version is None
                or functors <= {"calibration", "logit_floor", "fitted_threshold"}
            )
            missing = [] if is_hand_written else ["fit_contents"]
        else:
            missing = self._find_missing_statements(expected)
        if not missing:
            return self
        # Neutral weights are deleted by deleting their calibration, which a mix only dilutes.
        is_neutral = (expected or {}).keys() <= _NEUTRAL_FUNCTORS
        has_only_mix = functors == {"fitted_mix"} and facts["fitted_mix"].values[0] > 0
        if not functors or (is_neutral and has_only_mix and "fitted_mix" not in missing):
            return self.drop_fit()
        raise EntailError(
            f"part of the fit is missing ({', '.join(missing)}), so the remaining weights would "
            "give wrong results. Restore those lines, delete all the weights, or fit them again: "
            f"entail-logic mine LABELS --probabilities SCORES --no-mine -o {self.name}"
        )

    @cached_property
    def _weight_facts(self) -> list[WeightFact]:
        return [item for item in self.items if isinstance(item, WeightFact)]

    def _get_expected_counts(self) -> dict[str, int] | None:
        statements = (fact for fact in self._weight_facts if fact.functor == "fit_contents")
        return next(map(get_expected_counts, statements), None)

    def _find_missing_statements(self, expected: dict[str, int]) -> list[str]:
        actual = count_fit_statements(self._weight_facts, self.record)
        # A label or leak that the user deleted takes its calibration and threshold with it.
        recorded = {column for part in self.record.column_order.values() for column in part}
        deleted = recorded.difference(self.columns)
        for functor in ("calibration", "fitted_threshold"):
            remaining = {fact.subject for fact in self._weight_facts if fact.functor == functor}
            actual[functor] = actual.get(functor, 0) + len(deleted - remaining)
        return [
            f"{count - actual.get(functor, 0):,} of {count:,} {functor}"
            for functor, count in expected.items()
            if actual.get(functor, 0) < count
        ]

    def _find_rejected(self) -> list[Subject]:
        """Find the mined rules and leaks that the user deleted, commented out or changed."""
        record, leaks = self.record, get_leaks(self.items)
        candidates = record.rejected | record.mined
        if not record.mined:  # without a record, comments and leaks are the only traces
            notes = set(wrap_notes([*record.notes.values(), *record.fit_notes.values()]))
            matches = _COMMENTED_RULE.finditer(self.text)
            facts = parse_facts(match[1] for match in matches if match[0] not in notes)
            traces = [rule for fact in facts for rule in get_relations(fact)]
            traces += [rule for leak in leaks for rule in leak.needs]
            candidates |= {format_reference(rule): replace(rule, source=None) for rule in traces}
        generated = (line.item for line in self.lines if line.is_generated)
        present: list[Subject] = [
            *leaks,
            *(rule for item in generated for rule in get_relations(item)),
        ]
        references = candidates.keys() - map(format_reference, present)
        return [candidates[reference] for reference in sorted(references)]


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """A large file allocates many objects and no cycles, so collecting only doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@pause_garbage_collection()
def parse_rule_file(text: str, name: str, errors: ErrorCollector) -> RuleFile:
    """Parse a file of any supported format. Each statement takes effect or goes to `errors`."""
    document = Document(name, text, list(split_statements(text, name, errors)))
    document = migrate_document(document, errors)
    order_clauses: list[RawStatement] = []
    others: list[RawStatement] = []
    for raw in document.statements:
        (order_clauses if is_variable_order_clause(raw) else others).append(raw)
    others, boilerplate = separate_prelude(others, PRELUDE, errors)
    boilerplate += order_clauses
    parsed: list[tuple[RawStatement, Item]] = []
    for raw in others:
        if (statement := parse_statement(raw, errors)) is None:
            continue
        try:
            if statement.head and statement.head.functor in RECORD_FUNCTORS:
                document.record.add_statement(statement)
                boilerplate.append(raw)
            else:
                parsed.append((raw, _parse_item(statement)))
        except EntailError as error:
            errors.add(raw.source, str(error))
    # A user's comment after such a statement is not part of the span.
    spans = [(raw.span[0], raw.span[0] + len(raw.text)) for raw in boilerplate if raw.span]
    return RuleFile(
        name=name,
        text=document.text,
        lines=list(_classify_lines(parsed, document.record)),
        record=document.record,
        variable_order=[raw.text for raw in order_clauses],
        boilerplate_spans=spans + document.obsolete_spans,
    )


def get_item_key(item: Item) -> Hashable:
    """Return a key that is equal for two statements of the same thing, whatever their numbers."""
    if isinstance(item, Relation):
        return item.identity
    if isinstance(item, CardinalityWeights):
        return CardinalityWeights
    if isinstance(item, Statement):
        return "".join(rename_tables(quote_atoms(item), RESERVED_NAMES).split())
    if isinstance(item, Declaration):
        return Declaration, item.subject
    if isinstance(item, WeightFact):
        return item.key
    return item


def _parse_item(statement: Statement) -> Item:
    if fact := parse_fact(statement) or parse_weight(statement):
        return fact
    validate_clause(statement)
    return statement


def _classify_lines(
    parsed: Sequence[tuple[RawStatement, Item]], record: Record
) -> Iterator[ParsedLine]:
    """Mark the generated and the copied statements. One that the user changed is theirs."""
    # If the checksums are lost, weights that belong to a fit are still not the user's.
    are_all_weights_generated = not record.checksums and any(
        isinstance(item, WeightFact) and not item.is_editable for _, item in parsed
    )
    # A rule that was rejected and then written again is the user's, and so is a duplicate.
    unclaimed = record.mined.keys() - record.rejected.keys()
    for raw, item in parsed:
        is_generated = False
        if isinstance(item, Relation | CardinalityWeights) and (unclaimed or record.learned):
            relations = get_relations(item)
            references = set(map(format_reference, relations))
            is_written_as_learned = any(rule.learned for rule in relations)
            is_generated = (
                bool(references) and references <= unclaimed and not is_written_as_learned
            )
            if is_generated or (references and references <= record.learned):
                unclaimed -= references
                steps = tuple(map(record.annotate_rule, relations))
                item = steps[0] if isinstance(item, Relation) else replace(item, steps=steps)
        elif isinstance(item, WeightFact) and (are_all_weights_generated or not item.is_editable):
            is_generated = True
        elif isinstance(item, Declaration | UndeclaredLabel | WeightFact):
            is_generated = compute_item_checksum(item, raw.text) in record.checksums
        origin = None
        if record.origins and not is_generated:
            origin = record.origins.get(compute_item_checksum(item, raw.text))
        yield ParsedLine(raw, item, is_generated, origin)
