"""Format the text of a rule file. Equal content gives equal bytes."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from entail_logic.compiler.ordering import compute_variable_order
from entail_logic.logic.cardinality import CardinalityWeights, merge_cardinality_rules
from entail_logic.logic.relations import Evidence, Leak, Literal, Relation, quote_name
from entail_logic.rules.problog.facts import Declaration, Fact, TaxonomyLink, UndeclaredLabel
from entail_logic.rules.problog.grounder import find_reserved_tables, quote_atoms, rename_tables
from entail_logic.rules.problog.metadata import (
    Record,
    Subject,
    add_subjects,
    compute_checksum,
    compute_digest,
    format_record,
    format_reference,
)
from entail_logic.rules.problog.parser import Statement
from entail_logic.rules.problog.prelude import ORDER_HEADING, PRELUDE, format_variable_order
from entail_logic.rules.problog.weights import WeightFact, build_fit_contents, iter_weight_facts

if TYPE_CHECKING:
    from entail_logic.rules.ruleset import Rules

HEADER = """\
% Rules, one a line. Delete, change or add any, then run: entail-logic check
% A hard rule has no number before it. Labels that break it are ruled out.
% A soft rule starts with its strength: 0.8 cuts the odds of breaking it by 80%. That is not how
% often it holds, which its comment says. A leak is an extra input for "none of these labels".
% The blank lines let git merge your edits with someone else's."""
TOPIC_HEADING = "% ---- {} ----"
_USER_RULES_HEADING = TOPIC_HEADING.format("Your own rules")
_LABELS_HEADING = (
    "% The labels, in order, with one example row. Your own rows take its place.\n"
    "% To change their order, edit column_order, further down."
)
UNDECLARED_HEADING = (
    "% These rules declare no labels. Only stock ProbLog reads this list, and needs it."
)
RECORD_HEADING = (
    "% A record of what was written above, so that your edits can be followed. Keep it."
)
_CARDINALITY_HEADING = TOPIC_HEADING.format(
    "The number of labels in a row: a higher weight favours that number"
)
_TAXONOMY_HEADING = "% A taxonomy: each child implies its parent. A term need not be a label."
_PROGRAM_HEADING = "% Tables, and rules over them."
_LEAKS_HEADING = (
    "% Leaks: a head without its antecedents, or none of an exclusive set.\n"
    "% Each applies while the rules that it names are there and hard."
)
_WEIGHTS_HEADING = (
    "% Fitted weights. They follow your edits to the rules, so leave them as they are."
)
SECTION_HEADINGS = (
    _TAXONOMY_HEADING,
    _PROGRAM_HEADING,
    _LABELS_HEADING,
    _LEAKS_HEADING,
    UNDECLARED_HEADING,
    _WEIGHTS_HEADING,
)
_COMMENT_COLUMN = 44
_NOTE_WIDTH = 98

# What the rows that satisfy a rule have in common, by kind.
_SATISFIED_PHRASES = {
    "excludes": "have none of these",
    "exclusive": "with any of these have just one",
    "never": "with any of these lack another",
    "exactly_one": "have exactly one of these",
    "at_least_one": "have one or more of these",
    "at_most": "have {} or fewer",
    "at_least": "have {} or more",
}

type Item = Fact | WeightFact | Statement


class FileContent(NamedTuple):
    """Everything in a rule file except its layout and its user's comments."""

    items: Sequence[Item]
    notes: Sequence[str]
    fit_notes: Sequence[str]
    rejected: Sequence[Subject]
    fitted_for: Sequence[Subject] | None
    term_names: Mapping[str, str]
    term_aliases: Mapping[str, str]
    origins: Mapping[Item, str]  # the file that each copied item came from, as a relative path
    variable_order: Sequence[str]  # clauses; see prelude.py


class OutputLine(NamedTuple):
    """One statement to write, and the heading of its section."""

    item: Item
    text: str
    comment: str
    heading: str

    @property
    def separator(self) -> str:
        """Rules are separated by a blank line, because git cannot merge adjacent changes."""
        return "\n\n" if is_rule(self.item) or isinstance(self.item, TaxonomyLink) else "\n"

    def __str__(self) -> str:
        return f"{self.text:{_COMMENT_COLUMN - 2}}  {self.comment}" if self.comment else self.text


