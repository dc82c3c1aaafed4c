"""Validate first-order clauses against an allowlist, and ground them in a bounded worker."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from entail_logic.logic.relations import KINDS, Relation, Source, quote_name, unescape_name
from entail_logic.rules.problog.facts import (
    FACT_EXAMPLES,
    format_unbound_error,
    parse_probability,
    validate_arity,
)
from entail_logic.rules.problog.parser import (
    QUOTED_OR_COMMENT,
    Atom,
    Compound,
    Statement,
    Term,
    Variable,
    format_term,
    get_arguments,
    iter_variables,
    require_problog_internals,
    to_goal,
)
from entail_logic.rules.problog.prelude import get_prelude_statements
from entail_logic.rules.problog.weights import WEIGHT_EXAMPLES
from entail_logic.utils.errors import EntailError, ErrorCollector, LimitError, format_suggestion
from entail_logic.utils.worker import ResourceLimitError, run_in_worker

# For each control construct, the positions of the arguments that are goals.
GOAL_POSITIONS = {
    ",/2": (0, 1),
    ";/2": (0, 1),
    "\\+/1": (0,),
    "not/1": (0,),
    "forall/2": (0, 1),
    "findall/3": (1,),
}
ALLOWED_BUILTINS = frozenset(
    r"true/0 fail/0 false/0 =/2 \=/2 ==/2 \==/2 is/2 </2 >/2 =</2 >=/2 =:=/2 =\=/2 @</2 @>/2 "  # noqa: SIM905
    r"@=</2 @>=/2 between/3 succ/2 plus/3 length/2 sort/2 number/1 integer/1 is_list/1".split()
)
CONDITION_PREDICATES = frozenset({"has/1", "some/1", "every/1", "more_than/2"})
_LIST_PREDICATES = frozenset({"member/2", "append/3", "select/3"})
PROVIDED_PREDICATES = (
    ALLOWED_BUILTINS
    | CONDITION_PREDICATES
    | {*GOAL_POSITIONS, "label/1", "all_labels/1", "possible/1"}
    | {f"{name}/{len(kind.arguments)}" for name, kind in KINDS.items()}
)
# Stock ProbLog's other builtins. It rejects a table with one of these names.
RESERVED_NAMES = frozenset(
    """all all_or_none arg atom atom_number atomic call call_in_scope call_nc callable check_state
    clause cmd_args compare compound condition consult create_scope dbreference debugprint error
    find_scope float functor ground module nocache nonvar numbervars once primitive probabilityX
    rational sample_uniform1 seq set_state simple subquery subquery_in_scope subsumes_chk
    subsumes_term try_call unknown use_module var varnumbers write writeln writenl""".split()  # noqa: SIM905
)
_FUNCTOR = re.compile(rf"{QUOTED_OR_COMMENT.pattern}|\b(\w++)(?=\((?!library\())")
_USE_LISTS_DIRECTIVE = Compound("use_module", (Compound("library", (Atom("lists"),)),))

_MIN_TIMEOUT_SECONDS = 5
_MAX_TIMEOUT_SECONDS = 60
_ITEMS_PER_SECOND = 200
_MAX_MEMORY_BYTES = 2**30


class GroundProgram(NamedTuple):
    relations: tuple[Relation, ...] = ()
    awaits_labels: Source | None = None  # the first clause that needs declared labels


def ground_program(
    program: tuple[Statement, ...], relations: Sequence[Relation], labels: tuple[str, ...] | None
) -> GroundProgram:
    """Derive the relations of `program`, whose conditions may read `relations` and `labels`."""
    if not any(map(is_rule_clause, program)):
        return GroundProgram()
    called = find_called_functors(program)
    visible = tuple(rule for rule in relations if rule.kind in called)
    cache_key = tuple((clause.source, clause.text) for clause in program)
    return _ground_in_worker(program, visible, labels, cache_key)


def is_rule_clause(statement: Statement) -> bool:
    """Whether the statement derives rules, as opposed to a table row or a helper clause."""
    head = statement.head
    return head is not None and (head.functor in KINDS or head.signature == "broken/1")


def iter_goals(body: Term | None) -> Iterator[Compound]:
    """Yield every goal that `body` can call."""
    if body is None:
        return
    goal = to_goal(body)
    if goal is None:
        raise EntailError(
            f"{format_term(body)[:60]} cannot be a condition, because a rule file may not load "
            'files or build goals. Name a table or a label, as in label("cat").'
        )
    yield goal
    for position in GOAL_POSITIONS.get(goal.signature, ()):
        yield from iter_goals(goal.arguments[position])


def find_called_functors(program: Iterable[Statement]) -> set[str]:
    return {goal.functor for clause in program if clause.head for goal in iter_goals(clause.body)}


def quote_atoms(statement: Statement) -> str:
    """Return a clause's text with each name spelled as in the label facts, for stock ProbLog."""
    head, text = statement.head, statement.text
    if head is None:
        return text
    terms = [] if head.functor == "broken" else list(head.arguments)
    for goal in iter_goals(statement.body):
        subgoals = GOAL_POSITIONS.get(goal.signature, ())
        terms += [term for position, term in enumerate(goal.arguments) if position not in subgoals]
    atoms = []
    while terms:
        term = terms.pop()
        if isinstance(term, Compound):
            terms += term.arguments
        elif isinstance(term, Atom):
            atoms.append(term)
    for atom in sorted(atoms, key=lambda atom: atom.span, reverse=True):
        text = text[: atom.span[0]] + quote_name(atom) + text[atom.span[1] :]

    def normalize_string(match: re.Match[str]) -> str:
        token = match[0]
        return quote_name(unescape_name(token[1:-1])) if token[0] == '"' else token

    return QUOTED_OR_COMMENT.sub(normalize_string, text)


