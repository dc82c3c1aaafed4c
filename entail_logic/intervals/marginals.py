"""Lower and upper bounds on a circuit's marginals over a box of log-odds.

A box, and the bounds on it, have shape (2, rows, inputs): the lower ends, then the upper ends. A
marginal is monotone in each input while the others are fixed, so its extrema are at vertices.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import rustworkx
from numpy.typing import NDArray
from scipy.special import expit

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.intervals.decomposition import (
    NO_CUT,
    get_label_columns,
    split_blocks,
    split_components,
)
from entail_logic.logic.relations import Gate, Literal
from entail_logic.utils import progress
from entail_logic.weights.ops import FloatArray, IndexArray

MAX_ENUMERATED_INPUTS = 12
CHUNK_CELLS = 2**18
_CHUNK_ROWS = 1024
_TOLERANCE = 1e-9  # a bound this close to the extremum counts as exact
_TINY = 1e-300
# Rounding error allowed for in 1 - marginal. The outer bounds can scale it by a large total weight.
_MESSAGE_ROUNDING_ERROR = 1e-14
_OUTER_ROUNDING_ERROR = 1e-13
_MAX_REFINEMENT_ROUNDS = 6
_MAX_REFINEMENT_OPERATIONS = 3e7  # for one row: a few tenths of a second


class MarginalBounds(NamedTuple):
    """Bounds of shape (2, rows, inputs), and whether both bounds of each cell are attained."""

    bounds: FloatArray
    is_exact: NDArray[np.bool_]


def bound_marginals(evaluator: Evaluator, box: FloatArray, threads: int | None) -> MarginalBounds:
    """Bound the marginals over `box`. An input in no rule keeps its probability."""
    _, row_count, column_count = box.shape
    components = split_components(evaluator)
    bounds, is_exact = expit(box), np.ones((row_count, column_count), bool)
    cell_count = row_count * sum(len(each.get_columns(column_count)) for each in components)
    with progress.track_task("Bounding probabilities", cell_count) as advance:
        for component in components:
            for start in range(0, row_count, _CHUNK_ROWS):
                cells = slice(start, start + _CHUNK_ROWS), component.get_columns(column_count)
                chunk = box[:, *cells]
                bounds[:, *cells], is_exact[cells] = _bound_component(
                    component.evaluator, chunk, threads
                )
                advance(chunk[0].size)
    return MarginalBounds(bounds, is_exact)


def _bound_component(
    evaluator: Evaluator, box: FloatArray, threads: int | None, use_blocks: bool = True
) -> MarginalBounds:
    """Use the cheapest exact method that each row allows, and outer bounds otherwise."""
    is_exact = np.ones(box.shape[1:], bool)
    if closed_form := _find_closed_form(evaluator, box.shape[2], threads):
        return MarginalBounds(closed_form(box), is_exact)
    bounds = np.empty(box.shape)
    is_large = (box[0] < box[1]).sum(axis=1) > MAX_ENUMERATED_INPUTS
    bounds[:, ~is_large] = _enumerate_vertices(evaluator, box[:, ~is_large], threads)
    if is_large.any():
        method = _bound_blocks if use_blocks and split_blocks(evaluator) else _compute_outer_bounds
        bounds[:, is_large], is_exact[is_large] = method(evaluator, box[:, is_large], threads)
    return MarginalBounds(bounds, is_exact)


# Exact methods


def _find_closed_form(
    evaluator: Evaluator, column_count: int, threads: int | None
) -> Callable[[FloatArray], FloatArray] | None:
    """Return a function from any box to exact bounds, if the component's rules allow one."""
    logic = evaluator.logic
    label_columns = get_label_columns(logic)
    gates = []
    for rule in logic.relations:
        if len(rule.condition) > 1 or not label_columns.keys() >= set(rule.labels):
            return None
        gates.append(rule.condition[0])
    leaks = logic.active_leaks[: column_count - len(label_columns)]
    if not leaks and (polarities := _find_monotone_polarities(gates, label_columns)) is not None:
        return partial(_bound_monotone, evaluator, polarities, threads=threads)

    rule, gate = logic.relations[0], gates[0]
    is_exclusion = len(set(gates)) == 1 and gate.high == 1 and len(gate.inputs) == len(rule.labels)
    if is_exclusion and rule.hard and len(leaks) < 2 and all(leak.head is None for leak in leaks):
        polarities = np.ones(column_count, bool)
        for literal in _get_literals(gate):
            polarities[label_columns[literal.label]] = literal.positive
        return partial(_bound_exclusion, polarities, allows_none=gate.low <= 0 and not leaks)
    return None