def build_content(rules: Rules) -> FileContent:
    """Convert `rules` to the content of a file, which declares labels only if `rules` does.

    With declared labels, only the part of a hierarchy that links those labels is stored.
    """
    program, hierarchy = rules.clauses.program, rules.clauses.hierarchy
    in_hierarchy = set(rules.hierarchy_relations)
    items: list[Item] = []
    for rule in rules.relations:
        if rule.derived and rule in in_hierarchy:
            in_hierarchy.remove(rule)  # a clause may derive it again
            items.append(TaxonomyLink(rule.literals[0].label, rule.literals[1].label, rule.source))
        elif not (rule.derived and program):
            items.append(rule)
    items += program
    example_row = rules.metadata.example_row
    items += [Declaration(name, example_row.get(name, 0.5)) for name in rules.declared_labels or ()]
    items += [Declaration(leak, example_row.get(leak.name, 0.5)) for leak in rules.leaks]
    term_names, term_aliases = rules.term_names, {}
    if rules.declared_labels is None:
        items += map(UndeclaredLabel, rules.labels)
        term_names, term_aliases = {**term_names, **hierarchy.names}, {**hierarchy.aliases}
    logic = rules.weights.fitted_for
    fitted_for: list[Subject] | None = None if logic is None else [*logic.relations, *logic.leaks]
    weight_facts = list(iter_weight_facts(rules.weights, rules.leaks))
    if rules.weights.is_fitted or rules.weights.combination:
        record = Record()
        record.set_columns(get_columns(items))
        add_subjects(record.fitted_for, fitted_for or ())
        counts = count_fit_statements(weight_facts, record)
        if fitted_for is not None:
            counts.setdefault("fitted_for", 0)  # distinguishes a fit for no rules from no fit
        items.append(build_fit_contents(counts))
    return FileContent(
        items=[*items, *weight_facts],
        notes=rules.metadata.notes,
        fit_notes=rules.metadata.fit_notes,
        rejected=rules.metadata.rejected,
        fitted_for=fitted_for,
        term_names=term_names,
        term_aliases=term_aliases,
        origins={},
        variable_order=format_variable_order(rules.labels, compute_variable_order(rules.logic)),
    )


def format_file(content: FileContent) -> str:
    """Format a whole file, ending with a digest by which `save` recognizes it as unedited.

    The digest of a file with rejected rules is left empty: two branches that each reject a rule
    would otherwise conflict on that line. Such a file is recognized by formatting it again.
    """
    lines = build_lines(content)
    blocks = [format_header(content)]
    for heading, section in groupby(lines, key=lambda line: line.heading):
        blocks.append(f"{heading}\n{join_lines(list(section))}".lstrip())
    blocks.append(format_footer(content, lines))
    text = "\n\n".join(blocks) + "\n"
    digest = "" if content.rejected else compute_digest(f"{text}{format_digest('')}")
    return f"{text}{format_digest(digest)}\n"


def format_digest(digest: str) -> str:
    return f'file_digest("{digest}").'


def format_header(content: FileContent) -> str:
    notes = "\n".join(wrap_notes([*content.notes, *content.fit_notes]))
    return f"{notes}\n\n{HEADER}".lstrip()


def format_footer(content: FileContent, generated_lines: Iterable[OutputLine]) -> str:
    """Format the prelude, the variable order, and the record of `generated_lines`."""
    blocks = [PRELUDE]
    if content.variable_order:
        blocks.append("\n".join([ORDER_HEADING, *content.variable_order, ""]))
    record = _build_record(content, generated_lines)
    blocks.append("\n".join([RECORD_HEADING, *format_record(record), ""]))
    return "\n".join(blocks)


def wrap_notes(notes: Iterable[str]) -> list[str]:
    return [f"% {line}" for note in notes for line in textwrap.wrap(note, _NOTE_WIDTH)]


def join_lines(lines: Sequence[OutputLine]) -> str:
    first, *rest = lines
    return str(first) + "".join(f"{line.separator}{line}" for line in rest)


