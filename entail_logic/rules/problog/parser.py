"""Split the text of a rule file into statements and parse them. Parsing executes nothing.

The syntax tree is plain data, so it can be pickled without ProbLog.
"""

import json
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any, NamedTuple

from entail_logic.logic.relations import Source, quote_name, unescape_name
from entail_logic.utils.errors import EntailError, ErrorCollector

LIST = "[]"
LIST_WITH_TAIL = "[|]"  # the last argument is the tail
MAX_DEPTH = 200


class Atom(str):
    """A name written as cat or 'cat'. It equals the string "cat", so all three are one label."""

    span: tuple[int, int]  # offsets in the text of its statement


class Variable(NamedTuple):
    name: str


class Compound(NamedTuple):
    functor: str
    arguments: tuple[Term, ...]

    @property
    def signature(self) -> str:
        return f"{self.functor}/{len(self.arguments)}"


type Term = str | int | float | Variable | Compound
type _StatementParts = tuple[Compound | None, Term | None, Term | None]


class RawStatement(NamedTuple):
    """An unparsed statement and its position in a file."""

    text: str  # including the full stop
    source: Source
    comment: str = ""  # the line comment that follows, from the % on
    span: tuple[int, int] | None = None  # of text and comment; None if a migration added it

    @property
    def compact_text(self) -> str:
        """The text without whitespace, for comparisons that must ignore spacing."""
        return "".join(self.text.split())


@dataclass(frozen=True)
class Statement:
    """A parsed statement: `strength::head :- body.`"""

    head: Compound | None  # None for a directive
    strength: Term | None
    body: Term | None
    text: str = field(compare=False)
    source: Source = field(compare=False)
    comment: str = field(compare=False)


def get_arguments(term: Term | None, functor: str, arity: int | None = None) -> tuple[Term, ...]:
    """Return the arguments of `term` if it has this functor and arity, and otherwise ()."""
    if not isinstance(term, Compound) or term.functor != functor:
        return ()
    return term.arguments if arity in (None, len(term.arguments)) else ()


def to_goal(term: Term | None) -> Compound | None:
    """Convert a term to a callable goal, or return None if it is not callable."""
    if isinstance(term, Atom):
        return Compound(str(term), ())
    if isinstance(term, Compound) and term.functor not in (LIST, LIST_WITH_TAIL):
        return term
    return None


def iter_variables(term: Term | None) -> Iterator[Variable]:
    if isinstance(term, Variable):
        yield term
    elif isinstance(term, Compound):
        for argument in term.arguments:
            yield from iter_variables(argument)


def format_term(term: Term) -> str:
    """Format a term in prefix notation, with every name in double quotes."""
    if isinstance(term, str):
        return quote_name(term)
    if isinstance(term, Variable):
        return term.name
    if not isinstance(term, Compound):
        return repr(term)
    arguments = list(map(format_term, term.arguments))
    if term.functor == LIST:
        return f"[{', '.join(arguments)}]"
    if term.functor == LIST_WITH_TAIL:
        return f"[{', '.join(arguments[:-1])} | {arguments[-1]}]"
    return f"{term.functor}({', '.join(arguments)})" if arguments else term.functor


_QUOTED = r""""(?:[^"\n]|(?<=\\)")*+"|'(?:[^'\n]|(?<=\\)')*+'"""
_COMMENT = r"%[^\n]*+|/\*(?s:.*?)\*/"
QUOTED_OR_COMMENT = re.compile(f"{_QUOTED}|{_COMMENT}")
_STATEMENT = re.compile(
    rf"(?:\s++|{_COMMENT})*+"
    rf"""(?P<text>(?:[^"'%/.=]++|{_QUOTED}|{_COMMENT}|=\.\.|=|/(?!\*)|\.(?![\s%/]|\Z))*+)"""
    r"(?P<terminator>.?)(?:[ \t]*+(?P<comment>%[^\n]*))?"
)

# Strings, numbers and lists of those are also valid JSON, which parses many times faster.
_SCALARS = r'"(?:[^"\\]++|\\u00[0-9a-f]{2})*+"|[-+.e0-9, ]++'
_FLAT_LIST = rf"\[(?:{_SCALARS})*+\]"
_NESTED_LIST = rf"\[(?:{_SCALARS}|{_FLAT_LIST})*+\]"
_JSON_FACT = re.compile(
    r"(?:(?P<strength>[0-9][-.e0-9]*+)::)?(?!(?:is|not|mod|rem|div|rdiv|xor|as)\()"
    rf"(?P<functor>[a-z][a-z_]*+)\((?P<arguments>(?:{_SCALARS}|{_NESTED_LIST})++)\)\."
)

