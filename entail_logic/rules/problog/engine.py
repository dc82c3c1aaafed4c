"""ProbLog's grounding engine, restricted to harmless builtins. Import it only in the worker.

ProbLog has no type annotations, so its terms, formulas and databases are `Any` here.
"""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from problog import logic
from problog.engine_stack import SimpleBuiltIn, SimpleProbabilisticBuiltIn, StackBasedEngine
from problog.engine_unify import UnifyError, unify_value
from problog.formula import LogicDAG, LogicFormula
from problog.program import SimpleProgram

from entail_logic.logic.relations import Gate, Literal, Relation, quote_name, unescape_name
from entail_logic.rules.problog.facts import parse_probability, parse_relation
from entail_logic.rules.problog.grounder import (
    ALLOWED_BUILTINS,
    CONDITION_PREDICATES,
    GOAL_POSITIONS,
    PROVIDED_PREDICATES,
    GroundProgram,
    find_called_functors,
    is_rule_clause,
)
from entail_logic.rules.problog.parser import (
    LIST,
    LIST_WITH_TAIL,
    Compound,
    Statement,
    Term,
    Variable,
    format_term,
    parse_statements,
    to_goal,
)
from entail_logic.rules.problog.prelude import get_prelude_statements
from entail_logic.utils.errors import EntailError, ErrorCollector
from entail_logic.utils.worker import report_stage

# has/1 replaces the prelude's definition, which would try `no(L)` as a label.
_LIBRARY = r"""
has(no(L)) :- \+has(L).  has(L) :- L \= no(_), label(L).
member(X, [X|_]).  member(X, [_|T]) :- member(X, T).
append([], L, L).  append([H|T], L, [H|R]) :- append(T, L, R).
select(X, [X|T], T).  select(X, [H|T], [H|R]) :- select(X, T, R).
"""
# A file cannot name call/1, but ProbLog's own forall/2 needs it.
_ENABLED_BUILTINS = ALLOWED_BUILTINS | {"findall/3", "call/1"}


class _LabelsUndeclaredError(Exception):
    """A clause enumerated the labels, and none is declared yet."""


def ground_clauses(
    program: tuple[Statement, ...], relations: tuple[Relation, ...], labels: tuple[str, ...] | None
) -> GroundProgram:
    """Ground each rule clause separately, so that every derived relation has its source line."""
    # A list is nested as deep as it is long.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 100_000))
    clauses, queries = _translate_program(program, relations)
    database = _RestrictedEngine(labels).prepare(clauses)
    derived: list[Relation] = []
    awaits_labels = None
    errors = ErrorCollector()
    for statement, query in queries:
        report_stage(statement.source)
        with errors.capture(statement.source):
            try:
                derived += _ground_query(statement, _RestrictedEngine(labels), database, query)
            except _LabelsUndeclaredError:
                awaits_labels = awaits_labels or statement.source
    errors.raise_if_errors()
    return GroundProgram(tuple(derived), awaits_labels)


class _RestrictedEngine(StackBasedEngine):
    def __init__(self, labels: tuple[str, ...] | None) -> None:
        super().__init__()
        self._labels = (
            None if labels is None else [logic.Constant(quote_name(name)) for name in labels]
        )
        super().add_builtin("label", 1, SimpleProbabilisticBuiltIn(self._solve_label))
        super().add_builtin("all_labels", 1, SimpleBuiltIn(self._solve_all_labels))
        super().add_builtin("possible", 1, SimpleBuiltIn(self._solve_possible))

    def add_builtin(self, predicate: str, arity: int, function: Any) -> None:
        # Builtins are replaced and not dropped, because their order determines their ids.
        is_enabled = f"{predicate}/{arity}" in _ENABLED_BUILTINS
        super().add_builtin(predicate, arity, function if is_enabled else _reject_call)

    def _get_declared_labels(self) -> list[Any]:
        if self._labels is None:
            raise _LabelsUndeclaredError
        return self._labels

    def _solve_label(self, name: Any, target: Any, **_: object) -> list[Any]:
        """Accept any name as a label. An unknown one is reported later, with its line."""
        names = [name] if isinstance(name, logic.Term) else self._get_declared_labels()
        return [((term,), target.add_atom(_to_literal(term), 0.5)) for term in names]

    def _solve_all_labels(self, pattern: Any, **_: object) -> list[Any]:
        return _unify_all(pattern, [_build_list(self._get_declared_labels(), logic.Term("[]"))])

    def _solve_possible(self, goal: Any, **_: object) -> list[Any]:
        return _unify_all(goal, [logic.Term("label", name) for name in self._get_declared_labels()])


