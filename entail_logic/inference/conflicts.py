"""Given labels that contradict hard rules. They override mined rules, but not the user's."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.compiler.sat import SatSolver
from entail_logic.compiler.satisfiability import format_citations
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Literal, Relation
from entail_logic.utils.errors import EntailError, format_row
from entail_logic.weights.ops import IndexArray


class GivenConflictError(EntailError):
    """A row's given labels violate the user's hard rules. `row` counts from 0."""

    def __init__(self, row: int, conflict: str, index: object = None) -> None:
        super().__init__(row, conflict, index)
        self.row, self.conflict, self.index = row, conflict, index

    def __str__(self) -> str:
        return f"{format_row(self.row, self.index)}: {self.conflict}"


def group_rows_by_active_rules(
    logic: Logic,
    signs: NDArray[np.int8] | sparse.csr_array,
    rows: IndexArray | Sequence[int],
    index: Any = None,
) -> list[tuple[Logic, IndexArray]]:
    """Group those of `rows` that contradict mined rules by the logic that remains for them.

    `signs` has shape (all rows, labels), as from `to_signs`. Each conflict removes its mined rule
    with the least support. `index` names the rows in a `GivenConflictError`.
    """
    if not len(rows):
        return []
    row_signs, groups = sparse.csr_array(signs[rows]), defaultdict(list)
    with SatSolver(logic.labels) as solver:
        resolver = _ConflictResolver(solver, logic)
        removed_by_literals: dict[tuple[int, ...], frozenset[int]] = {}
        for position, row in enumerate(map(int, rows)):
            cells = slice(row_signs.indptr[position], row_signs.indptr[position + 1])
            literals = tuple(((row_signs.indices[cells] + 1) * row_signs.data[cells]).tolist())
            if literals not in removed_by_literals:
                if conflict := resolver.describe_user_conflict(list(literals)):
                    raise GivenConflictError(row, conflict, None if index is None else index[row])
                removed_by_literals[literals] = resolver.find_overridden_rules(list(literals))
            if removed := removed_by_literals[literals]:
                groups[removed].append(row)
    return [(resolver.remove_rules(removed), np.array(each)) for removed, each in groups.items()]


class _ConflictResolver:
    """The hard rules in a SAT solver, each behind a selector. Given labels are SAT literals."""

    def __init__(self, solver: SatSolver, logic: Logic) -> None:
        self._solver, self._logic = solver, logic
        parts = [(rule, part) for rule in logic.relations if rule.hard for part in rule.parts]
        self._user_rules = {
            solver.encode_satisfied(part): rule for rule, part in parts if not rule.mined
        }
        self._mined_parts = {
            solver.encode_satisfied(part): (rule, part) for rule, part in parts if rule.mined
        }
        self._all_user_rules = solver.encode_conjunction(self._user_rules)
        self._all_mined_rules = solver.encode_conjunction(self._mined_parts)
        self._by_support = sorted(self._mined_parts, key=lambda s: self._mined_parts[s][0].support)

    def describe_user_conflict(self, literals: list[int]) -> str | None:
        """Describe a minimal conflict between the given labels and the user's rules, if any."""
        solver = self._solver
        if not self._user_rules or solver.is_satisfiable([self._all_user_rules, *literals]):
            return None
        selectors = solver.find_minimal_core(list(self._user_rules), literals)
        conflicting = (
            Literal(self._logic.labels[abs(literal) - 1], literal > 0)
            for literal in solver.find_minimal_core(literals, selectors)
        )
        labels = ", ".join(f'"{label}" = {positive:d}' for label, positive in conflicting)
        rules = list(dict.fromkeys(self._user_rules[selector] for selector in selectors))
        return (
            f"the given labels ({labels}) contradict these hard rules. Change the labels, or make "
            f"a rule soft by writing 0.9:: before it:{format_citations(rules)}"
        )

    def find_overridden_rules(self, literals: list[int]) -> frozenset[int]:
        """Find the selectors of the mined rules that the given labels override."""
        assumptions = [self._all_user_rules, *literals]
        if not self._mined_parts or self._solver.is_satisfiable(
            [self._all_mined_rules, *assumptions]
        ):
            return frozenset()
        kept = self._by_support.copy()
        while core := set(self._solver.find_minimal_core(kept, assumptions)):
            kept.remove(next(selector for selector in kept if selector in core))
        return frozenset(self._mined_parts).difference(kept)

    def remove_rules(self, selectors: frozenset[int]) -> Logic:
        """Return the logic without these parts of mined rules."""
        removed = [self._mined_parts[selector] for selector in selectors]
        changed_rules, removed_parts = {id(rule) for rule, _ in removed}, {p for _, p in removed}
        relations: list[Relation] = []
        for rule in self._logic.relations:
            if id(rule) in changed_rules:
                relations += [part for part in rule.parts if part not in removed_parts]
            else:
                relations.append(rule)
        return replace(self._logic, relations=tuple(relations), declared_labels=self._logic.labels)