def _get_literals(gate: Gate) -> list[Literal]:
    return [item for item in gate.inputs if isinstance(item, Literal)]


def _find_monotone_polarities(
    gates: list[Gate], label_columns: dict[str, int]
) -> NDArray[np.bool_] | None:
    """Find a polarity for each label that makes every rule an implication, if there is one.

    Under implications, hard or soft, each literal's marginal increases in every literal's odds.
    """
    # Node 2 * column + positive is a literal. An edge joins two negatively correlated literals.
    graph = rustworkx.PyGraph()
    graph.add_nodes_from(range(2 * len(label_columns)))
    graph.add_edges_from_no_data([(2 * i, 2 * i + 1) for i in label_columns.values()])
    for gate in gates:
        if len(gate.inputs) != 2 or (gate.low, gate.high) not in ((0, 1), (1, 2), (1, 1)):
            return None
        first, second = (2 * label_columns[i.label] + i.positive for i in _get_literals(gate))
        graph.add_edge(first, second, None)
    colors = rustworkx.two_color(graph)
    if colors is None:
        return None
    return np.array([colors[2 * column] == 1 for column in label_columns.values()])


def _bound_monotone(
    evaluator: Evaluator, polarities: NDArray[np.bool_], box: FloatArray, threads: int | None
) -> FloatArray:
    """Evaluate the two opposite vertices at which all literals are lowest, and highest."""
    vertices = np.where(polarities, box, box[::-1])
    marginals = [evaluator.compute_marginals(each, threads=threads).marginals for each in vertices]
    return np.sort(marginals, axis=0)


def _bound_exclusion(
    polarities: NDArray[np.bool_], box: FloatArray, allows_none: bool
) -> FloatArray:
    """A literal is least probable at its lower end, with the other literals at their upper ends."""
    low, high = np.where(polarities, box, -box[::-1])

    def sum_other_odds(log_odds: FloatArray) -> FloatArray:
        padded = np.pad(log_odds, ((0, 0), (1, 1)), constant_values=-np.inf)
        padded[:, 0] = 0 if allows_none else -np.inf
        prefix_sums = np.logaddexp.accumulate(padded, axis=1)[:, :-2]
        suffix_sums = np.logaddexp.accumulate(padded[:, ::-1], axis=1)[:, -3::-1]
        return np.logaddexp(prefix_sums, suffix_sums)

    logits = np.array([low - sum_other_odds(high), high - sum_other_odds(low)])
    return expit(np.where(polarities, logits, -logits[::-1]))