_DEPTH_MESSAGE = f"this is nested more than {MAX_DEPTH} deep. Split it into several rules."
_MISSING_FULL_STOP = re.compile(r"\)(?=\s++(?!(?:is|mod|rem|div)\b)\w)")
_SYNTAX_HINTS = (
    (re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE), "Finish the merge that git has marked here."),
    (re.compile("[\u2018\u2019\u201c\u201d]"), 'Use straight quotes, as in "cat".'),
    (re.compile(r"^(#|//)"), "A comment starts with %."),
    (re.compile(r"[^\x00-\x7f\w]"), "Delete {character!r}, or put the name in double quotes."),
    (re.compile(r"\.[^\W\d]"), "Put a space or a line break after a full stop."),
    (re.compile(r",\s*+[\])]"), "Delete the comma before the closing bracket."),
)
_DEFAULT_HINT = 'Check the brackets and commas, and quote each label: implies("a cat", "animal").'


def split_statements(text: str, file_name: str, errors: ErrorCollector) -> Iterator[RawStatement]:
    """Split `text` at its full stops. Unterminated statements are reported to `errors`."""
    position = previous_start = 0
    line = 1
    while True:
        match = _STATEMENT.match(text, position)
        assert match is not None  # every part of the pattern is optional
        start, position = match.start("text"), match.end()
        line += text.count("\n", previous_start, start)
        previous_start = start
        source, content, terminator = Source(file_name, line), match["text"], match["terminator"]
        if terminator == ".":
            yield RawStatement(f"{content}.", source, match["comment"] or "", (start, position))
        elif terminator == "/":
            errors.add(_advance(source, content), "this comment is never closed. End it with */.")
            return
        elif terminator:
            message = f"a quote ({terminator}) is not closed on this line. {_DEFAULT_HINT}"
            errors.add(_advance(source, content), message)
            position = text.find("\n", match.start("terminator")) + 1 or len(text)
        else:
            if content:
                offset, message = _diagnose_syntax_error(content, parser_message="")
                errors.add(_advance(source, content[:offset]), message)
            return


def parse_statement(raw: RawStatement, errors: ErrorCollector) -> Statement | None:
    """Parse one statement, or report its syntax error to `errors` and return None."""
    try:
        parts = _parse_json_fact(raw.text) or _split_clause(_parse_term(raw.text))
    except EntailError as error:
        offset, message = _diagnose_syntax_error(raw.text[:-1], str(error))
        errors.add(_advance(raw.source, raw.text[:offset]), message)
        return None
    return Statement(*parts, raw.text, raw.source, raw.comment)


def parse_statements(text: str) -> list[Statement]:
    """Parse generated text, skipping invalid statements."""
    errors = ErrorCollector()
    statements = (parse_statement(raw, errors) for raw in split_statements(text, "", errors))
    return [statement for statement in statements if statement]


def find_comments(text: str) -> list[str]:
    """Return the line comments and block comments of `text`."""
    return [token for token in QUOTED_OR_COMMENT.findall(text) if token[0] in "%/"]


def _advance(source: Source, text: str) -> Source:
    """Return the position of the end of `text`, which starts at `source`."""
    return Source(source.file, source.line + text.count("\n"))


def _parse_json_fact(text: str) -> _StatementParts | None:
    """Parse a fact whose arguments are valid JSON, or return None."""
    if not (match := _JSON_FACT.fullmatch(text)):
        return None
    try:
        strength, *values = json.loads(f"[{match['strength'] or 'null'},{match['arguments']}]")
    except ValueError:
        return None
    return Compound(match["functor"], _convert_json_values(values)), strength, None


def _convert_json_values(values: list[Any]) -> tuple[Term, ...]:
    terms = [
        Compound(LIST, _convert_json_values(value)) if type(value) is list else value
        for value in values
    ]
    return tuple(terms)


def _diagnose_syntax_error(text: str, parser_message: str) -> tuple[int, str]:
    """Return the offset of the error and a message. ProbLog's own position is often lines late."""
    if parser_message == _DEPTH_MESSAGE:
        return 0, parser_message
    masked = QUOTED_OR_COMMENT.sub(_mask_token, text)
    for pattern, hint in _SYNTAX_HINTS:
        if match := pattern.search(masked):
            return match.start(), "invalid syntax. " + hint.format(character=match[0])
    match = _MISSING_FULL_STOP.search(masked)
    if match or not parser_message:
        offset = match.start() if match else len(masked.rstrip())
        if ":-" in masked[:offset]:
            return offset, "a full stop, or a comma between two conditions, is missing. Add it."
        return offset, "a full stop is missing. End the rule with one."
    return 0, f"invalid syntax ({parser_message}). {_DEFAULT_HINT}"


