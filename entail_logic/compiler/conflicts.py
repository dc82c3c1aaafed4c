"""Top-down compilation of conflicts: pairs of literals that are never both true.

Implications and exclusions are all of this kind. Conjoining them bottom-up builds nodes for
assignments that rules higher up forbid, and on dense rules those far outnumber the rest. Top-down,
earlier decisions matter only through the literals that they force below a vtree node: its *state*,
with two bits for each variable from left to right, for true and for false.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from entail_logic.compiler.graph import FIRST_VARIABLE, ONE, ZERO, NodeTable
from entail_logic.compiler.vtree import Vtree
from entail_logic.utils.worker import WorkerSizeLimitError

_INFEASIBLE = -1
_TRUE_BIT, _FALSE_BIT = 1, 2
_MAX_DEFERRED_STATES = 2_000  # a left subtree with at most these gives factors worth deferring


class StateTable(NamedTuple):
    """The states of one vtree node, and their transitions.

    There are two branches, one for each value of the node's first variable, if that variable
    affects the right child; otherwise there is one. A branch holds two items for each state: the
    indices of the left and the right child's states, or -1 twice. A leaf has only `leaf_states`.
    """

    node: int
    state_count: int
    branches: list[Sequence[int]]
    leaf_states: list[int]

    @property
    def element_count(self) -> int:
        """The number of SDD elements for these states."""
        return sum(len(branch) - branch.count(_INFEASIBLE) for branch in self.branches) // 2


def build_state_tables(
    vtree: Vtree, root: int, conflicts: Iterable[tuple[int, int]], max_size: float
) -> list[StateTable]:
    """Collect `iterate_state_tables`, or raise if the tables exceed `max_size` elements."""
    tables, size = [], 0
    for table in iterate_state_tables(vtree, root, conflicts):
        tables.append(table)
        size += table.element_count
        if size > max_size:
            raise WorkerSizeLimitError("the circuit would be too large")
    return tables


def iterate_state_tables(
    vtree: Vtree, root: int, conflicts: Iterable[tuple[int, int]]
) -> Iterator[StateTable]:
    """Yield the table of each node below `root`, parents first. The root's only state is 0."""
    variables = vtree.list_variables(root)
    forced_states = _compute_forced_states(variables, conflicts)
    stack = [(root, 0, [0])]
    while stack:
        index, start, states = stack.pop()
        node, variable = vtree.nodes[index], variables[start]
        if isinstance(node, int):
            forced = 0 if variable in forced_states else _FALSE_BIT
            forced |= 0 if -variable in forced_states else _TRUE_BIT
            yield StateTable(index, len(states), [], [state | forced for state in states])
            continue
        left_bits = 2 * vtree.sizes[node[0]]
        node_mask, left_mask = (1 << 2 * vtree.sizes[index]) - 1, (1 << left_bits) - 1
        choices = [forced_states[each] for each in (variable, -variable) if each in forced_states]
        if not any((forced & node_mask) >> left_bits for forced in choices):
            choices = [0]
        lefts: dict[int, int] = {}  # the index of each of the left child's states
        rights: dict[int, int] = {}
        branches: list[Sequence[int]] = []
        for forced in choices:
            branch = array("i")
            opposite_bit = ~forced & (_TRUE_BIT | _FALSE_BIT) if forced else 0
            forced_left, forced_right = forced & left_mask, (forced & node_mask) >> left_bits
            for state in states:
                if state & opposite_bit:
                    branch.extend((_INFEASIBLE, _INFEASIBLE))
                else:
                    branch.append(lefts.setdefault(state & left_mask | forced_left, len(lefts)))
                    branch.append(rights.setdefault(state >> left_bits | forced_right, len(rights)))
            branches.append(branch)
        stack += [(node[1], start + left_bits // 2, list(rights)), (node[0], start, list(lefts))]
        yield StateTable(index, len(states), branches, [])


def flatten_state_tables(vtree: Vtree, tables: list[StateTable], nodes: NodeTable) -> int:
    """Add the graph nodes for `tables`, which are consumed, and return the root.

    Many states differ only by a factor, such as the weight of a parent that is known to be true.
    So a state's value is a deferred product and one node, and a factor is multiplied in only at a
    decision whose branches do not share it. That halves a large graph.
    """
    results: dict[int, tuple[_DeferredProducts, list[tuple[int, int]]]] = {}
    while tables:
        table = tables.pop()
        node = vtree.nodes[table.node]
        if isinstance(node, int):
            weight = FIRST_VARIABLE + node - 1
            free = nodes.add_node(weight, ONE, ONE) if 0 in table.leaf_states else ZERO
            values = [(0, (free, weight, ONE, ZERO)[state]) for state in table.leaf_states]
            results[table.node] = _DeferredProducts(nodes), values
            continue
        (left_products, primes), (products, subs) = map(results.pop, node)
        translated = {each: products.encode(left_products.decode(each)) for each in dict(primes)}
        primes = [(translated[product], rest) for product, rest in primes]
        if len(primes) <= _MAX_DEFERRED_STATES:
            primes = [(product | products.encode([rest]), ONE) for product, rest in primes]
        # The branch where the variable is false comes first, as it often has no factor.
        branches = [zip(each[::2], each[1::2], strict=True) for each in reversed(table.branches)]
        values = []
        for elements in zip(*branches, strict=True):
            terms, common_factors, total = [], -1, ZERO
            for prime, sub in elements:
                if prime != _INFEASIBLE:
                    (left_factors, left), (right_factors, right) = primes[prime], subs[sub]
                    terms.append((left_factors | right_factors, left, right))
                    common_factors &= left_factors | right_factors
            for factors, left, right in terms:
                if factors != common_factors:
                    left = products.multiply(factors ^ common_factors, left)
                total = nodes.add_node(left, right, total)
            values.append((common_factors if terms else 0, total))
        results[table.node] = products, values
    products, (value,) = results[table.node]
    return products.multiply(*value)


def iterate_set_bits(bits: int) -> Iterator[int]:
    """The positions of an integer's set bits, lowest first."""
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


class _DeferredProducts:
    """Products of graph nodes as bit sets. Each right spine of the vtree numbers its own bits."""

    def __init__(self, nodes: NodeTable) -> None:
        self._nodes = nodes
        self._factors: list[int] = []
        self._factor_bits: dict[int, int] = {}
        self._product_nodes = {0: ONE}

    def encode(self, factors: Iterable[int]) -> int:
        product = 0
        for factor in factors:
            if factor != ONE:
                if factor not in self._factor_bits:
                    self._factor_bits[factor] = len(self._factors)
                    self._factors.append(factor)
                product |= 1 << self._factor_bits[factor]
        return product

    def decode(self, product: int) -> list[int]:
        return [self._factors[bit] for bit in iterate_set_bits(product)]

    def multiply(self, product: int, node: int) -> int:
        """The graph node for `product` times `node`. Products share their common prefixes."""
        if product not in self._product_nodes:
            bit = product.bit_length() - 1
            self._product_nodes[product] = self.multiply(product ^ 1 << bit, self._factors[bit])
        return self._nodes.add_node(self._product_nodes[product], node, ZERO)


def _compute_forced_states(
    variables: list[int], conflicts: Iterable[tuple[int, int]]
) -> dict[int, int]:
    """The state that each satisfiable literal forces, from its own variable on.

    Directional resolution, from right to left, passes each variable's conflicts on to earlier
    variables, so that no decision needs backtracking.
    """
    offsets = {sign * each: 2 * index for index, each in enumerate(variables) for sign in (1, -1)}
    earlier_conflicts: dict[int, set[int]] = {literal: set() for literal in offsets}
    states = {literal: _TRUE_BIT if literal > 0 else _FALSE_BIT for literal in offsets}
    unsatisfiable = set()

    def add_conflict(first: int, second: int) -> None:
        if first == second:
            unsatisfiable.add(first)
        elif offsets[first] < offsets[second]:
            earlier_conflicts[second].add(first)
        elif first != -second:
            earlier_conflicts[first].add(second)

    for pair in conflicts:
        add_conflict(*pair)
    for variable in reversed(variables):
        for literal in (variable, -variable):
            if -literal in unsatisfiable:
                unsatisfiable.update(earlier_conflicts[literal])
            for earlier in earlier_conflicts[literal]:
                states[earlier] |= states[-literal] << (offsets[literal] - offsets[earlier])
        for first in earlier_conflicts[variable]:
            for second in earlier_conflicts[-variable]:
                add_conflict(first, second)
    return {literal: state for literal, state in states.items() if literal not in unsatisfiable}
