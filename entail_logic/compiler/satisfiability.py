"""What the hard rules imply together: contradictions, forced labels and redundant rules."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from entail_logic.compiler.sat import SatSolver
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Literal, Relation, format_with_source
from entail_logic.utils import progress
from entail_logic.utils.errors import EntailError

_TIMEOUT_SECONDS = 30  # for the queries that run once for each label or rule
_MAX_SMALLEST_CORE_SEARCHES = 10  # later forced labels get any minimal set of causes
_MAX_CITATIONS = 25


@dataclass
class Consequences:
    """Findings, each with the rules that cause it. `complete` is False if a search was cut off."""

    contradiction: list[Relation] = field(default_factory=list)
    forced: dict[Literal, list[Relation]] = field(default_factory=dict)
    redundant: list[tuple[Relation, list[Relation]]] = field(default_factory=list)
    complete: bool = True


class HardRules:
    """The hard rules in a solver, with selectors for each rule, each source line and all rules."""

    def __init__(self, solver: SatSolver, relations: Sequence[Relation]) -> None:
        self.solver = solver
        self.rules = {solver.encode_satisfied(rule): rule for rule in relations if rule.hard}
        selectors_by_line = defaultdict(list)
        for selector, rule in self.rules.items():
            selectors_by_line[rule.source or selector].append(selector)
        self._line_selectors = {
            selectors[0] if len(selectors) == 1 else solver.encode_conjunction(selectors): selectors
            for selectors in selectors_by_line.values()
        }
        self.everything = solver.encode_conjunction(self.rules)

    def find_refuting_rules(self, assumptions: list[int], search: bool = True) -> list[Relation]:
        """Rules that refute `assumptions`, or []. With `search`, they span the fewest lines."""
        find_core = self.solver.find_smallest_core if search else self.solver.find_minimal_core
        lines = find_core(list(self._line_selectors), assumptions)
        selectors = [selector for line in lines for selector in self._line_selectors[line]]
        core = self.solver.find_minimal_core(selectors, assumptions)
        return [self.rules[selector] for selector in core]


def validate_satisfiable(logic: Logic) -> None:
    """Raise an error that cites a smallest set of lines, if the hard rules are unsatisfiable."""
    with SatSolver(logic.labels) as solver:
        if contradiction := HardRules(solver, logic.relations).find_refuting_rules([]):
            raise EntailError(format_contradiction(contradiction))


def format_contradiction(rules: Sequence[Relation]) -> str:
    if len(rules) == 1:
        return f"{format_with_source(rules[0])} can never hold. Change or delete it."
    return (
        "These rules contradict each other. Delete one, or make one soft by writing 0.9:: "
        f"before it:{format_citations(rules)}"
    )


def format_citations(rules: Sequence[Relation]) -> str:
    """One indented line for each rule, each preceded by a line break."""
    lines = [format_with_source(rule) for rule in rules[:_MAX_CITATIONS]]
    if len(rules) > _MAX_CITATIONS:
        lines.append(f"and {len(rules) - _MAX_CITATIONS:,} more")
    return "".join(f"\n  {line}" for line in lines)


def find_consequences(logic: Logic) -> Consequences:
    """Find a contradiction or, if there is none, the forced labels and the redundant rules."""
    result = Consequences()
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with SatSolver(logic.labels) as solver:
        hard_rules = HardRules(solver, logic.relations)
        result.contradiction = hard_rules.find_refuting_rules([])
        if result.contradiction:
            return result
        for index, literal in enumerate(solver.find_backbone([hard_rules.everything])):
            result.forced[literal] = []
            if time.monotonic() < deadline:
                search = index < _MAX_SMALLEST_CORE_SEARCHES
                result.forced[literal] = hard_rules.find_refuting_rules(
                    [-solver.get_variable(literal)], search
                )
        for rule, causes in _iterate_redundancy_causes(logic, hard_rules, logic.relations):
            if time.monotonic() > deadline:
                result.complete = False
                break
            if causes is not None:
                result.redundant.insert(0, (rule, causes))
        result.complete &= not solver.exceeded_budget
    return result


def remove_redundant_rules(
    rules: Sequence[Relation], given: Sequence[Relation], labels: tuple[str, ...]
) -> list[Relation]:
    """Remove the `rules` that follow from the others and from `given`, later ones first."""
    if not rules:
        return []
    logic = Logic((*given, *rules), labels)
    with SatSolver(labels) as solver:
        hard_rules = HardRules(solver, logic.relations)
        if not solver.is_satisfiable([hard_rules.everything]):  # every rule would be redundant
            return list(rules)
        results = _iterate_redundancy_causes(logic, hard_rules, rules)
        redundant_ids = {id(rule) for rule, causes in results if causes is not None}
    return [rule for rule in rules if id(rule) not in redundant_ids]


def _iterate_redundancy_causes(
    logic: Logic, hard_rules: HardRules, candidates: Sequence[Relation]
) -> Iterator[tuple[Relation, list[Relation] | None]]:
    """Yield each candidate with the hard rules that imply it, or with None if none do.

    `candidates` is a suffix of `logic.relations`. They are tested from last to first, each without
    the redundant ones found before, so all redundant rules can be deleted together.
    """
    solver, selectors = hard_rules.solver, list(hard_rules.rules)
    leak_rules = {rule for leak in logic.active_leaks for rule in leak.needs}
    prefix_selectors = [solver.encode_conjunction([])]  # item n selects the first n rules
    for selector in selectors:
        prefix_selectors.append(solver.encode_conjunction([prefix_selectors[-1], selector]))
    kept_selectors: list[int] = []
    all_kept = solver.encode_conjunction([])
    queries = [(rule, len(selectors)) for rule in reversed(candidates) if not rule.hard]
    hard_candidates = (rule for rule in reversed(candidates) if rule.hard)
    queries += zip(hard_candidates, reversed(range(len(selectors))), strict=False)
    with progress.track_task("Looking for redundant rules", len(queries)) as advance:
        for rule, index in queries:
            causes = None
            if not (rule in leak_rules and rule.mined):
                violated = solver.encode_violated(rule)
                if not solver.is_satisfiable([violated, prefix_selectors[index], all_kept]):
                    others = [*selectors[:index], *kept_selectors]
                    core = solver.find_minimal_core(others, [violated])
                    causes = [hard_rules.rules[selector] for selector in core]
                solver.disable_selector(violated)
            if causes is not None and rule in leak_rules and rule not in causes:
                causes = None
            if causes is None and rule.hard:
                kept_selectors.append(selectors[index])
                all_kept = solver.encode_conjunction([all_kept, selectors[index]])
            advance(1)
            yield rule, causes