def _mask_token(match: re.Match[str]) -> str:
    """Replace a string by zeros and a comment by spaces, preserving offsets."""
    filler = "0" if match[0][0] in "\"'" else " "
    return filler * len(match[0])


def _split_clause(term: Term) -> _StatementParts:
    """Split a term into its head, strength and body."""
    if directive := get_arguments(term, ":-", 1):
        return None, None, directive[0]
    head, body = get_arguments(term, ":-", 2) or (term, None)
    strength, head = get_arguments(head, "::", 2) or (None, head)
    if (goal := to_goal(head)) is None:
        raise EntailError("it does not start with the name of a relation")
    return goal, strength, body


def _parse_term(text: str) -> Term:
    parser = _get_problog_parser()
    term: Term
    try:
        with warnings.catch_warnings(action="ignore"):  # ProbLog warns about ==
            (term,) = parser.parseString(text)
    except EntailError:
        raise
    except RecursionError:
        raise EntailError(_DEPTH_MESSAGE) from None
    except Exception as error:  # on malformed input the parser also raises IndexError and others
        raise EntailError(getattr(error, "base_message", "unexpected token").lower()) from None
    if len(text) > MAX_DEPTH and _compute_depth(term) > MAX_DEPTH:
        raise EntailError(_DEPTH_MESSAGE)
    return term


def _compute_depth(term: Term) -> int:
    depth, level = 0, [term]
    while level := [child for node in level if type(node) is Compound for child in node.arguments]:
        depth += 1
    return depth


def _build_compound(functor: str, *arguments: Any) -> Compound:
    if None in arguments:
        raise EntailError("an operand is missing beside a comma, a bracket or an operator")
    return Compound(functor, arguments)


class _TermFactory:
    """Builds `Term` values for ProbLog's parser, which fixes the method and parameter names."""

    def build_program(self, clauses: list[Term]) -> list[Term]:
        return clauses

    def build_function(self, functor: str, arguments: list[Term], location: int) -> Term:
        name = unescape_name(functor[1:-1]) if functor[0] == "'" else functor
        if arguments:
            return _build_compound(name, *arguments)
        atom = Atom(name)
        atom.span = (location, location + len(functor))
        return atom

    def build_variable(self, name: str, **_: object) -> Term:
        return Variable(name)

    def build_constant(self, value: float, **_: object) -> Term:
        return value

    def build_string(self, value: str, **_: object) -> Term:
        return unescape_name(value)

    def build_list(self, values: list[Term], tail: Term | None = None, **_: object) -> Term:
        if tail is None:
            return _build_compound(LIST, *values)
        return _build_compound(LIST_WITH_TAIL, *values, tail)

    def build_index(self, arguments: list[Term]) -> None:
        """Return None for `exclusive["A", "B"]`, which `_build_compound` then rejects."""

    def build_binop(self, functor: str, operand1: Term, operand2: Term, **_: object) -> Term:
        return _build_compound(":-" if functor == "<-" else functor, operand1, operand2)

    def build_unop(self, functor: str, operand: Term, **_: object) -> Term:
        if functor in "+-" and isinstance(operand, int | float):
            return -operand if functor == "-" else operand
        return _build_compound(functor, operand)

    build_conjunction = build_disjunction = build_probabilistic = build_binop
    build_not = build_directive = build_unop


@contextmanager
def require_problog_internals() -> Iterator[None]:
    """Turn a missing private attribute of ProbLog into an error that names the tested version."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise EntailError(
            f"Reading this rule file requires ProbLog 2.3 ({error}). "
            'Run: pip install "problog==2.3.*"'
        ) from error


@cache
@require_problog_internals()
def _get_problog_parser() -> Any:
    # `import problog` changes PATH, sys.path and the recursion limit. Its parser needs none of
    # that, so it is imported from the same directory under another package name.
    if (installed := find_spec("problog")) is None:
        raise ImportError("it is not installed")
    package = ModuleSpec("_problog_syntax", None, is_package=True)
    package.submodule_search_locations = installed.submodule_search_locations
    sys.modules[package.name] = module_from_spec(package)
    base: Any = import_module(f"{package.name}.parser").PrologParser
    # Looked up now, so that a version without them fails here.
    fold, build_operator_free, _ = base.fold, base._build_operator_free, base._build_clause
    factory = _TermFactory()

    class Parser(base):
        _build_clause = factory.build_binop

        def fold(self, string: str, tokens: list[Any], low: int, high: int, *rest: Any) -> Any:
            if high - low > 4 * MAX_DEPTH:  # folding is quadratic in the token count
                raise EntailError(_DEPTH_MESSAGE)
            if high - low == 1:  # a single token has no operator to search for
                return build_operator_free(self, string, tokens[low:high])
            return fold(self, string, tokens, low, high, *rest)

    return Parser(factory)
