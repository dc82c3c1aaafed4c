"""Bounds on the pipeline's results when each score is only known to lie in an interval."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.data.alignment import align_rows, validate_row_ids
from entail_logic.data.batches import Batch
from entail_logic.data.columns import Columns
from entail_logic.data.given import read_given_matrix, to_signs
from entail_logic.intervals.decisions import decide_by_marginal, decide_by_sequence
from entail_logic.intervals.decomposition import find_label_components, get_label_columns
from entail_logic.intervals.ops import IntervalOps, IntervalPasses, build_log_odds_box
from entail_logic.logic.model import Logic
from entail_logic.utils.errors import EntailError
from entail_logic.weights.ops import FloatArray

if TYPE_CHECKING:  # `inference` is the layer above, and passes these objects in
    from entail_logic.inference.circuit_engine import CircuitEngine
    from entail_logic.inference.pipeline import Pipeline
    from entail_logic.inference.projection_engine import ProjectionEngine
    from entail_logic.inference.stages import CircuitStages

_ROUNDING_ERROR = 1e-11
_PROJECTION_ERROR = 1e-5  # exceeds the tolerance of the iterative projection


@dataclass(frozen=True, eq=False)
class Intervals:
    """The result of `Circuit.correct_intervals`. Each table has the form of the input.

    Both tables of decisions hold 1, 0, or -1 for undecided, and are computed on first use. Some
    label set that breaks no hard rule agrees with all of a row's decisions.

    Attributes
    ----------
    lower, upper : table or ndarray of shape (n_rows, n_labels)
        Bounds that contain the result of `correct` for all scores within the intervals.
    exact : table or ndarray of bool of shape (n_rows, n_labels)
        Whether both bounds are known to be attained.
    """

    lower: Any
    upper: Any
    exact: Any
    _decide_by_marginal: Callable[[], Any] = field(repr=False)
    _decide_by_sequence: Callable[[], Any] = field(repr=False)

    @cached_property
    def by_marginal(self) -> Any:
        """Decided where both bounds lie on one side of 0.5, unless that breaks a hard rule."""
        return self._decide_by_marginal()

    @cached_property
    def by_sequence(self) -> Any:
        """Decided where one label set beats, for all scores in range, every set that differs."""
        return self._decide_by_sequence()


class _GroupBounds(NamedTuple):
    """The bounds for the rows of one engine, and the functions that decide those rows."""

    bounds: FloatArray
    is_exact: NDArray[np.bool_]
    decide_by_marginal: Callable[[], NDArray[np.int64]]
    decide_by_sequence: Callable[[], NDArray[np.int64]]


def bound_results(
    pipeline: Pipeline, low: Any, high: Any, given: Any = None, threads: int | None = None
) -> Intervals:
    """Bound each result of `pipeline.correct` over all scores from `low` to `high`."""
    batch, label_count = pipeline.read_dense(low), len(pipeline.labels)
    bounds = _read_box(batch, pipeline.read_dense(high))  # a leak that no engine reads keeps these
    is_exact = np.ones(bounds.shape[1:], bool)
    zeros_are_absent = pipeline.zeros == "absent" or pipeline.rules.weights.zeros_are_absent
    if zeros_are_absent and not bounds[0, :, :label_count].all():
        raise EntailError(
            "These rules read a score of 0 as absent, and intervals need a score for every label. "
            "Raise each lower bound of 0 to a small positive number, such as 1e-6."
        )
    row_groups = [(pipeline.engine, np.arange(len(is_exact)))]
    if given is not None:
        given = read_given_matrix(given, pipeline.labels, batch.row_ids)
        row_groups = pipeline.group_rows(given, batch.get_index(), threads)

    groups = []
    for engine, rows in row_groups:
        cells = rows[:, None], np.flatnonzero(np.isin(batch.names, engine.input_names))
        box, group_given = bounds[:, *cells], None if given is None else given[rows]
        if pipeline.method.name == "PROJECTION":
            group = _bound_projection(
                pipeline, cast("ProjectionEngine", engine), box, group_given, threads
            )
        else:
            stages = cast("CircuitEngine", engine).get_stages(len(batch.names) > label_count)
            group = _bound_circuit(stages, box, group_given, threads)
        bounds[:, *cells], is_exact[cells] = group.bounds, group.is_exact
        groups.append((rows, group))
    if given is not None:
        is_exact[:, :label_count] |= ~np.isnan(given)

    def merge_decisions(decide: Callable[[_GroupBounds], NDArray[np.int64]]) -> Any:
        decisions = np.empty((len(is_exact), label_count), np.int64)
        for rows, group in groups:
            decisions[rows] = decide(group)
        return batch.restore_ordered(decisions)

    return Intervals(
        batch.restore_ordered(bounds[0]),
        batch.restore_ordered(bounds[1]),
        batch.restore_ordered(is_exact),
        lambda: merge_decisions(lambda group: group.decide_by_marginal()),
        lambda: merge_decisions(lambda group: group.decide_by_sequence()),
    )


def _read_box(low: Batch, high: Batch) -> FloatArray:
    """Validate and align both ends. The result has shape (2, rows, inputs)."""
    if low.names != high.names:
        raise EntailError("Only one of low and high has the leaks. Pass them in both or neither.")
    if low.table is not None and high.table is not None:
        validate_row_ids(low.row_ids, high.row_ids, ("low", "high"))
    order = align_rows(low.row_ids, high.row_ids, ("low", "high"))
    box = np.array([low.to_matrix(len(low.names)), high.to_matrix(len(low.names))[order]])
    if (box[0] > box[1]).any():
        row, column = np.argwhere(box[0] > box[1])[0]
        index = low.get_index()
        raise EntailError(
            f'Row {row if index is None else index[row]}, column "{low.names[column]}": the lower '
            f"probability {box[0, row, column]} is above the upper one, {box[1, row, column]}. "
            "Pass the lower ends first."
        )
    return box


def _bound_circuit(
    stages: CircuitStages, box: FloatArray, given: FloatArray | None, threads: int | None
) -> _GroupBounds:
    """Run the stages in interval arithmetic."""
    ops, logic, stages = IntervalOps(threads), stages.circuit.logic, copy(stages)
    stages.transform = transform = copy(stages.transform)
    transform.constraints = IntervalPasses(logic)
    bounds = stages.correct(ops, box, given).clip(0, 1)
    is_exact = bounds[1] - bounds[0] <= _ROUNDING_ERROR
    # Adjustments, the mixture and the update read a score more than once, which overestimates.
    if not (transform.adjusted.any() or transform.mixes or stages.update):
        assert ops.first_marginals is not None
        is_unchanged = (np.abs(bounds - ops.first_marginals.bounds) <= _ROUNDING_ERROR).all(axis=0)
        is_exact |= ops.first_marginals.is_exact & is_unchanged

    def decide_sets() -> NDArray[np.int64]:
        circuit, (_, odds) = stages.joint_circuit, stages.compute_odds(ops, box)
        return decide_by_sequence(circuit, build_log_odds_box(circuit, odds, given), threads)

    label_bounds = bounds[..., : len(logic.labels)]
    return _GroupBounds(
        bounds,
        is_exact,
        lambda: decide_by_marginal(logic, lambda: stages.circuit, label_bounds, threads),
        decide_sets,
    )


def _bound_projection(
    pipeline: Pipeline,
    engine: ProjectionEngine,
    box: FloatArray,
    given: FloatArray | None,
    threads: int | None,
) -> _GroupBounds:
    """Bound the adjustments and the update by interval arithmetic, and each projection."""
    ops, bounds = IntervalOps(threads), box.copy()
    hard_rules = tuple(rule for rule in pipeline.rules.relations if rule.hard)
    logic = Logic(hard_rules, tuple(pipeline.labels))
    if len(columns := engine.adjusted_columns):
        logits = engine.transform.compute_logits(ops, box[..., columns])
        bounds[..., columns] = ops.sigmoid(logits)
    bounds, is_exact = _project_box(engine, logic, bounds, given, threads)
    if engine.update is not None:
        columns = engine.update.columns
        bounds[..., columns] = engine.update.apply(ops, bounds[..., columns])
        bounds, _ = _project_box(engine, logic, bounds, given, threads)
    if engine.update is not None or len(engine.adjusted_columns):
        is_exact = bounds[1] - bounds[0] <= _ROUNDING_ERROR

    if engine is not pipeline.engine:  # given labels override some mined rules in these rows
        logic = Logic(tuple(rule for rule in hard_rules if not rule.mined), logic.labels)

    def compile_circuit() -> Evaluator:
        return pipeline.compiler(logic)

    def decide_sets() -> NDArray[np.int64]:
        raise EntailError(
            "Decisions by sequence compare the probabilities of label sets, which projection does "
            "not define. Decide by marginal instead."
        )

    return _GroupBounds(
        bounds,
        is_exact,
        lambda: decide_by_marginal(logic, compile_circuit, bounds, threads),
        decide_sets,
    )


def _project_box(
    engine: ProjectionEngine,
    logic: Logic,
    box: FloatArray,
    given: FloatArray | None,
    threads: int | None,
) -> tuple[FloatArray, NDArray[np.bool_]]:
    """Bound the projection of every point in `box`, and return where the bounds are attained.

    Projection is monotone in a connected group of implications, so there the ends give the bounds.
    In any other group it is nonexpansive: no label is further from the projection of the center
    than the Euclidean distance from the center to a vertex.
    """
    signs = None if given is None else to_signs(given)

    def project_point(point: FloatArray) -> FloatArray:
        result = np.empty(point.shape)
        source, target = Columns.from_matrix(point), Columns.from_matrix(result)
        engine.projector.project(source, target, signs, threads)
        return result

    components, label_columns = find_label_components(logic), get_label_columns(logic)
    implications = set(logic.select_hard_positive("implies"))
    other_rules = (rule for rule in logic.relations if rule not in implications)
    other_columns = [label_columns[label] for rule in other_rules for label in rule.labels]
    is_monotone = ~np.isin(components, components[other_columns])
    bounds = np.array([project_point(end) for end in box])
    if not is_monotone.all():
        squared_radii = np.zeros((components.max() + 1, box.shape[1]))
        np.add.at(squared_radii, components, np.square((box[1] - box[0]) / 2).T)
        radii, center = np.sqrt(squared_radii[components].T), project_point(box.mean(axis=0))
        radii += _PROJECTION_ERROR
        bounds = np.where(is_monotone, bounds, np.clip([center - radii, center + radii], 0, 1))
    if given is not None:
        bounds = np.where(np.isnan(given), bounds, given)
    return bounds, np.broadcast_to(is_monotone, box.shape[1:])
