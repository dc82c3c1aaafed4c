"""A ground rule about labels, its meaning as gates, and its spelling in ProbLog."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

_ESCAPE = re.compile(
    r"""\\u([0-9a-fA-F]{4})|\\U(000[0-9a-fA-F]{5}|0010[0-9a-fA-F]{4})|\\(["'\\])"""
)


def quote_name(name: str) -> str:
    """Write any name as a one-line ProbLog string, which `unescape_name` restores."""
    if name.isprintable() and '"' not in name and "\\" not in name:
        return f'"{name}"'
    return '"' + "".join(map(_escape_character, name)) + '"'


def unescape_name(text: str) -> str:
    """Restore a name from the text between its quotes. ProbLog itself undoes no escape."""
    if "\\" not in text:
        return text
    return _ESCAPE.sub(lambda match: match[3] or chr(int(match[1] or match[2], 16)), text)


def _escape_character(character: str) -> str:
    if character.isprintable() and character not in '"\\':
        return character
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


class Literal(NamedTuple):
    """A label being true, or with `positive=False` being false: `no("water")`."""

    label: str
    positive: bool = True

    def __invert__(self) -> Literal:
        return Literal(self.label, not self.positive)

    def __str__(self) -> str:
        return quote_name(self.label) if self.positive else f"no({quote_name(self.label)})"


class Gate(NamedTuple):
    """True when between `low` and `high` of its inputs are true.

    An input is a literal, or the position of an earlier gate in the same condition.
    """

    inputs: tuple[Literal | int, ...]
    low: int
    high: int


# Gates in topological order. The last is true exactly when the rule holds.
type Condition = tuple[Gate, ...]


class Source(NamedTuple):
    """Where a rule was written."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


class Evidence(NamedTuple):
    """What the training rows say about a mined rule. They test it where its `premise` holds."""

    support: int  # the rows that test the rule and keep it
    exceptions: int | None = None  # the rows that break it
    p_value: float | None = None


class Kind(NamedTuple):
    """A relation's argument types, and the function from its literals and count to its gates."""

    arguments: tuple[str, ...]
    meaning: Callable[[tuple[Literal, ...], int], Condition]


def _build_excludes_gates(literals: tuple[Literal, ...], _: int) -> Condition:
    return Gate(literals[1:], 1, max(len(literals) - 1, 1)), Gate((literals[0], 0), 0, 1)


KINDS = {
    "implies": Kind(("label", "label"), lambda pair, _: (Gate((pair[0], ~pair[1]), 0, 1),)),
    "excludes": Kind(("label", "list"), _build_excludes_gates),
    "exclusive": Kind(("list",), lambda members, _: (Gate(members, 0, 1),)),
    "never": Kind(("list",), lambda members, _: (Gate(members, 0, len(members) - 1),)),
    "exactly_one": Kind(("list",), lambda members, _: (Gate(members, 1, 1),)),
    "at_least_one": Kind(("list",), lambda members, _: (Gate(members, 1, len(members)),)),
    "at_most": Kind(("count", "list"), lambda members, k: (Gate(members, 0, k),)),
    "at_least": Kind(("count", "list"), lambda members, k: (Gate(members, k, len(members)),)),
}


@dataclass(frozen=True)
class Relation:
    """One ground rule: a kind from `KINDS`, or "broken" with its own `term` and `gates`.

    A label set that breaks it has its weight multiplied by `1 - strength`.
    """

    kind: str
    literals: tuple[Literal, ...] = ()
    count: int = 0
    strength: float = 1.0
    over_all_labels: bool = False  # written with `all_labels(S)`; `literals` lists them
    term: str = ""  # the argument of `broken(...)`
    gates: Condition = ()  # the condition of a "broken" rule
    learned: bool = False  # written `t(_)::rule`; the strength is 0 until a fit sets it
    source: Source | None = field(default=None, compare=False)
    evidence: Evidence | None = field(default=None, compare=False)  # set on mined rules only
    topic: str | None = field(default=None, compare=False)  # the label that it is listed under
    derived: bool = field(default=False, compare=False)  # from a clause or a hierarchy
    table_row: Source | None = field(default=None, compare=False)  # the fact that the clause read

    @property
    def hard(self) -> bool:
        return self.strength == 1

    @property
    def mined(self) -> bool:
        """Whether the library found this rule. Any other is the user's, and is never changed."""
        return self.evidence is not None

    @property
    def support(self) -> int:
        """The number of training rows that test and satisfy a mined rule. 0 for other rules."""
        return self.evidence.support if self.evidence else 0

    @property
    def fitted(self) -> bool:
        """Whether a fit may set the strength."""
        return (self.mined or self.learned) and not self.hard

    @property
    def is_user_soft(self) -> bool:
        """Whether this is a soft rule whose strength the user stated."""
        return not (self.hard or self.fitted)

    @property
    def parts(self) -> tuple[Relation, ...]:
        """The equivalent pairwise exclusions of a hard `excludes`. Any other rule is itself."""
        if self.kind != "excludes" or not self.hard:
            return (self,)
        first, *others = self.literals
        return tuple(replace(self, kind="exclusive", literals=(first, other)) for other in others)

    @property
    def if_labels(self) -> tuple[str, ...]:
        """If the rule reads "if these labels are true, then ...", those labels."""
        if self.kind in ("implies", "excludes"):
            return (self.literals[0].label,) if self.literals[0].positive else ()
        if self.kind not in ("never", "at_least_one"):
            return ()
        # These are the positive literals of `never`, and the negative ones of `at_least_one`.
        labels = [label for label, positive in self.literals if positive == (self.kind == "never")]
        return tuple(labels) if len(labels) < len(self.literals) else ()

    @property
    def premise(self) -> Gate:
        """The gate that is true on the rows that test the rule."""
        if self.kind in ("implies", "excludes"):
            return Gate(self.literals[:1], 1, 1)
        if labels := self.if_labels:
            return Gate(tuple(map(Literal, labels)), len(labels), len(labels))
        if self.kind in ("exclusive", "never") and len(self.literals) > 1:
            return Gate(self.literals, 1, len(self.literals))
        return Gate((), 0, 0)

    @property
    def condition(self) -> Condition:
        """The rule as gates, which is how the compiler and the solvers see every kind."""
        return self.gates or KINDS[self.kind].meaning(self.literals, self.count)

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels that the rule names, each once."""
        inputs = self.literals or [item for gate in self.gates for item in gate.inputs]
        return tuple({item.label: None for item in inputs if not isinstance(item, int)})

    @property
    def identity(self) -> Hashable:
        """A key that is equal for two spellings of one rule, at any strength and in any order."""
        if self.over_all_labels:
            return (self.kind, self.count)
        return tuple((frozenset(gate.inputs), gate.low, gate.high) for gate in self.condition)

    def __str__(self) -> str:
        """Format the rule as in a file, without the final period."""
        strength = "" if self.hard else f"{float(self.strength)!r}::"
        if self.kind == "broken":
            return f"{strength}broken({self.term})"
        members, arguments = list(map(str, self.literals)), []
        for argument_type in KINDS[self.kind].arguments:
            if argument_type == "count":
                arguments.append(str(self.count))
            elif argument_type == "label":
                arguments.append(members.pop(0))
            else:
                arguments.append("S" if self.over_all_labels else f"[{', '.join(members)}]")
        body = " :- all_labels(S)" if self.over_all_labels else ""
        return f"{strength}{self.kind}({', '.join(arguments)}){body}"


@dataclass(frozen=True)
class Leak:
    """An auxiliary label for "none of `members` is true" and, if there is a `head`, "it is"."""

    head: str | None
    members: tuple[str, ...]
    source: Source | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        members = f"[{', '.join(map(quote_name, self.members))}]"
        return (
            f"none_of({members})"
            if self.head is None
            else f"leak({quote_name(self.head)}, {members})"
        )

    @property
    def needs(self) -> tuple[Relation, ...]:
        """The hard relations without which the leak does not apply."""
        members = tuple(map(Literal, self.members))
        if self.head is None:
            return (Relation("exclusive", members),)
        return tuple(Relation("implies", (member, Literal(self.head))) for member in members)

    @property
    def target(self) -> Condition:
        """The condition that the leak's classifier is trained to predict."""
        negated = tuple(Literal(member, False) for member in self.members)
        inputs = negated if self.head is None else (Literal(self.head), *negated)
        return (Gate(inputs, len(inputs), len(inputs)),)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.members if self.head is None else (self.head, *self.members)


def find_needed_labels(rule: Relation) -> list[str]:
    """Find the labels of a rule that could violate it by being false."""
    if len(rule.gates) > 1:
        return list(rule.labels)
    root = rule.condition[-1]
    has_lower_bound, has_upper_bound = root.low > 0, root.high < len(root.inputs)
    return [
        item.label
        for gate in rule.condition
        for item in gate.inputs
        if isinstance(item, Literal) and (has_lower_bound if item.positive else has_upper_bound)
    ]


def get_input_name(subject: str | Leak) -> str:
    """Return the column name of a label or a leak in a table of scores."""
    return subject if isinstance(subject, str) else subject.name


def format_with_source(rule: Relation) -> str:
    """Format a rule with its file and line, for a message."""
    row = f" (from the table in {rule.table_row})" if rule.table_row else ""
    return f"{rule.source}: {rule}{row}" if rule.source else str(rule)
