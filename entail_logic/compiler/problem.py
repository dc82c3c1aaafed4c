"""Rules as hard constraints on numbered variables, and their connected groups."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import combinations
from typing import NamedTuple

import rustworkx

from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Condition, Literal

type Adjacency = dict[int, set[int]]

_MAX_PAIRWISE_SET_SIZE = 128  # a larger exclusive set stays one counting constraint
# A constraint on more variables needs only a running count, not their joint assignment. It gets
# a vertex of its own, a *hub*, instead of edges between all its variables.
_MAX_CLIQUE_SIZE = 4


class NumberedGate(NamedTuple):
    """A gate. Literals are signed variables from 1, and `gates` are indices of earlier gates."""

    literals: tuple[int, ...]
    gates: tuple[int, ...]
    low: int
    high: int


class Constraint(NamedTuple):
    """The last of `gates` holds; or, with an `indicator` literal, it is equivalent to that."""

    gates: tuple[NumberedGate, ...]
    indicator: int = 0

    @property
    def variables(self) -> list[int]:
        """The variables that the gates read, which excludes the indicator."""
        return sorted({abs(literal) for gate in self.gates for literal in gate.literals})

    @property
    def count_key(self) -> Hashable:
        """Equal for constraints that differ only in their bounds and indicators."""
        return self.gates[:-1], self.gates[-1].literals, self.gates[-1].gates


class Problem(NamedTuple):
    """Everything that determines a circuit's structure. Variables are ordered as in `Graph`."""

    label_count: int
    variable_count: int
    constraints: tuple[Constraint, ...]
    conflicts: tuple[tuple[int, int], ...]  # pairs of literals that are never both true

    @property
    def allows_no_label(self) -> bool:
        """Whether the empty label set is valid, which proves satisfiability."""
        return all(max(pair) > 0 for pair in self.conflicts) and all(
            constraint.indicator or _is_true_with_no_label(constraint.gates)
            for constraint in self.constraints
        )


class Group(NamedTuple):
    """Connected constraints. Vertices above the problem's variables are hubs with no variable."""

    neighbours: Adjacency
    conflicts: list[tuple[int, int]]
    constraints: list[tuple[Constraint, list[int]]]  # each with the vertices that can apply it


def build_problem(logic: Logic) -> Problem:
    """Number the variables, and convert every rule and leak to constraints."""
    variables = {label: index for index, label in enumerate(logic.labels, 1)}
    variable_count = len(variables)
    constraints: dict[Constraint, None] = {}
    conflicts: set[tuple[int, int]] = set()
    for leak in logic.active_leaks:
        if leak.head is not None:
            variable_count += 1
            constraints[Constraint(_number_gates(leak.target, variables), variable_count)] = None
    for rule in (part for relation in logic.relations for part in relation.parts):
        gates = _number_gates(rule.condition, variables)
        if not rule.hard:
            variable_count += 1
            constraints[Constraint(gates, -variable_count)] = None
            continue
        for conjunct in _split_conjuncts(gates):
            literals, inner_gates, low, high = conjunct[-1]
            is_flat_set = not inner_gates and len(set(map(abs, literals))) == len(literals)
            if (low, high) == (1, 2) and len(literals) == 2 and not inner_gates:
                literals, low, high = tuple(-literal for literal in literals), 0, 1
            # Overlapping exclusive sets share most of their pairs.
            if high == 1 and is_flat_set and 1 < len(literals) <= _MAX_PAIRWISE_SET_SIZE:
                conflicts.update(combinations(sorted(literals, key=abs), 2))
                if low <= 0:
                    continue
            constraint = Constraint(conjunct)
            if constraint.variables or not _is_true_with_no_label(conjunct):
                constraints[constraint] = None
    return Problem(len(variables), variable_count, tuple(constraints), tuple(sorted(conflicts)))