def build_lines(content: FileContent) -> list[OutputLine]:
    """Lay out the rules in their order, then the taxonomy, the clauses and everything else."""
    names = content.term_names
    relations = [item for item in content.items if isinstance(item, Relation)]
    has_topics = any(rule.topic for rule in relations)
    lines = [
        build_line(rule, names, _format_topic_heading(rule, names) if has_topics else "")
        for rule in merge_cardinality_rules(relations)
    ]
    links = (item for item in content.items if isinstance(item, TaxonomyLink))
    lines += [build_line(link, names, _TAXONOMY_HEADING) for link in links]
    program = [item for item in content.items if isinstance(item, Statement)]
    reserved = find_reserved_tables(program)
    for clause in program:
        text = rename_tables(quote_atoms(clause), reserved)
        lines.append(OutputLine(clause, text, clause.comment, _PROGRAM_HEADING))
    for item in content.items:
        if isinstance(item, Declaration):
            heading = _LABELS_HEADING if isinstance(item.subject, str) else _LEAKS_HEADING
            lines.append(build_line(item, names, heading))
        elif isinstance(item, UndeclaredLabel):
            lines.append(build_line(item, names, UNDECLARED_HEADING))
        elif isinstance(item, WeightFact):
            lines.append(build_line(item, names, _WEIGHTS_HEADING))
    return lines


def build_line(fact: Fact | WeightFact, names: Mapping[str, str], heading: str = "") -> OutputLine:
    return OutputLine(fact, f"{fact}.", format_comment(fact, names), heading)


def is_rule(item: Item) -> bool:
    return isinstance(item, Relation | CardinalityWeights)


def get_relations(item: Item) -> tuple[Relation, ...]:
    """Return the relations that a rule consists of, or () for any other item."""
    if isinstance(item, CardinalityWeights):
        return item.steps
    return (item,) if isinstance(item, Relation) else ()


def get_labels(items: Iterable[Item]) -> tuple[str, ...]:
    subjects = (item.subject for item in items if isinstance(item, Declaration))
    return tuple(dict.fromkeys(subject for subject in subjects if isinstance(subject, str)))


def get_leaks(items: Iterable[Item]) -> tuple[Leak, ...]:
    subjects = (item.subject for item in items if isinstance(item, Declaration))
    return tuple(subject for subject in subjects if isinstance(subject, Leak))


def get_subjects(items: Sequence[Item]) -> list[Subject]:
    """Return the relations and then the leaks among `items`, as the record references them."""
    return [*(rule for item in items for rule in get_relations(item)), *get_leaks(items)]


def get_columns(items: Sequence[Item]) -> tuple[str | Leak, ...]:
    """Return the declared labels and then the leaks, as in the columns of an array."""
    return (*get_labels(items), *get_leaks(items))


def count_fit_statements(facts: Iterable[WeightFact], record: Record) -> dict[str, int]:
    """Count the statements on which a fit's results depend, by functor."""
    counts = Counter(fact.functor for fact in facts)
    del counts["fit_contents"], counts["decision_target"]
    counts.update(fitted_for=len(record.fitted_for), column_order=len(record.column_order))
    return {functor: count for functor, count in counts.items() if count}


def compute_item_checksum(item: Item, text: str) -> str:
    """Compute a checksum that ignores the spacing of `text`, the statement that gave `item`."""
    return compute_checksum("".join(text.split()) if isinstance(item, Statement) else f"{item}.")


def format_comment(fact: Fact | WeightFact, names: Mapping[str, str]) -> str:
    """Format a fact's comment: its evidence, or its terms' display `names`. It may be empty."""
    text = ""
    if isinstance(fact, CardinalityWeights):
        first = f"{fact.first} or fewer" if fact.first else "0"
        text = f"from {first} to {fact.first + len(fact.weights) - 1} or more labels"
    elif isinstance(fact, Relation) and fact.learned:
        text = "each fit learns this strength"
    elif isinstance(fact, Relation) and fact.evidence:
        text = _format_evidence(fact, fact.evidence, names)
    elif names and isinstance(fact, Relation) and not fact.over_all_labels:
        text = format_term_names(fact, names)
    elif names and isinstance(fact, TaxonomyLink):
        text = format_term_names(fact.relation, names)
    elif isinstance(fact, Declaration | UndeclaredLabel) and isinstance(fact.subject, str):
        text = format_label(fact.subject, names) if fact.subject in names else ""
    return f"% {text}" if text else ""