def find_reserved_tables(program: Iterable[Statement]) -> set[str]:
    """Find the tables and helpers that need another name to run in stock ProbLog."""
    return {clause.head.functor for clause in program if clause.head} & RESERVED_NAMES


def rename_tables(text: str, names: Collection[str]) -> str:
    """Append "_table" to each functor of `text` that is in `names`."""
    if not names:
        return text
    return _FUNCTOR.sub(lambda match: f"{match[0]}_table" if match[1] in names else match[0], text)


def validate_clause(statement: Statement) -> None:
    """Run the checks that need only one clause."""
    head, body = statement.head, statement.body
    if head is None:
        if body != _USE_LISTS_DIRECTIVE:
            raise EntailError(_format_directive_error(body))
        return
    _validate_head(head, body)
    is_rule = is_rule_clause(statement)
    if statement.strength is not None and not is_rule:
        raise EntailError(
            f"only a rule can be soft, and {head.signature} is none.{_suggest_functor(head)} "
            "For a table, keep the strength in a column: S::implies(X, Y) :- is_a(X, Y, S)."
        )
    if get_arguments(statement.strength, "t"):
        parse_probability(statement.strength)  # raises: a clause's strength cannot be learned
    for goal in iter_goals(body):
        if goal.signature == "possible/1" and not get_arguments(goal.arguments[0], "label", 1):
            raise EntailError("possible works on labels only. Write: possible(label(X))")
    if is_rule or body is None:
        bound = set(iter_variables(body))
        for variable in (*iter_variables(head), *iter_variables(statement.strength)):
            if variable not in bound and (is_rule or _is_unquoted_label(variable, head)):
                raise EntailError(format_unbound_error(variable))


def validate_references(program: Sequence[Statement], errors: ErrorCollector) -> None:
    """Report predicates that are called but undefined, or defined but unused."""
    definitions = defaultdict(list)
    for clause in program:
        if clause.head is not None:
            definitions[clause.head.signature].append(clause)
    imports_lists = any(clause.head is None for clause in program)
    used: set[str] = set()
    queue = list(filter(is_rule_clause, program))
    for clause in queue:  # breadth-first: the definitions of called helpers are appended
        for goal in iter_goals(clause.body):
            signature = goal.signature
            if signature in PROVIDED_PREDICATES or signature in used:
                continue
            used.add(signature)
            if signature in definitions and signature != "broken/1":
                queue += definitions[signature]
            elif signature not in _LIST_PREDICATES:
                known = {*definitions, *PROVIDED_PREDICATES} - {signature}
                errors.add(
                    clause.source,
                    f"{signature} is neither defined here nor allowed in a rule file."
                    f"{format_suggestion(signature, known)} A condition can use your own tables, "
                    "labels, comparisons and arithmetic.",
                )
            elif not imports_lists:
                message = f"{signature} needs this line: :- use_module(library(lists))."
                errors.add(clause.source, message)
    for signature, (first, *_) in definitions.items():
        if signature not in used and not is_rule_clause(first):
            assert first.head is not None
            hint = _suggest_functor(first.head) or (
                f" Delete it, or use it in a rule such as: implies(X, Y) :- "
                f"{first.head.functor}(X, Y). The relations are {', '.join(KINDS)} and broken."
            )
            errors.add(first.source, f"unknown relation {signature}, which no rule uses.{hint}")


