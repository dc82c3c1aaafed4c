"""The clauses that only stock ProbLog needs: the prelude and the variable order.

The prelude defines the relations. It has one clause per line and no alphabetic infix operator, so
it survives sorting the lines and removing spaces. Clauses that start like a rule are indented, so
that a filter on the start of a line selects only rules.

Stock ProbLog numbers its variables in the order in which the queries reach them. All labels then
precede all soft rules, and the SDD doubles with each soft rule. The variable order gives the first
label a second clause, which is logically redundant but reaches the variables in a good order. An
extra query would do the same, but would add a line to the answers.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache

from entail_logic.logic.relations import KINDS, Leak, Relation, quote_name
from entail_logic.rules.problog.parser import (
    RawStatement,
    Statement,
    parse_statements,
    split_statements,
)
from entail_logic.utils.errors import ErrorCollector

# Release 0.2.0 reads the format from this heading, and asks for an upgrade.
PRELUDE = r"""% Prelude, format 3. Do not edit.
% What breaks an implication, and its leak.
broken(implies(A,B)) :- implies(A,B), has(A), \+has(B).
broken(leak(H,S)) :- leak(H,S), all_imply(S,H), \+has(H).
broken(leak(H,S)) :- clause(leak(H,S),true), all_imply(S,H), has(H), \+some(S), \+leak(H,S).
% What breaks an exclusive set, and its leak.
broken(exclusive(S)) :- exclusive(S), more_than(1,S).
broken(none_of(S)) :- none_of(S), hard(exclusive(S)), some(S).
broken(none_of(S)) :- clause(none_of(S),true), hard(exclusive(S)), \+some(S), \+none_of(S).
% What breaks each other relation.
broken(excludes(A,S)) :- excludes(A,S), has(A), some(S).
broken(exactly_one(S)) :- exactly_one(S), (more_than(1,S); \+some(S)).
broken(at_least_one(S)) :- at_least_one(S), \+some(S).
broken(never(S)) :- never(S), every(S).
broken(at_most(K,S)) :- at_most(K,S), more_than(K,S).
broken(at_least(K,S)) :- at_least(K,S), K > 0, is(J,K-1), \+more_than(J,S).
% Conditions, which your own broken/1 rules can use too.
has(L) :- label(L).
has(no(L)) :- \+has(L).
has(L) :- L \= no(_), \+is_declared_label(L), error('unknown label ', L).
some([L|T]) :- has(L); some(T).
every([]).
every([L|T]) :- has(L), every(T).
more_than(0,S) :- some(S).
more_than(K,[L|T]) :- K > 0, is(J,K-1), (has(L), more_than(J,T); more_than(K,T)).
hard(R) :- subquery(R,P), P >= 1.
all_imply([],_).
all_imply([A|T],H) :- hard(implies(A,H)), all_imply(T,H).
% The labels. Unlike possible/1, clause/2 also finds those that a sample has made false.
all_labels(S) :- findall(L, (clause(label(L),true); undeclared_label(L)), S).
is_declared_label(L) :- possible(label(L)).
is_declared_label(L) :- \+possible(label(L)), (clause(label(L),true); undeclared_label(L)).
0.5::label(L) :- undeclared_label(L).
% The number of labels in a row, and taxonomies.
P::at_most(K,S) :- labels_per_row(F,W), size_step(F,W,K,A,B), A > B, is(P,1-B/A), all_labels(S).
P::at_least(K,S) :- labels_per_row(F,W), size_step(F,W,J,A,B), A < B, is(P,1-A/B), is(K,J+1), all_labels(S).
size_step(K,[A,B|_],K,A,B).
size_step(F,[_|W],K,A,B) :- is(G,F+1), size_step(G,W,K,A,B).
  implies(A,B) :- taxonomy_link(A,B).
% Define every predicate, also where the file states none of its facts.
  implies(_,_) :- fail.
  excludes(_,_) :- fail.
  exclusive(_) :- fail.
  exactly_one(_) :- fail.
  at_least_one(_) :- fail.
  never(_) :- fail.
  at_most(_,_) :- fail.
  at_least(_,_) :- fail.
  leak(_,_) :- fail.
  none_of(_) :- fail.
  labels_per_row(_,_) :- fail.
  undeclared_label(_) :- fail.
  taxonomy_link(_,_) :- fail.