def _reject_call(*_: object, **__: object) -> None:
    raise EntailError("this calls a builtin that a rule file may not use. Delete it.")


def _to_literal(term: Any) -> Literal:
    name = _from_problog(term)
    if not isinstance(name, str):
        raise EntailError(
            f'label({format_term(name)}) names no label. Write label("A") or \\+label("A").'
        )
    return Literal(name)


def _unify_all(pattern: Any, candidates: list[Any]) -> list[Any]:
    solutions = []
    for candidate in candidates:
        try:
            solutions.append((unify_value(pattern, candidate, {}),))
        except UnifyError:
            continue
    return solutions


def _collect_library_clauses(
    user_clauses: list[Statement], relations: tuple[Relation, ...]
) -> list[Statement]:
    """Collect the list predicates, the conditions, and the stated relations as facts."""
    defined = {clause.head.signature for clause in user_clauses if clause.head}
    facts = "".join(f"{replace(rule, over_all_labels=False)}.\n" for rule in relations)
    clauses = [
        clause
        for clause in parse_statements(_LIBRARY + facts)
        if clause.head and (is_rule_clause(clause) or clause.head.signature not in defined)
    ]
    for clause in get_prelude_statements():
        assert clause.head is not None
        is_condition = clause.head.signature in CONDITION_PREDICATES - {"has/1"}
        is_empty_definition = is_rule_clause(clause) and clause.body == "fail"
        if is_condition or is_empty_definition:
            clauses.append(clause)
    return clauses


def _translate_program(
    program: tuple[Statement, ...], relations: tuple[Relation, ...]
) -> tuple[Any, list[tuple[Statement, Any]]]:
    """Return a ProbLog program, and a query for each of the user's rule clauses."""
    user_clauses = [statement for statement in program if statement.head]
    library_clauses = _collect_library_clauses(user_clauses, relations)
    called = find_called_functors(user_clauses)
    clauses, queries = SimpleProgram(), []
    for index, statement in enumerate(user_clauses + library_clauses):
        assert statement.head is not None
        translator = _ClauseTranslator()
        head = translator.translate_goal(statement.head)
        strength = translator.translate_value(
            1 if statement.strength is None else statement.strength
        )
        body = None if statement.body is None else translator.translate_goal(statement.body)
        if index < len(user_clauses) and is_rule_clause(statement):
            # As in ProbLog, a soft clause makes one choice for each binding of all its variables.
            bindings = [] if statement.strength is None else translator.variables.values()
            answer = logic.Term(f"$rule{index}", head, strength, logic.Term("of", *bindings))
            clauses.add_clause(logic.Clause(answer, body))
            queries.append((statement, answer.with_args(None, None, None)))
            if statement.head.functor not in called:
                continue
        if statement.strength not in (None, 1):
            head = head.with_probability(strength)
        clauses.add_statement(head if body is None else logic.Clause(head, body))
    return clauses, queries


class _ClauseTranslator:
    """Translates the terms of one clause to ProbLog's. Every name becomes a string."""

    def __init__(self) -> None:
        self.variables: dict[str, Any] = {}  # excluding those local to a negation or a findall
        self._anonymous_ids = itertools.count()

    def translate_goal(self, term: Term, is_local: bool = False) -> Any:
        goal = to_goal(term)
        assert goal is not None
        subgoals = GOAL_POSITIONS.get(goal.signature, ())
        opens_scope = bool(subgoals) and goal.functor not in (",", ";")
        arguments = []
        for position, argument in enumerate(goal.arguments):
            translate = self.translate_goal if position in subgoals else self.translate_value
            is_in_scope = opens_scope and position <= subgoals[-1]  # findall's result is not
            arguments.append(translate(argument, is_local or is_in_scope))
        if goal.signature in ("\\+/1", "not/1"):
            return logic.Not("\\+", *arguments)
        if goal.signature in (",/2", ";/2"):
            return (logic.And if goal.functor == "," else logic.Or)(*arguments)
        # The user's predicates get a prefix, so that none can resolve to one of ProbLog's.
        is_provided = goal.signature in PROVIDED_PREDICATES or goal.functor == "broken"
        return logic.Term(goal.functor if is_provided else f"user:{goal.functor}", *arguments)

    def translate_value(self, term: Term, is_local: bool = False) -> Any:
        if isinstance(term, Variable):
            name = f"_#{next(self._anonymous_ids)}" if term.name == "_" else term.name
            return logic.Var(name) if is_local else self.variables.setdefault(name, logic.Var(name))
        if not isinstance(term, Compound):
            return logic.Constant(quote_name(term) if isinstance(term, str) else term)
        arguments = [self.translate_value(argument, is_local) for argument in term.arguments]
        if term.functor == LIST:
            return _build_list(arguments, logic.Term("[]"))
        if term.functor == LIST_WITH_TAIL:
            return _build_list(arguments[:-1], arguments[-1])
        return logic.Term(term.functor, *arguments)


