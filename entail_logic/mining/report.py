"""The summary of a mining run, and the notes and log messages that state it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from entail_logic.compiler.satisfiability import format_citations
from entail_logic.logic.relations import Relation
from entail_logic.utils.errors import format_count, format_names


class ExclusiveSetSearch(NamedTuple):
    """How the paper's method selected its exclusive sets."""

    min_support: int  # of each member
    max_set_count: int
    initial_support: int | None = None  # set if `min_support` was reached by doubling
    # Set if there were too many maximal sets, and a clique cover replaced them.
    cover_set_count: int = 0
    cover_pair_count: int = 0

    def __str__(self) -> str:
        if self.cover_set_count:
            return (
                f"At exclusion support {self.min_support} there are more than "
                f"{self.max_set_count:,} maximal exclusive sets. In their place stand "
                f"{self.cover_set_count:,} sets that exclude the same {self.cover_pair_count:,} "
                "pairs, without leaks."
            )
        text = f"Each member of an exclusive set has support {self.min_support} or more"
        if self.initial_support:
            text += (
                f", doubled from {self.initial_support} until there were at most "
                f"{self.max_set_count:,} maximal sets"
            )
        return f"{text}."


@dataclass(frozen=True)
class MiningReport:
    """What mining omitted, and why."""

    method: str
    row_count: int
    min_support: int
    implied_cell_count: int = 0  # labels that the user's implications added to the rows
    constant_labels: tuple[str, ...] = ()
    exclusive_set_search: ExclusiveSetSearch | None = None
    unreliable_pair_count: int = 0  # exception-free pairs whose peers have too many near misses
    rules_over_budget: int = 0
    leaks_over_budget: int = 0
    # Each omitted mined rule, with the user's rules that it conflicts with.
    conflicts: Mapping[Relation, list[Relation]] = field(default_factory=dict)

    def format_notes(self) -> list[str]:
        """Return the sentences on mining that head the rule file."""
        if self.method == "paper":
            notes = [
                f"Mined from {self.row_count:,} rows by the paper's method: "
                f"rules with no exception and support {self.min_support} or more."
            ]
        else:
            notes = [
                f"Mined from {self.row_count:,} rows: rules with no exception that should hold on "
                "new rows too."
            ]
        if self.unreliable_pair_count:
            notes.append(
                f"No hard rule was made of {format_count(self.unreliable_pair_count, 'pair')} of "
                "labels with no exception, as too many pairs like them have one."
            )
        if self.constant_labels:
            notes.append(
                f"No rule names the labels that never vary: {format_names(self.constant_labels)}."
            )
        if self.rules_over_budget:
            notes.append(
                f"Left out the {format_count(self.rules_over_budget, 'rule')} with the least "
                "support, to keep the file and its circuit small."
            )
        if self.leaks_over_budget:
            notes.append("Left out the leaks, to keep the circuit small.")
        if self.exclusive_set_search:
            notes.append(str(self.exclusive_set_search))
        return notes

    def format_messages(self) -> list[str]:
        """Return the notes, and the messages that are only logged."""
        messages = self.format_notes()
        if self.implied_cell_count:
            messages.append(
                f"Your implications added {format_count(self.implied_cell_count, 'label')} to the "
                "rows before mining."
            )
        messages += [
            f"Left out the mined rule {rule}, which conflicts with:{format_citations(user_rules)}"
            for rule, user_rules in self.conflicts.items()
        ]
        return messages