@lru_cache(maxsize=8)
def _ground_in_worker(
    program: tuple[Statement, ...],
    relations: tuple[Relation, ...],
    labels: tuple[str, ...] | None,
    _cache_key: object,  # equal clauses from another file give relations with other sources
) -> GroundProgram:
    item_count = len(program) + len(relations) + len(labels or ())
    timeout = min(_MIN_TIMEOUT_SECONDS + item_count // _ITEMS_PER_SECOND, _MAX_TIMEOUT_SECONDS)
    try:
        result = run_in_worker(
            _run_engine, program, relations, labels, seconds=timeout, memory=_MAX_MEMORY_BYTES
        )
    except ResourceLimitError as error:
        raise LimitError(
            f"{error.stage or program[0].source}: grounding this rule was stopped, as {error}. "
            "Look for unbounded recursion, or write the relations out one a line."
        ) from None
    return result._replace(relations=tuple(_attach_table_rows(result.relations, program)))


def _run_engine(
    program: tuple[Statement, ...], relations: tuple[Relation, ...], labels: tuple[str, ...] | None
) -> GroundProgram:
    with require_problog_internals():
        # Importing ProbLog changes global state, so only the worker process does it.
        from entail_logic.rules.problog.engine import ground_clauses

    return ground_clauses(program, relations, labels)


def _attach_table_rows(
    relations: Sequence[Relation], program: Sequence[Statement]
) -> Iterator[Relation]:
    """Set `table_row` to the row with exactly the rule's labels in a table of its clause."""
    row_sources = {}
    tables_by_clause: dict[Source | None, list[str]] = defaultdict(list)
    for clause in program:
        if is_rule_clause(clause):
            tables_by_clause[clause.source] += [goal.signature for goal in iter_goals(clause.body)]
        elif clause.head and clause.body is None:
            names = frozenset(term for term in clause.head.arguments if isinstance(term, str))
            row_sources[clause.head.signature, names] = clause.source
    for rule in relations:
        names = frozenset(rule.labels)
        matches = (row_sources.get((table, names)) for table in tables_by_clause[rule.source])
        yield replace(rule, table_row=next(filter(None, matches), None))


def _is_unquoted_label(variable: Variable, head: Compound) -> bool:
    """Distinguish `is_a(Cat, "pet").` from a helper fact such as `last([X], X).`"""
    occurs_once = list(iter_variables(head)).count(variable) == 1
    return occurs_once and variable in head.arguments and len(variable.name.lstrip("_")) > 1


def _validate_head(head: Compound, body: Term | None) -> None:
    if head.functor in KINDS:
        validate_arity(head)
    elif head.signature in ("\\+/1", "not/1"):
        forbidden = head.arguments[0] if body is None else Compound(",", (head.arguments[0], body))
        raise EntailError(f"a rule cannot start with a negation. Write: {_format_never(forbidden)}")
    elif head.functor == "evidence":
        raise EntailError(
            'evidence cannot be added. To fix a label, write at_least_one(["A"]). or never(["A"]).'
        )
    elif head.functor in ("->", "=>"):
        raise EntailError(f"an implication is written like this: {FACT_EXAMPLES['implies']}")
    elif head.functor in (",", ";"):
        raise EntailError(
            "several statements are joined here. End each with a full stop, and write a strength "
            "with a point, as in 0.9. For a choice among labels, write: "
            + FACT_EXAMPLES["exactly_one"]
        )
    elif head.functor == "broken":
        if len(head.arguments) != 1 or body is None:
            raise EntailError(
                'broken takes a name and a condition: broken(why) :- label("A"), \\+label("B").'
            )
    elif head.signature in PROVIDED_PREDICATES or head.signature in _get_prelude_signatures():
        raise EntailError(
            f"{head.signature} is part of the language and cannot be changed. "
            "Delete this, or give your own table another name."
        )


@lru_cache(maxsize=1)
def _get_prelude_signatures() -> set[str]:
    return {clause.head.signature for clause in get_prelude_statements() if clause.head}


def _format_never(body: Term | None) -> str:
    """Format the rule that forbids a conjunction of labels, as a hint in an error message."""
    literals, stack = [], [body]
    while stack:
        goal = stack.pop()
        negated = get_arguments(goal, "\\+", 1) or get_arguments(goal, "not", 1)
        if conjuncts := get_arguments(goal, ",", 2):
            stack += reversed(conjuncts)
        elif label := get_arguments(negated[0] if negated else goal, "label", 1):
            name = format_term(label[0])
            literals.append(f"no({name})" if negated else name)
        else:
            return "broken(why) :- the condition that must never hold."
    return f"never([{', '.join(literals)}])."


def _format_directive_error(body: Term | None) -> str:
    if any(goal.functor in ("label", "has") for goal in iter_goals(body)):
        return f"a line that starts with :- constrains nothing. Write: {_format_never(body)}"
    return (
        "a rule file may not run commands or load other files. Delete this line; to combine "
        "files, name them all when you load them."
    )


def _suggest_functor(head: Compound) -> str:
    return format_suggestion(head.functor, [*FACT_EXAMPLES, *WEIGHT_EXAMPLES, "broken"])