def _enumerate_vertices(evaluator: Evaluator, box: FloatArray, threads: int | None) -> FloatArray:
    """Evaluate all 2**k vertices of each row, where k counts its inputs of nonzero width."""
    low, high = box
    bounds = np.empty(box.shape)
    has_width = low < high
    dimensions = has_width.sum(axis=1)
    for dimension in np.unique(dimensions):
        rows = np.flatnonzero(dimensions == dimension)
        # Bit i of a vertex id selects the end of the row's i-th input of nonzero width.
        bit_indices = has_width[rows].cumsum(axis=1) - has_width[rows]
        bit_masks = np.where(has_width[rows], 1 << bit_indices, 0).astype(np.int16)
        vertex_ids = np.arange(2**dimension, dtype=np.int16)
        chunk_size = max(1, CHUNK_CELLS // (len(vertex_ids) * low.shape[1]))
        for start in range(0, len(rows), chunk_size):
            chunk = rows[start : start + chunk_size]
            # The shape is (inputs, rows, vertices), so the reductions read contiguous memory.
            is_high = (bit_masks[start : start + chunk_size].T[..., None] & vertex_ids) != 0
            points = np.where(is_high, high[chunk].T[..., None], low[chunk].T[..., None])
            log_odds = points.reshape(len(points), -1).T
            marginals = evaluator.compute_marginals(log_odds, threads=threads).marginals
            marginals = marginals.T.reshape(points.shape)
            bounds[:, chunk] = marginals.min(axis=2).T, marginals.max(axis=2).T
    return bounds


# Message passing on the block-cut tree
#
# The rest of the tree affects a block only by adding messages to the log-odds of its cut labels.
# Those messages depend on disjoint inputs, so their bounds form a box again and nothing is lost.


def _bound_blocks(evaluator: Evaluator, box: FloatArray, threads: int | None) -> MarginalBounds:
    """Round messages outward. Where rounding may matter, inward rounding must agree with it."""
    (bounds, is_exact), is_rounded = _pass_messages(evaluator, box, threads, round_outward=True)
    rows = is_rounded & is_exact.any(axis=1)
    if rows.any():
        inner, _ = _pass_messages(evaluator, box[:, rows], threads, round_outward=False)
        is_exact[rows] &= (np.abs(inner.bounds - bounds[:, rows]) <= _TOLERANCE).all(axis=0)
    return MarginalBounds(bounds, is_exact)


def _pass_messages(
    evaluator: Evaluator, box: FloatArray, threads: int | None, round_outward: bool
) -> tuple[MarginalBounds, NDArray[np.bool_]]:
    """Return the bounds, and the rows in which rounding a message near 0 or 1 may matter."""
    blocks, column_count = split_blocks(evaluator), box.shape[2]
    max_message = evaluator.get_dominant_log_odds(np.abs(box).max(axis=0))
    directions = np.array([[-1], [1]] if round_outward else [[1], [-1]])
    bounds, is_exact = expit(box), np.ones(box.shape[1:], bool)
    is_rounded = np.zeros(box.shape[1], bool)

    def to_message(marginals: FloatArray, is_attained: NDArray[np.bool_]) -> FloatArray:
        """Convert bounds on one label to log-odds, and flag the rows that lose accuracy."""
        is_exact[~is_attained] = False
        is_near_one = 1 - marginals[1] < _MESSAGE_ROUNDING_ERROR / _TOLERANCE
        is_rounded[(marginals[0] < _TINY) | is_near_one] = True
        true_weight = np.maximum(marginals + directions * _TINY, 0)
        false_weight = np.maximum(1 - marginals - directions * _MESSAGE_ROUNDING_ERROR, 0)
        with np.errstate(divide="ignore"):
            return np.log(true_weight) - np.log(false_weight)

    # Upward pass: each cut label accumulates the messages of its child blocks.
    accumulated, messages = box.copy(), {}
    for index, (component, cut) in reversed(list(enumerate(blocks))):
        if cut != NO_CUT:
            block_box = accumulated[..., component.get_columns(column_count)]
            block_box[..., cut] = 0
            result = _bound_component(component.evaluator, block_box, threads, use_blocks=False)
            message = to_message(result.bounds[..., cut], result.is_exact[:, cut])
            messages[index] = message.clip(-max_message, max_message)
            accumulated[..., component.columns[cut]] += messages[index]

    # Downward pass: a cut label has the log-odds of its marginal, minus the block's message.
    for index, (component, cut) in enumerate(blocks):
        columns = component.get_columns(column_count)
        block_box = accumulated[..., columns]
        if cut != NO_CUT:
            belief = to_message(bounds[..., columns[cut]], is_exact[:, columns[cut]])
            cavity = (belief - messages[index]).clip(-2 * max_message, 2 * max_message)
            block_box[..., cut] = np.sort(cavity, axis=0)
        result = _bound_component(component.evaluator, block_box, threads, use_blocks=False)
        is_new = np.arange(len(columns)) != cut
        bounds[..., columns[is_new]] = result.bounds[..., is_new]
        is_exact[:, columns[is_new]] &= result.is_exact[:, is_new]
    return MarginalBounds(bounds, is_exact), is_rounded


# Outer bounds, for a component of any structure
#
# The total weight of the label sets in which an input is true, or false, increases with the weight
# of every literal. So the vertices of minimum and maximum weight bound every marginal. The slope of
# logit P(l) in input j is P(j | l) - P(j | not l). Bounds on that slope identify the end of j at
# which P(l) is extreme, or else limit the error of choosing a point in between.


def _compute_outer_bounds(
    evaluator: Evaluator, box: FloatArray, threads: int | None
) -> MarginalBounds:
    low, high = box
    bounds = np.array(_bound_by_total_weight(evaluator, low, high, threads))
    column_count = box.shape[2]
    is_exact = np.zeros(bounds.shape, bool)
    if column_count * (evaluator.graph.size + 30 * column_count) <= _MAX_REFINEMENT_OPERATIONS:
        chunk_size = max(1, CHUNK_CELLS // (4 * column_count))
        for start in range(0, bounds.size, chunk_size):
            flat_indices = np.arange(start, min(start + chunk_size, bounds.size))
            ends, rows, columns = cells = np.unravel_index(flat_indices, bounds.shape)
            is_upper = ends == 1
            refined, is_exact[cells] = _refine_bounds(
                evaluator, low[rows], high[rows], columns, is_upper, threads
            )
            is_tighter = np.where(is_upper, refined < bounds[cells], refined > bounds[cells])
            bounds[cells] = np.where(is_tighter | is_exact[cells], refined, bounds[cells])
    return MarginalBounds(bounds, is_exact.all(axis=0))


def _bound_by_total_weight(
    evaluator: Evaluator, low: FloatArray, high: FloatArray, threads: int | None
) -> tuple[FloatArray, FloatArray]:
    # Giving weight 1 to each input's more probable value minimizes the total's range over the box.
    is_probable = evaluator.compute_marginals((low + high) / 2, threads=threads).marginals > 0.5
    lightest = evaluator.compute_marginals(np.where(is_probable, high, low), threads=threads)
    heaviest = evaluator.compute_marginals(np.where(is_probable, low, high), threads=threads)
    log_ratio = heaviest.log_total - lightest.log_total + (is_probable * (high - low)).sum(axis=1)
    with np.errstate(over="ignore"):
        total_ratio = np.exp(log_ratio)[:, None]

    def bound_below(lightest_marginals: FloatArray, heaviest_complements: FloatArray) -> FloatArray:
        min_weight = np.maximum(lightest_marginals - _OUTER_ROUNDING_ERROR, 0)
        max_complement = total_ratio * (np.maximum(heaviest_complements, 0) + _OUTER_ROUNDING_ERROR)
        return min_weight / (min_weight + max_complement)

    return (
        bound_below(lightest.marginals, 1 - heaviest.marginals),
        1 - bound_below(1 - lightest.marginals, heaviest.marginals),
    )


def _refine_bounds(
    evaluator: Evaluator,
    low: FloatArray,
    high: FloatArray,
    columns: IndexArray,
    is_upper: NDArray[np.bool_],
    threads: int | None,
) -> tuple[FloatArray, NDArray[np.bool_]]:
    """Return one bound for each row, on the input at `columns`, and whether it is exact.

    `low` and `high` are overwritten as inputs whose slope has a known sign are fixed at one end.
    """
    active = np.arange(len(low))
    targets = active, columns
    low[targets] = high[targets] = np.where(is_upper, high[targets], low[targets])
    evidence = evaluator.get_dominant_log_odds(np.maximum(-low, high))
    points = low.copy()
    total_errors, fixed_errors = np.zeros(len(low)), np.zeros(len(low))
    for _ in range(_MAX_REFINEMENT_ROUNDS):
        increase, decrease = _bound_slopes(
            evaluator, low[active], high[active], columns[active], evidence[active], threads
        )
        outward, inward = np.where(
            is_upper[active, None], (increase, decrease), (decrease, increase)
        )
        # From this point, neither end of an input moves the logit outward by more than `errors`.
        widths = high[active] - low[active]
        fractions = outward / np.maximum(outward + inward, _TINY)
        points[active] = low[active] + fractions * widths
        errors = fractions * inward * widths
        total_errors[active] = fixed_errors[active] + errors.sum(axis=1)
        is_fixed = (errors <= _TOLERANCE) & (widths > 0)
        fixed_errors[active] += (errors * is_fixed).sum(axis=1)
        low[active], high[active] = np.where(is_fixed, points[active], (low[active], high[active]))
        active = active[is_fixed.any(axis=1) & (low[active] < high[active]).any(axis=1)]
        if not len(active):
            break
    marginals = evaluator.compute_marginals(points, threads=threads).marginals[targets]
    is_exact = total_errors <= _TOLERANCE
    directions = np.where(is_upper, 1, -1)
    rounded = np.clip(marginals + directions * _OUTER_ROUNDING_ERROR, _TINY, 1 - 1e-16)
    widened = expit(np.log(rounded / (1 - rounded)) + directions * total_errors)
    return np.where(is_exact, marginals, widened), is_exact


def _bound_slopes(
    evaluator: Evaluator,
    low: FloatArray,
    high: FloatArray,
    columns: IndexArray,
    evidence: FloatArray,
    threads: int | None,
) -> tuple[FloatArray, FloatArray]:
    """Return the maximum rates at which the logit at `columns` increases and decreases."""
    targets = np.arange(len(low)), columns
    low[targets] = high[targets] = evidence
    min_if_true, max_if_true = _bound_by_total_weight(evaluator, low, high, threads)
    low[targets] = high[targets] = -evidence
    min_if_false, max_if_false = _bound_by_total_weight(evaluator, low, high, threads)
    return np.maximum(max_if_true - min_if_false, 0), np.maximum(max_if_false - min_if_true, 0)