% Condition on no rule being broken, and ask for every label.
inconsistent :- broken(_).
evidence(inconsistent, false).
query(label(_)).
"""  # noqa: E501
_QUERY = "query(label(_))."

ORDER_HEADING = (
    "% For stock ProbLog: an order for its variables. It saves time, and changes no number."
)
_ORDER = "stock_problog_order"
_GOALS_PER_LINE = 5
# Cardinality rules are excluded, because the prelude derives them from the list of labels.
_ORDERED_KINDS = {
    name: f"{name}({','.join('_' * len(kind.arguments))})"
    for name, kind in KINDS.items()
    if "count" not in kind.arguments
}
# A user's clause may read the labels, and calling it from a label would not terminate. The order
# is therefore used only while all rules are facts. Inside findall, \+ would not short-circuit.
_UNSAFE_CLAUSE = (
    f"{_ORDER}_unsafe :- ({'; '.join(f'R = {head}' for head in _ORDERED_KINDS.values())}), "
    r"clause(R,B), B \= true, B \= fail, B \= taxonomy_link(_,_)."
)
_GUARDED_CALL = f"subquery({_ORDER}_unsafe,P), P < 1, {_ORDER}."
_STRING = r'"[^"]*+"'
_GOAL = rf"(?:label|leak|none_of|{'|'.join(_ORDERED_KINDS)})\((?:{_STRING}|no\(|[][,)])++"
_COMPACT_ORDER_CLAUSE = re.compile(
    re.escape(_UNSAFE_CLAUSE.replace(" ", ""))
    + rf"|(label\({_STRING}\)):-\1,{re.escape(_GUARDED_CALL.replace(' ', ''))}"
    + rf"|{_ORDER}:-{_GOAL}(?:;{_GOAL})*+\."
)


@cache
def get_prelude_statements() -> tuple[Statement, ...]:
    return tuple(parse_statements(PRELUDE))


@cache
def index_clauses(prelude: str) -> dict[str, str]:
    """Map the compact text of each clause of `prelude` to its text."""
    return {raw.compact_text: raw.text for raw in split_statements(prelude, "", ErrorCollector())}


def separate_prelude(
    statements: Sequence[RawStatement], prelude: str, errors: ErrorCollector
) -> tuple[list[RawStatement], list[RawStatement]]:
    """Return the other statements and those of `prelude`, which may be absent but not edited."""
    expected = index_clauses(prelude)
    others: list[RawStatement] = []
    clauses: list[RawStatement] = []
    for raw in statements:
        is_clause = '"' not in raw.text and raw.compact_text in expected  # no clause has a string
        (clauses if is_clause else others).append(raw)
    sources = {raw.compact_text: raw.source for raw in clauses}
    if len(sources) == len(expected) or sources.keys() <= {_QUERY}:  # a query has no effect
        return others, clauses
    source = clauses[0].source
    if 2 * len(sources) < len(expected):
        errors.add(
            source,
            "this belongs to the prelude, most of which is missing. Delete what is left of it, "
            "or copy all of it from a mined file.",
        )
        return others, clauses
    lines = range(source.line - 1, clauses[-1].source.line + 2)
    for compact_text, text in expected.items():
        if compact_text in sources:
            source = sources[compact_text]
            continue
        candidates = {
            raw.text: raw
            for raw in others
            if raw.source.line in lines and '"' not in raw.text and len(raw.text) < 2 * len(text)
        }
        if matches := get_close_matches(text, candidates, n=1):
            edited = candidates[matches[0]]
            others.remove(edited)
            errors.add(edited.source, f"the prelude was edited. Replace this clause with: {text}")
        else:
            errors.add(source, f"the prelude lacks a clause here. Restore it: {text}")
    return others, clauses


def format_variable_order(
    labels: Sequence[str], variables: Sequence[str | Relation | Leak]
) -> tuple[str, ...]:
    """Format the clauses that order `variables`. `labels` are in file order."""
    goals = [
        _format_goal(variable)
        for variable in variables
        if variable != labels[0]
        if not isinstance(variable, Relation) or variable.kind in _ORDERED_KINDS
    ]
    if not goals:
        return ()
    head = _format_goal(labels[0])
    clauses = [f"{head} :- {head}, {_GUARDED_CALL}", _UNSAFE_CLAUSE]
    for start in range(0, len(goals), _GOALS_PER_LINE):
        clauses.append(f"{_ORDER} :- {'; '.join(goals[start : start + _GOALS_PER_LINE])}.")
    return tuple(clauses)


def is_variable_order_clause(raw: RawStatement) -> bool:
    return _ORDER in raw.text and _COMPACT_ORDER_CLAUSE.fullmatch(raw.compact_text) is not None


def _format_goal(variable: str | Relation | Leak) -> str:
    """Format a goal without spaces, so that searching for a rule finds only the rule itself."""
    if isinstance(variable, str):
        return f"label({quote_name(variable)})"
    text = variable.name if isinstance(variable, Leak) else str(replace(variable, strength=1.0))
    parts = text.split('"')  # names are the odd parts, because their own quotes are escaped
    parts[::2] = [part.replace(" ", "") for part in parts[::2]]
    return '"'.join(parts)