def format_term_names(rule: Relation, names: Mapping[str, str]) -> str:
    """Format a rule's labels by their display names, or return "" if none has one."""
    if not any(label in names for label in rule.labels):
        return ""
    literals = rule.literals or map(Literal, rule.labels)
    return _format_literals(literals, names, " -> " if rule.kind == "implies" else "; ")


def format_label(label: str, names: Mapping[str, str]) -> str:
    """Format a label, or its display name if it has one, on a single line."""
    name = names.get(label, label)
    return name if name and name.isprintable() and name == name.strip() else quote_name(name)


def _format_evidence(rule: Relation, evidence: Evidence, names: Mapping[str, str]) -> str:
    """For example, "wheat: 45 of 45 rows have grain"."""
    tested_count = evidence.support + (evidence.exceptions or 0)
    rows = f"{evidence.support:,} of {tested_count:,} rows"
    if evidence.exceptions:
        rows += f" ({100 * evidence.support // tested_count}%)"
    if rule.kind == "implies":
        antecedent, head = rule.literals
        verb = "have" if head.positive else "lack"
        premise = _format_literals([antecedent], names)
        return f"{premise}: {rows} {verb} {format_label(head.label, names)}"
    premise = " and ".join(format_label(label, names) for label in rule.if_labels)
    others = [literal for literal in rule.literals if literal.label not in rule.if_labels]
    if premise and rule.kind != "excludes":
        required = format_label(others[0].label, names) if len(others) == 1 else "one of the others"
        text = f"{premise}: {rows} have {required}"
    elif rule.kind in _SATISFIED_PHRASES and all(literal.positive for literal in rule.literals):
        prefix = f"{premise}: " if premise else ""
        text = f"{prefix}{rows} {_SATISFIED_PHRASES[rule.kind].format(rule.count)}"
    else:
        text = f"{rows} keep this rule"
    if not rule.over_all_labels and any(literal.label in names for literal in others):
        text += f" ({_format_literals(others, names)})"
    return text


def _format_literals(
    literals: Iterable[Literal], names: Mapping[str, str], separator: str = "; "
) -> str:
    return separator.join(
        format_label(label, names) if positive else f"no {format_label(label, names)}"
        for label, positive in literals
    )


def _format_topic_heading(rule: Relation | CardinalityWeights, names: Mapping[str, str]) -> str:
    if not rule.mined:
        return _USER_RULES_HEADING
    if isinstance(rule, CardinalityWeights):
        return _CARDINALITY_HEADING
    if rule.topic is None:
        return _CARDINALITY_HEADING if rule.over_all_labels else ""
    display_name = f", {format_label(rule.topic, names)}" if rule.topic in names else ""
    return TOPIC_HEADING.format(f"About {quote_name(rule.topic)}{display_name}")


def _build_record(content: FileContent, generated_lines: Iterable[OutputLine]) -> Record:
    record = Record(
        notes=dict(enumerate(content.notes, 1)),
        fit_notes=dict(enumerate(content.fit_notes, 1)),
        term_names=dict(content.term_names),
        term_aliases=dict(content.term_aliases),
    )
    record.set_columns(get_columns(content.items))
    add_subjects(record.fitted_for, content.fitted_for or ())
    for item, text, _, _ in generated_lines:
        relations = get_relations(item)
        add_subjects(record.mined, [rule for rule in relations if rule.mined and not rule.learned])
        add_subjects(record.mined, get_leaks([item]))
        record.learned.update(format_reference(rule) for rule in relations if rule.learned)
        if isinstance(item, Declaration | UndeclaredLabel | WeightFact):
            if not isinstance(item, WeightFact) or item.is_editable:
                record.checksums.add(compute_item_checksum(item, text))
        elif content.origins and not any(rule.mined for rule in relations):
            origins = {content.origins.get(part) for part in relations or (item,)}
            if len(origins) == 1 and (origin := origins.pop()):
                record.origins[compute_item_checksum(item, text)] = origin
    rejected = [item for item in content.rejected if format_reference(item) not in record.mined]
    add_subjects(record.rejected, rejected)
    add_subjects(record.mined, [item for item in rejected if isinstance(item, Leak) or item.mined])
    return record