def _build_list(items: list[Any], tail: Any) -> Any:
    for item in reversed(items):
        tail = logic.Term(".", item, tail)
    return tail


def _from_problog(term: Any) -> Term:
    if not isinstance(term, logic.Term):
        raise EntailError(
            "a variable of this rule is unbound. Bind each from a table, and put the names of "
            "labels in double quotes."
        )
    if isinstance(term, logic.Constant):
        value: Term = term.functor
        return unescape_name(value[1:-1]) if isinstance(value, str) else value
    items = []
    while isinstance(term, logic.Term) and term.signature == "./2":
        items.append(_from_problog(term.args[0]))
        term = term.args[1]
    if isinstance(term, logic.Term) and term.signature == "[]/0":
        return Compound(LIST, tuple(items))
    if items:
        return Compound(LIST_WITH_TAIL, (*items, _from_problog(term)))
    return Compound(term.functor, tuple(map(_from_problog, term.args)))


def _ground_query(
    statement: Statement, engine: _RestrictedEngine, database: Any, query: Any
) -> list[Relation]:
    try:
        formula = engine.ground(database, query, LogicFormula(), label=LogicFormula.LABEL_QUERY)
        return list(_extract_relations(statement, LogicDAG.create_from(formula)))
    except EntailError, _LabelsUndeclaredError, MemoryError:
        raise
    except Exception as error:  # an invalid program also makes ProbLog raise TypeError and others
        reason = str(getattr(error, "base_message", type(error).__name__)).rstrip(".")[:200]
        raise EntailError(
            f"ProbLog cannot ground this rule ({reason}). Bind each variable before it is "
            "compared or negated, and let no rule depend on its own negation."
        ) from None


def _extract_relations(statement: Statement, formula: Any) -> Iterator[Relation]:
    for answer, node in formula.queries():
        if node is formula.FALSE:
            continue
        head, strength = map(_from_problog, answer.args[:2])
        assert isinstance(head, Compound)
        gates: list[Gate] = []
        violation: list[Literal | int] = []  # the rule is broken when all of these are true
        if head.functor == "broken":
            name = format_term(head.arguments[0])
        else:
            rule = _parse_derived_relation(head, strength, statement)
            if node == formula.TRUE:
                yield replace(rule, derived=True)
                continue
            # A relation that is conditional on labels is broken when they hold and it fails.
            name = format_term(head)
            gates += [*rule.condition, Gate((len(rule.condition) - 1,), 0, 0)]
            violation.append(len(gates) - 1)
        if node != formula.TRUE:
            violation.append(_add_gates(formula, node, gates, {}))
        gates.append(Gate(tuple(violation), 0, len(violation) - 1))
        yield Relation(
            "broken",
            strength=parse_probability(strength),
            term=name,
            gates=tuple(gates),
            source=statement.source,
            derived=True,
        )


def _parse_derived_relation(head: Compound, strength: Term, statement: Statement) -> Relation:
    try:
        return parse_relation(head, strength, statement.source)
    except EntailError as error:
        if "twice" in str(error):
            raise EntailError(f"{error} To keep two variables distinct, add X \\= Y.") from None
        raise


def _add_gates(
    formula: Any, key: int, gates: list[Gate], visited: dict[int, Literal | int]
) -> Literal | int:
    """Append the gates for one node of a ground formula, and return its literal or gate index."""
    if key in visited:
        return visited[key]
    node = formula.get_node(abs(key))
    node_type = type(node).__name__
    if node_type == "atom":
        if not isinstance(node.identifier, Literal):
            raise EntailError(
                "this rule depends on a soft rule, so the two would not be independent. "
                "State both from a table, each with its own strength."
            )
        return node.identifier if key > 0 else ~node.identifier
    children = (_add_gates(formula, child, gates, visited) for child in node.children)
    inputs = tuple(dict.fromkeys(children))
    min_true = len(inputs) if node_type == "conj" else 1
    gates.append(Gate(inputs, min_true, len(inputs)) if key > 0 else Gate(inputs, 0, min_true - 1))
    visited[key] = len(gates) - 1
    return visited[key]
