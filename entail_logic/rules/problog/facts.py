"""Parse the statements that need no grounding: relations, labels, leaks and taxonomy links."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from entail_logic.logic.cardinality import CardinalityWeights
from entail_logic.logic.relations import KINDS, Leak, Literal, Relation, Source, quote_name
from entail_logic.rules.problog.parser import (
    LIST,
    Compound,
    Statement,
    Term,
    Variable,
    format_term,
    get_arguments,
)
from entail_logic.utils.errors import EntailError, find_duplicates

# The functor of each fact, with an example for error messages.
FACT_EXAMPLES = {
    "implies": 'implies("A", "B").',
    "excludes": 'excludes("A", ["B", "C"]).',
    "exclusive": 'exclusive(["A", "B"]).',
    "never": 'never(["A", "B"]).',
    "exactly_one": 'exactly_one(["A", "B"]).',
    "at_least_one": 'at_least_one(["A", "B"]).',
    "at_most": 'at_most(1, ["A", "B"]).',
    "at_least": 'at_least(1, ["A", "B"]).',
    "labels_per_row": "labels_per_row(0, [0.2, 1.0, 0.5]).",
    "taxonomy_link": 'taxonomy_link("child", "parent").',
    "label": '0.5::label("A").',
    "undeclared_label": 'undeclared_label("A").',
    "leak": '0.5::leak("B", ["A"]).',
    "none_of": '0.5::none_of(["A", "B"]).',
}
LEARNED_STRENGTH = Compound("t", (Variable("_"),))
_MAX_COUNT = 10**9


class Declaration(NamedTuple):
    """A label or a leak with its probability in the example row: `0.4::label("A").`"""

    subject: str | Leak
    probability: float

    def __str__(self) -> str:
        subject = self.subject
        term = f"label({quote_name(subject)})" if isinstance(subject, str) else subject.name
        return f"{float(self.probability)!r}::{term}"


@dataclass(frozen=True)
class UndeclaredLabel:
    """Defines a label for stock ProbLog without declaring it for this library."""

    subject: str

    def __str__(self) -> str:
        return f"undeclared_label({quote_name(self.subject)})"


@dataclass(frozen=True)
class TaxonomyLink:
    """A link of `Rules.clauses.hierarchy`. Unlike `implies`, its terms need not be labels."""

    child: str
    parent: str
    source: Source | None = field(default=None, compare=False)

    @property
    def relation(self) -> Relation:
        literals = (Literal(self.child), Literal(self.parent))
        return Relation("implies", literals, source=self.source, derived=True)

    def __str__(self) -> str:
        return f"taxonomy_link({quote_name(self.child)}, {quote_name(self.parent)})"


type Rule = Relation | CardinalityWeights
type Fact = Rule | TaxonomyLink | Declaration | UndeclaredLabel


def parse_fact(statement: Statement) -> Fact | None:
    """Parse a statement that needs no grounding, or return None for any other."""
    head, strength, source = statement.head, statement.strength, statement.source
    if head is None or head.functor not in FACT_EXAMPLES:
        return None
    if head.functor in KINDS:
        if statement.body is None:
            return parse_relation(head, strength, source)
        return _parse_all_labels_rule(statement, head)
    if statement.body is not None:
        raise EntailError(_format_body_error(head))
    match head:
        case Compound("label", (name,)):
            return _parse_declaration(parse_label(name), head, strength)
        case Compound("leak", (_, _)) | Compound("none_of", (_,)):
            return _parse_declaration(parse_label_or_leak(head, source), head, strength)
        case Compound("undeclared_label", (name,)) if strength is None:
            return UndeclaredLabel(parse_label(name))
        case Compound("taxonomy_link", (child, parent)) if strength is None:
            link = TaxonomyLink(parse_label(child), parse_label(parent), source)
            _validate_distinct(link.relation.literals, head)
            return link
        case Compound("labels_per_row", (_, _)) if strength is None:
            return _parse_cardinality_weights(head, source)
    raise EntailError(_format_shape_error(head))


def parse_relation(head: Compound, strength: Term | None, source: Source | None) -> Relation:
    """Parse and validate a ground relation whose functor is in `KINDS`."""
    validate_arity(head)
    count = 0
    literals: list[Literal] = []
    for expected, argument in zip(KINDS[head.functor].arguments, head.arguments, strict=True):
        if expected == "label":
            literals.append(parse_literal(argument))
        elif expected == "list":
            if not isinstance(argument, Compound) or argument.functor != LIST:
                raise EntailError(_format_shape_error(head))
            literals += map(parse_literal, argument.arguments)
            _validate_distinct(literals, head)
        elif isinstance(argument, int) and 0 <= argument < _MAX_COUNT:
            count = argument
        else:
            raise EntailError(
                f"the count must be a whole number, 0 or more, got {format_term(argument)}. "
                f"For example: {FACT_EXAMPLES[head.functor]}"
            )
    is_learned = strength == LEARNED_STRENGTH
    value = 0.0 if is_learned else parse_probability(strength)
    return Relation(head.functor, tuple(literals), count, value, learned=is_learned, source=source)


def validate_arity(head: Compound) -> None:
    if len(head.arguments) != len(KINDS[head.functor].arguments):
        raise EntailError(_format_shape_error(head))


def parse_label(term: Term) -> str:
    if isinstance(term, str):
        return str(term)
    if isinstance(term, Variable):
        raise EntailError(format_unbound_error(term))
    if isinstance(term, int | float):
        raise EntailError(f"{term} is a number, not a label. Put the name in double quotes.")
    if len(term.arguments) == 1 and term.functor in ("not", "\\+", "-", "~", "label"):
        name = format_term(term.arguments[0])
        replacement = name if term.functor == "label" else f"no({name})"
        raise EntailError(f"{format_term(term)} is not a label. Write: {replacement}")
    raise EntailError(f'{format_term(term)} is not a label. Put one name in double quotes: "cat".')


def parse_literal(term: Term) -> Literal:
    if type(term) is str:
        return Literal(term)
    negated = get_arguments(term, "no", 1)
    return ~parse_literal(negated[0]) if negated else Literal(parse_label(term))


def parse_label_or_leak(term: Term, source: Source | None = None) -> str | Leak:
    if not isinstance(term, Compound) or term.signature not in ("leak/2", "none_of/1"):
        return parse_label(term)
    if not (members := get_arguments(term.arguments[-1], LIST)):
        raise EntailError(f"a leak needs a list of labels: {FACT_EXAMPLES[term.functor]}")
    head = parse_label(term.arguments[0]) if term.functor == "leak" else None
    leak = Leak(head, tuple(map(parse_label, members)), source)
    _validate_distinct([*map(Literal, leak.labels)], term)
    return leak


def parse_number(term: Term) -> float:
    """Parse a finite number, or a fraction such as 1/3."""
    if type(term) is float and math.isfinite(term):
        return term
    try:
        if fraction := get_arguments(term, "/", 2):
            term = parse_number(fraction[0]) / parse_number(fraction[1])
        if isinstance(term, int | float) and math.isfinite(term):
            return float(term)
    except ArithmeticError:
        pass
    raise EntailError(f"{format_term(term)[:40]} is not a finite number. Write one such as 0.9.")


def parse_probability(term: Term | None) -> float:
    """Parse the number before `::`, which defaults to 1."""
    if get_arguments(term, "t"):
        raise EntailError(
            "a learned strength is written t(_), and only before a relation that has no "
            'condition other than all_labels(S). For example: t(_)::implies("A", "B").'
        )
    value = 1.0 if term is None else parse_number(term)
    if not 0 <= value <= 1:
        raise EntailError(f"the number before :: must be from 0 to 1, got {value:g}. Try 0.9.")
    return value


def format_unbound_error(variable: Variable) -> str:
    return (
        f"{variable.name} starts with a capital or _, so it is a variable, and nothing binds it. "
        f"If it is a label, write {quote_name(variable.name)}."
    )


def _validate_distinct(literals: Sequence[Literal], head: Compound) -> None:
    if len(set(literals)) < len(literals):
        duplicate = find_duplicates(literals)[0]
        raise EntailError(f"{format_term(head)} names {duplicate} twice. Name each label once.")


def _parse_all_labels_rule(statement: Statement, head: Compound) -> Relation | None:
    """Parse `at_most(2, S) :- all_labels(S).` Any other clause needs grounding, and gives None."""
    match statement.body:
        case Compound("all_labels", (Variable(name) as variable,)) if name != "_":
            if head.arguments[-1:] == (variable,) and KINDS[head.functor].arguments[0] != "label":
                empty_head = Compound(head.functor, (*head.arguments[:-1], Compound(LIST, ())))
                relation = parse_relation(empty_head, statement.strength, statement.source)
                return replace(relation, over_all_labels=True)
    return None


def _parse_cardinality_weights(head: Compound, source: Source) -> CardinalityWeights:
    first_count = head.arguments[0]
    weights = [parse_number(term) for term in get_arguments(head.arguments[1], LIST)]
    if not (isinstance(first_count, int) and 0 <= first_count < _MAX_COUNT and weights):
        raise EntailError(_format_shape_error(head))
    if min(weights) >= 1e-12:
        rule = CardinalityWeights.from_weights(first_count, weights)
        if not any(step.hard for step in rule.steps):
            return replace(rule, steps=tuple(replace(step, source=source) for step in rule.steps))
    raise EntailError(
        "each weight must be above 0, and within 1e12 times its neighbours. To rule out more "
        "than three labels, write: at_most(3, S) :- all_labels(S)."
    )


def _parse_declaration(subject: str | Leak, head: Compound, strength: Term | None) -> Declaration:
    if strength is None:
        message = f"this needs a probability. To declare it, write: 0.5::{format_term(head)}."
        if isinstance(subject, str):
            message += f" To make it always true, write: at_least_one([{quote_name(subject)}])."
        raise EntailError(message)
    return Declaration(subject, parse_probability(strength))


def _format_shape_error(head: Compound) -> str:
    """Show the expected form or, if only the list's brackets are missing, the corrected fact."""
    expected = KINDS[head.functor].arguments if head.functor in KINDS else ()
    if expected[-1:] == ("list",):
        leading, members = head.arguments[: len(expected) - 1], head.arguments[len(expected) - 1 :]
        leading_type = int if expected[0] == "count" else str
        if (
            members
            and all(isinstance(term, str) or get_arguments(term, "no") for term in members)
            and all(isinstance(term, leading_type) for term in leading)
        ):
            corrected = format_term(Compound(head.functor, (*leading, Compound(LIST, members))))
            return f"{head.functor} takes its labels in square brackets. Write: {corrected}."
    return f"{head.functor} is written like this: {FACT_EXAMPLES[head.functor]}"


def _format_body_error(head: Compound) -> str:
    if head.functor != "label":
        return f"{head.functor} takes no condition. Write one a line: {FACT_EXAMPLES[head.functor]}"
    label = format_term(head.arguments[0]) if head.arguments else '"A"'
    return (
        "a label cannot be derived, because each has its own probability. To state that another "
        f'label implies it, write: implies("other", {label}).'
    )