def split_groups(problem: Problem) -> list[Group]:
    """The connected components, in the order of their lowest variables."""
    neighbours: Adjacency = {}
    for pair in problem.conflicts:
        add_clique(neighbours, map(abs, pair))
    constraint_vertices, last_vertex = [], problem.variable_count
    for constraint in problem.constraints:
        variables, indicator = constraint.variables, abs(constraint.indicator)
        if len(variables) <= _MAX_CLIQUE_SIZE and (variables or indicator):
            constraint_vertices.append([*variables, indicator] if indicator else variables)
            add_clique(neighbours, constraint_vertices[-1])
        else:
            if not indicator:
                last_vertex += 1
            hub = indicator or last_vertex
            constraint_vertices.append([hub])
            neighbours[hub] = set(variables)
            for variable in variables:
                neighbours.setdefault(variable, set()).add(hub)

    graph: rustworkx.PyGraph[None, None] = rustworkx.PyGraph()
    graph.add_nodes_from([None] * (last_vertex + 1))
    graph.add_edges_from_no_data([(a, b) for a in neighbours for b in neighbours[a] if a < b])
    groups, vertex_groups = [], {}
    for component in sorted(map(sorted, rustworkx.connected_components(graph))):
        if component[0] in neighbours:
            groups.append(Group({vertex: neighbours[vertex] for vertex in component}, [], []))
            vertex_groups.update(dict.fromkeys(component, groups[-1]))
    for pair in problem.conflicts:
        vertex_groups[abs(pair[0])].conflicts.append(pair)
    for constraint, vertices in zip(problem.constraints, constraint_vertices, strict=True):
        vertex_groups[vertices[0]].constraints.append((constraint, vertices))
    return groups


def add_clique(neighbours: Adjacency, clique: Iterable[int]) -> None:
    members = set(clique)
    for vertex in members:
        neighbours.setdefault(vertex, set()).update(members - {vertex})


def _number_gates(condition: Condition, variables: dict[str, int]) -> tuple[NumberedGate, ...]:
    return tuple(
        NumberedGate(
            tuple(
                variables[item.label] if item.positive else -variables[item.label]
                for item in gate.inputs
                if isinstance(item, Literal)
            ),
            tuple(item for item in gate.inputs if not isinstance(item, Literal)),
            gate.low,
            gate.high,
        )
        for gate in condition
    )


def _is_true_with_no_label(gates: tuple[NumberedGate, ...]) -> bool:
    results: list[bool] = []
    for gate in gates:
        true_count = sum(literal < 0 for literal in gate.literals)
        true_count += sum(results[index] for index in gate.gates)
        results.append(gate.low <= true_count <= gate.high)
    return results[-1]


def _split_conjuncts(gates: tuple[NumberedGate, ...]) -> Iterator[tuple[NumberedGate, ...]]:
    """Split "all of these" and "none of these" into conditions that each name few labels."""
    stack, visited = [(len(gates) - 1, True)], set()
    while stack:
        index, must_hold = stack.pop()
        if (index, must_hold) in visited:
            continue
        visited.add((index, must_hold))
        gate = gates[index]
        input_count = len(gate.literals) + len(gate.gates)
        low, high = max(gate.low, 0), min(gate.high, input_count)
        if not must_hold and low <= high and (low == 0) != (high == input_count):
            # The complement of a one-sided range is a range.
            low, high = (high + 1, input_count) if low == 0 else (0, low - 1)
            must_hold = True
        if must_hold and gate.gates and low == high and low in (0, input_count):
            input_value = low == input_count
            stack += [(inner_index, input_value) for inner_index in gate.gates]
            for literal in gate.literals:
                yield (NumberedGate((literal,), (), int(input_value), int(input_value)),)
        else:
            conjunct = _extract_subcircuit(gates, index)
            conjunct[-1] = conjunct[-1]._replace(low=low, high=high)
            if not must_hold:
                conjunct.append(NumberedGate((), (len(conjunct) - 1,), 0, 0))
            yield tuple(conjunct)


def _extract_subcircuit(gates: tuple[NumberedGate, ...], root: int) -> list[NumberedGate]:
    """The gates that `gates[root]` depends on, renumbered."""
    reachable, stack = {root}, [root]
    while stack:
        new_gates = set(gates[stack.pop()].gates) - reachable
        reachable |= new_gates
        stack += new_gates
    new_indices = {old: new for new, old in enumerate(sorted(reachable))}
    return [
        gates[index]._replace(gates=tuple(new_indices[inner] for inner in gates[index].gates))
        for index in new_indices
    ]
