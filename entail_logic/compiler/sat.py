"""Rules as clauses for a SAT solver. A rule applies when its *selector* variable is true."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count

from pysat.card import CardEnc, EncType
from pysat.examples.hitman import Hitman
from pysat.solvers import Solver

from entail_logic.logic.relations import Literal, Relation

_MAX_CONFLICTS = 50_000  # for one query; rules from real data need a handful
_MAX_HITTING_SET_ROUNDS = 60
_MAX_SEQUENTIAL_COUNTER_SIZE = 100_000  # a larger count is encoded as a cardinality network


class SatSolver:
    """Answers whether rules can hold together. Use it in a `with` block.

    Labels are the variables 1 to n. An assumption is a selector or a signed label variable.
    """

    def __init__(self, labels: Iterable[str]) -> None:
        self._new_variables = count(1)
        self.variables = {label: next(self._new_variables) for label in labels}
        self._solver = Solver(name="minisat22")
        self._gate_ids = count(1)
        # By input variable: the ids of its gates, negated where it is a negative input.
        self._occurrences: dict[int, list[int]] = defaultdict(list)
        self.exceeded_budget = False  # a query passed _MAX_CONFLICTS and counted as satisfiable

    def __enter__(self) -> SatSolver:
        return self

    def __exit__(self, *_: object) -> None:
        self._solver.delete()

    def encode_satisfied(self, rule: Relation) -> int:
        """Return a selector that makes the rule hold."""
        selector = next(self._new_variables)
        self._encode_in_range(selector, *self._encode_inner_gates(rule))
        return selector

    def encode_violated(self, rule: Relation) -> int:
        """Return a selector that makes the rule fail."""
        selector = next(self._new_variables)
        self._encode_out_of_range(selector, *self._encode_inner_gates(rule))
        return selector

    def encode_conjunction(self, selectors: Iterable[int]) -> int:
        """Return a selector that implies all of `selectors`."""
        conjunction = next(self._new_variables)
        for selector in selectors:
            self._solver.add_clause([-conjunction, selector])
        return conjunction

    def disable_selector(self, selector: int) -> None:
        """Make a selector false in all later queries."""
        self._solver.add_clause([-selector])

    def get_variable(self, literal: Literal) -> int:
        """The signed variable of a literal."""
        return self.variables[literal.label] * (1 if literal.positive else -1)

    def is_satisfiable(self, assumptions: Sequence[int]) -> bool:
        self._solver.conf_budget(_MAX_CONFLICTS)
        answer = self._solver.solve_limited(assumptions)
        self.exceeded_budget |= answer is None
        return answer is not False

    def find_backbone(self, assumptions: list[int]) -> list[Literal]:
        """The backbone: the label literals that hold in every model, if there is a model."""
        if not self.is_satisfiable(assumptions) or not self._solver.get_status():
            return []
        labels = list(self.variables)
        model = self._solver.get_model()[: len(labels)]
        # Labels that are inputs of the same gates are interchangeable, so one query decides all.
        assumed_variables = set(map(abs, assumptions))
        classes = defaultdict(list)
        for literal in model:
            variable = abs(literal)
            key = variable if variable in assumed_variables else tuple(self._occurrences[variable])
            classes[key].append(literal)
        candidates = {members[0]: members for members in classes.values()}
        undecided, backbone = set(candidates), []
        while undecided and not self.exceeded_budget:
            literal = undecided.pop()
            self._solver.set_phases([-other for other in undecided])
            if not self.is_satisfiable([*assumptions, -literal]):
                backbone += candidates[literal]
            elif self._solver.get_status():
                undecided.intersection_update(self._solver.get_model()[: len(labels)])
        backbone.sort(key=abs)
        return [Literal(labels[abs(literal) - 1], literal > 0) for literal in backbone]

    def find_minimal_core(self, selectors: Sequence[int], assumptions: list[int]) -> list[int]:
        """An unsatisfiable subset of `selectors` from which none can be removed, or else []."""
        necessary: list[int] = []
        untested = self._find_core(selectors, assumptions) or []
        while untested:
            selector = untested.pop()
            if (core := self._find_core(untested, [*assumptions, *necessary])) is None:
                necessary.append(selector)
            else:
                untested = core
        return sorted(necessary)

    def find_smallest_core(self, selectors: Sequence[int], assumptions: list[int]) -> list[int]:
        """Like `find_minimal_core`, with as few selectors as a bounded search can find.

        Every core intersects every correction set. So a minimum hitting set of the correction
        sets found so far is either a core, or leads to another correction set.
        """
        best_core = self.find_minimal_core(selectors, assumptions)
        with Hitman(htype="sorted") as enumerator:
            hitting_set: list[int] = []
            for _ in range(_MAX_HITTING_SET_ROUNDS):
                if len(hitting_set) >= len(best_core) or self.exceeded_budget:
                    break
                if not self.is_satisfiable([*assumptions, *hitting_set]):
                    return sorted(hitting_set)
                correction_set: set[int] = set()
                remaining = list(selectors)
                while core := self._find_core(remaining, assumptions):
                    correction_set.add(max(set(core).difference(hitting_set)))
                    remaining = [each for each in remaining if each not in correction_set]
                enumerator.hit(sorted(correction_set))
                hitting_set = enumerator.get() or best_core
        return best_core

    def _find_core(self, selectors: Sequence[int], assumptions: list[int]) -> list[int] | None:
        if self.is_satisfiable([*assumptions, *selectors]):
            return None
        return sorted(set(self._solver.get_core() or ()).intersection(selectors))

    def _encode_inner_gates(self, rule: Relation) -> tuple[list[int], int, int]:
        """Define an output for each gate but the last. Return the last gate's inputs and range."""
        outputs: list[int] = []
        for gate in rule.condition:
            gate_id, inputs = next(self._gate_ids), []
            for item in gate.inputs:
                literal = self.get_variable(item) if isinstance(item, Literal) else outputs[item]
                self._occurrences[abs(literal)].append(gate_id if literal > 0 else -gate_id)
                inputs.append(literal)
            if len(outputs) < len(rule.condition) - 1:
                outputs.append(next(self._new_variables))
                self._encode_in_range(outputs[-1], inputs, gate.low, gate.high)
                self._encode_out_of_range(-outputs[-1], inputs, gate.low, gate.high)
        return inputs, gate.low, gate.high

    def _encode_in_range(self, selector: int, inputs: list[int], low: int, high: int) -> None:
        self._encode_at_most(selector, inputs, high)
        self._encode_at_most(selector, [-literal for literal in inputs], len(inputs) - low)

    def _encode_out_of_range(self, selector: int, inputs: list[int], low: int, high: int) -> None:
        below, above = next(self._new_variables), next(self._new_variables)
        self._solver.add_clause([-selector, below, above])
        self._encode_in_range(below, inputs, 0, low - 1)
        self._encode_in_range(above, inputs, high + 1, len(inputs))

    def _encode_at_most(self, selector: int, inputs: list[int], max_count: int) -> None:
        clauses: list[list[int]]
        if max_count >= len(inputs):
            return
        if max_count < 0:
            clauses = [[]]
        elif max_count == 0:
            clauses = [[-literal] for literal in inputs]
        elif max_count == len(inputs) - 1:
            clauses = [[-literal for literal in inputs]]
        else:
            is_small = max_count * (len(inputs) - max_count) < _MAX_SEQUENTIAL_COUNTER_SIZE
            encoding = EncType.seqcounter if is_small else EncType.cardnetwrk
            top_id = next(self._new_variables)
            formula = CardEnc.atmost(inputs, max_count, top_id=top_id, encoding=encoding)
            self._new_variables = count(max(formula.nv + 1, next(self._new_variables)))
            clauses = formula.clauses
        for clause in clauses:
            self._solver.add_clause([-selector, *clause])
