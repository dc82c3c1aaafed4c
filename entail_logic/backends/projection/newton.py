"""Projection onto links and linear bounds together, by Newton's method on the dual problem.

Each bound has a multiplier, which is subtracted from the moments of its nodes. For any multipliers
the optimal values are the isotonic regression, clipped to [0, 1], and the dual gradient is each
bound's excess over its limit. The dual is concave and piecewise quadratic: while the pools stay the
same, a pool moves by its change of moment divided by its weight. Each iteration maximises that
quadratic model within a trust region, and a line search makes sure that the dual increases.

A node without a score has weight 0. If a bound can raise such a node, the dual is not
differentiable, so the node gets a small weight towards a target that follows its value until it
stops moving (the proximal point method).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from entail_logic.backends.projection.isotonic import (
    FloatVector,
    IndexVector,
    IsotonicWorkspace,
    LinkGraph,
    find_root,
    propagate_max_upward,
    solve_isotonic,
)
from entail_logic.utils.jit import inlined, internal

MAX_ITERATIONS = 10_000
TOLERANCE = 1e-12  # of a bound's excess, relative to the limit where that is above 1
_CONVERGED_RESIDUAL = TOLERANCE / 2
_ROUNDING_ERROR = 1e-14  # a smaller gradient gives no direction
# A small proximal weight needs few target updates, but makes the dual ill-conditioned. So it is
# raised when Newton's method is slow, and lowered again when it is fast.
_MIN_PROXIMAL_WEIGHT, _MAX_PROXIMAL_WEIGHT = 2.0**-10, 0.5
_FAST_STEP_COUNT, _SLOW_STEP_COUNT = 2, 8
_CONVERGED_TARGET_DISTANCE = 1e-11
_MAX_MODEL_SWEEPS = 200
_MAX_LINE_SEARCH_STEPS = 50
_MIN_RELATIVE_GAIN = 1e-4  # Armijo's constant


class Bounds(NamedTuple):
    """`A @ values <= limits`, with the matrix A in CSR form."""

    offsets: IndexVector
    nodes: IndexVector
    coefficients: FloatVector
    limits: FloatVector

    @staticmethod
    def allocate(bound_count: int, entry_count: int) -> Bounds:
        return Bounds(
            offsets=np.empty(bound_count + 1, np.int32),
            nodes=np.empty(entry_count, np.int32),
            coefficients=np.empty(entry_count),
            limits=np.empty(bound_count),
        )


class RowState(NamedTuple):
    """One row's objective and solution, by node."""

    weights: FloatVector
    moments: FloatVector
    signs: NDArray[np.int8]  # 1 if the node is fixed at 1, -1 if it is fixed at 0, and else 0
    targets: FloatVector  # for a node without a score, an initial value or NaN
    values: FloatVector


class QuadraticModel(NamedTuple):
    """The dual as a function of `steps`, over the bounds that are violated or have a multiplier.

    Its gradient is `B @ shifts - limits`, where the rows of B are those bounds summed over pools.
    """

    bounds: Bounds  # B, whose nodes are the roots of pools
    bound_indices: IndexVector  # in the original bounds
    curvatures: FloatVector  # the diagonal of the negated Hessian
    min_steps: FloatVector
    steps: FloatVector  # of the multipliers
    residuals: FloatVector  # of conjugate gradients
    directions: FloatVector  # of conjugate gradients
    pools: IndexVector  # by node: a union-find forest
    inverse_weights: FloatVector  # by pool; 0 if the pool is clipped or fixed
    shifts: FloatVector  # by pool: its change of value under `steps`
    pool_sums: FloatVector  # by pool: scratch


class NewtonWorkspace(NamedTuple):
    """Scratch arrays for `enforce_bounds`, which needs no initial values in them."""

    multipliers: FloatVector
    gradient: FloatVector
    initial_moments: FloatVector  # by node, at the start of the line search
    initial_values: FloatVector
    moment_steps: FloatVector
    model: QuadraticModel

    @staticmethod
    def allocate(node_count: int, bound_count: int, entry_count: int) -> NewtonWorkspace:
        model = QuadraticModel(
            bounds=Bounds.allocate(bound_count, entry_count),
            bound_indices=np.empty(bound_count, np.int32),
            curvatures=np.empty(bound_count),
            min_steps=np.empty(bound_count),
            steps=np.empty(bound_count),
            residuals=np.empty(bound_count),
            directions=np.empty(bound_count),
            pools=np.empty(node_count, np.int32),
            inverse_weights=np.empty(node_count),
            shifts=np.empty(node_count),
            pool_sums=np.empty(node_count),
        )
        return NewtonWorkspace(
            multipliers=np.empty(bound_count),
            gradient=np.empty(bound_count),
            initial_moments=np.empty(node_count),
            initial_values=np.empty(node_count),
            moment_steps=np.empty(node_count),
            model=model,
        )


@inlined
def clip_to_unit(value: float) -> float:
    return min(max(value, 0.0), 1.0)


@inlined
def exceeds_tolerance(excess: float, limit: float) -> bool:
    return excess > TOLERANCE * max(abs(limit), 1.0)


@internal
def propagate_signs(links: LinkGraph, row: RowState) -> None:
    """Fix the ancestors of true nodes at 1, and the descendants of false nodes at 0.

    A fixed node gets that score. No link can pull it inside (0, 1), so it needs no larger weight.
    """
    signs, needs_pass = row.signs, True
    while needs_pass:
        needs_pass = False
        for link in range(len(links.children) - 1, -1, -1):
            if signs[links.children[link]] > 0 and signs[links.parents[link]] == 0:
                signs[links.parents[link]], needs_pass = 1, links.has_cycle
        for link in range(len(links.children)):
            if signs[links.parents[link]] < 0 and signs[links.children[link]] == 0:
                signs[links.children[link]], needs_pass = -1, links.has_cycle
    for node in range(len(signs)):
        if signs[node]:
            row.weights[node], row.moments[node] = 1.0, max(signs[node], 0)


@internal
def enforce_bounds(
    links: LinkGraph,
    bounds: Bounds,
    row: RowState,
    max_iterations: int,
    isotonic: IsotonicWorkspace,
    workspace: NewtonWorkspace,
) -> bool:
    """Continue from the isotonic regression in `row.values`. Return whether it converged."""
    workspace.multipliers[: len(bounds.limits)] = 0.0
    residual = _update_gradient(bounds, row.values, workspace)
    if residual <= TOLERANCE:
        return True
    has_fixed_nodes = _fix_forced_nodes(links, bounds, row)
    has_proximal_nodes = _add_proximal_weights(bounds, row)
    needs_evaluation = has_fixed_nodes or has_proximal_nodes
    radius = float(len(row.values))  # no pool weighs more
    proximal_weight, step_count = _MIN_PROXIMAL_WEIGHT, 0  # steps since the objective changed
    for _ in range(max_iterations):
        if needs_evaluation:
            solve_isotonic(links, row.weights, row.moments, row.values, isotonic)
            residual = _update_gradient(bounds, row.values, workspace)
        distance = _compute_target_distance(row) if has_proximal_nodes else 0.0
        targets_converged = distance <= _CONVERGED_TARGET_DISTANCE
        if targets_converged and residual <= _CONVERGED_RESIDUAL:
            _finalize_values(links, bounds, row)
            return True
        needs_evaluation = True
        if not targets_converged and residual <= max(distance / 100, _CONVERGED_RESIDUAL):
            if step_count <= _FAST_STEP_COUNT:
                proximal_weight = max(proximal_weight / 2, _MIN_PROXIMAL_WEIGHT)
            _move_targets(row)
            _set_proximal_weight(row, proximal_weight)
            step_count, radius = 0, max(radius, distance)
            continue
        is_slow = has_proximal_nodes and step_count >= _SLOW_STEP_COUNT
        if is_slow and proximal_weight < _MAX_PROXIMAL_WEIGHT:
            proximal_weight = min(32 * proximal_weight, _MAX_PROXIMAL_WEIGHT)
            _set_proximal_weight(row, proximal_weight)
            step_count, radius = 0, max(radius, 1.0)
            continue
        needs_evaluation = False
        step_count += 1
        _compute_pools(links, row, workspace.model)
        bound_count = _build_model(bounds, radius, workspace)
        tolerance = max(residual * min(residual, 0.01), _ROUNDING_ERROR)
        _maximize_model(workspace.model, bound_count, radius, tolerance)
        fraction, residual = _search_line(links, bounds, row, bound_count, isotonic, workspace)
        step_norm = 0.0
        for step in workspace.model.steps[:bound_count]:
            step_norm = max(step_norm, abs(step))
        radius = (
            max(radius, 4 * step_norm) if fraction == 1 else max(2 * fraction, 0.25) * step_norm
        )
    return False


@inlined
def _compute_excess(bounds: Bounds, bound: int, values: FloatVector) -> float:
    excess = -bounds.limits[bound]
    for entry in range(bounds.offsets[bound], bounds.offsets[bound + 1]):
        excess += bounds.coefficients[entry] * clip_to_unit(values[bounds.nodes[entry]])
    return float(excess)


@internal
def _update_gradient(bounds: Bounds, values: FloatVector, workspace: NewtonWorkspace) -> float:
    """Return the largest relative excess of any bound, or slack of one that has a multiplier."""
    residual = 0.0
    for bound in range(len(bounds.limits)):
        excess = workspace.gradient[bound] = _compute_excess(bounds, bound, values)
        error = abs(excess) if workspace.multipliers[bound] > 0 else excess
        residual = max(residual, error / max(abs(bounds.limits[bound]), 1.0))
    return residual


@inlined
def _fix_forced_nodes(links: LinkGraph, bounds: Bounds, row: RowState) -> bool:
    """Fix all nodes of each bound that has no slack, so that they end as exactly 0 or 1.

    Return whether any node was fixed.
    """
    has_fixed_nodes = False
    while True:
        has_changed = False
        for bound in range(len(bounds.limits)):
            entries = range(bounds.offsets[bound], bounds.offsets[bound + 1])
            slack = bounds.limits[bound]
            for entry in entries:
                sign, coefficient = row.signs[bounds.nodes[entry]], bounds.coefficients[entry]
                if sign > 0 or (sign == 0 and coefficient < 0):
                    slack -= coefficient
            if slack == 0:
                for entry in entries:
                    if row.signs[bounds.nodes[entry]] == 0:
                        row.signs[bounds.nodes[entry]] = 1 if bounds.coefficients[entry] < 0 else -1
                        has_changed = True
        if not has_changed:
            return has_fixed_nodes
        has_fixed_nodes = True
        propagate_signs(links, row)


@inlined
def _add_proximal_weights(bounds: Bounds, row: RowState) -> bool:
    """Weight each unscored node that a bound can raise. Return whether there is one."""
    has_proximal_nodes = False
    for entry in range(bounds.offsets[len(bounds.limits)]):
        node = bounds.nodes[entry]
        if bounds.coefficients[entry] < 0 and row.weights[node] == 0:
            if np.isnan(row.targets[node]):
                row.targets[node] = clip_to_unit(row.values[node])
            row.weights[node] = _MIN_PROXIMAL_WEIGHT
            row.moments[node] = _MIN_PROXIMAL_WEIGHT * row.targets[node]
            has_proximal_nodes = True
    return has_proximal_nodes


@inlined
def _is_proximal(row: RowState, node: int) -> bool:
    return bool(0 < row.weights[node] < 1)


@inlined
def _set_proximal_weight(row: RowState, weight: float) -> None:
    for node in range(len(row.values)):
        if _is_proximal(row, node):
            row.moments[node] += (weight - row.weights[node]) * row.targets[node]
            row.weights[node] = weight


@inlined
def _compute_target_distance(row: RowState) -> float:
    distance = 0.0
    for node in range(len(row.values)):
        if _is_proximal(row, node):
            distance = max(distance, abs(clip_to_unit(row.values[node]) - row.targets[node]))
    return distance


@inlined
def _move_targets(row: RowState) -> None:
    for node in range(len(row.values)):
        if _is_proximal(row, node):
            value = clip_to_unit(row.values[node])
            row.moments[node] += row.weights[node] * (value - row.targets[node])
            row.targets[node] = value


@inlined
def _finalize_values(links: LinkGraph, bounds: Bounds, row: RowState) -> None:
    """Lower each unscored node to its highest child, unless a bound needs its solved value."""
    _move_targets(row)
    needs_pass = True
    while needs_pass:
        needs_pass = False
        for node in range(len(row.values)):
            if row.signs[node]:
                row.values[node] = max(row.signs[node], 0)
            elif row.weights[node] < 1:
                row.values[node] = 0.0
            else:
                row.values[node] = clip_to_unit(row.values[node])
        propagate_max_upward(links, row.values)
        for bound in range(len(bounds.limits)):
            if exceeds_tolerance(_compute_excess(bounds, bound, row.values), bounds.limits[bound]):
                for entry in range(bounds.offsets[bound], bounds.offsets[bound + 1]):
                    node = bounds.nodes[entry]
                    if bounds.coefficients[entry] < 0 and _is_proximal(row, node):
                        row.values[node], row.weights[node] = row.targets[node], 1.0
                        needs_pass = True


@inlined
def _compute_pools(links: LinkGraph, row: RowState, model: QuadraticModel) -> None:
    """Join linked nodes of equal value into pools, and set each pool's inverse weight."""
    pools, values = model.pools, row.values
    for node in range(len(values)):
        pools[node] = node
        model.inverse_weights[node] = model.shifts[node] = model.pool_sums[node] = 0.0
    for link in range(len(links.children)):
        child, parent = links.children[link], links.parents[link]
        if values[child] == values[parent] and row.signs[child] == 0 and row.signs[parent] == 0:
            pools[find_root(pools, child)] = find_root(pools, parent)
    for node in range(len(values)):
        pools[node] = find_root(pools, node)
        model.pool_sums[pools[node]] += row.weights[node]
    for node in range(len(values)):
        if model.pool_sums[node] > 0 and row.signs[node] == 0 and 0 <= values[node] <= 1:
            model.inverse_weights[node] = 1 / model.pool_sums[node]
        model.pool_sums[node] = 0.0


@inlined
def _build_model(bounds: Bounds, radius: float, workspace: NewtonWorkspace) -> int:
    """Sum the relevant bounds over the pools that can move. Return the number of those bounds."""
    model, pooled = workspace.model, workspace.model.bounds
    bound_count = entry_count = pooled.offsets[0] = 0
    for bound in range(len(bounds.limits)):
        if workspace.multipliers[bound] == 0 and workspace.gradient[bound] <= 0:
            continue
        entries = range(bounds.offsets[bound], bounds.offsets[bound + 1])
        for entry in entries:
            model.pool_sums[model.pools[bounds.nodes[entry]]] += bounds.coefficients[entry]
        curvature = 0.0
        for entry in entries:
            pool = model.pools[bounds.nodes[entry]]
            coefficient, model.pool_sums[pool] = model.pool_sums[pool], 0.0
            if coefficient and model.inverse_weights[pool]:
                pooled.nodes[entry_count], pooled.coefficients[entry_count] = pool, coefficient
                curvature += coefficient * coefficient * model.inverse_weights[pool]
                entry_count += 1
        pooled.limits[bound_count] = -workspace.gradient[bound]
        pooled.offsets[bound_count + 1] = entry_count
        model.bound_indices[bound_count], model.curvatures[bound_count] = bound, curvature
        model.min_steps[bound_count] = -min(workspace.multipliers[bound], radius)
        model.steps[bound_count] = 0.0
        bound_count += 1
    return bound_count


@inlined
def _multiply_row(bounds: Bounds, bound: int, vector: FloatVector) -> float:
    total = 0.0
    for entry in range(bounds.offsets[bound], bounds.offsets[bound + 1]):
        total += bounds.coefficients[entry] * vector[bounds.nodes[entry]]
    return total


@inlined
def _shift_pools(model: QuadraticModel, bound: int, step: float, shifts: FloatVector) -> None:
    """Add to `shifts` how far each pool moves when a bound's multiplier increases by `step`."""
    for entry in range(model.bounds.offsets[bound], model.bounds.offsets[bound + 1]):
        pool = model.bounds.nodes[entry]
        shifts[pool] -= step * model.bounds.coefficients[entry] * model.inverse_weights[pool]


@internal
def _maximize_model(
    model: QuadraticModel, bound_count: int, radius: float, tolerance: float
) -> None:
    """Alternate coordinate ascent, which finds the free steps, with conjugate gradients."""
    for sweep in range(_MAX_MODEL_SWEEPS):
        residual = 0.0
        for bound in range(bound_count):
            gradient = _multiply_row(model.bounds, bound, model.shifts) - model.bounds.limits[bound]
            if abs(gradient) <= _ROUNDING_ERROR:
                continue
            step = model.steps[bound] + gradient / model.curvatures[bound]  # may be infinite
            step = min(max(step, model.min_steps[bound]), radius)
            if step != model.steps[bound]:
                _shift_pools(model, bound, step - model.steps[bound], model.shifts)
                model.steps[bound] = step
                residual = max(residual, abs(gradient))
        if residual <= tolerance:
            return
        if sweep % 2:
            _run_conjugate_gradients(model, bound_count, radius, tolerance)


@inlined
def _run_conjugate_gradients(
    model: QuadraticModel, bound_count: int, radius: float, tolerance: float
) -> None:
    """Maximise over the steps inside the trust region. A step that reaches its boundary stays."""
    steps, residuals, directions = model.steps, model.residuals, model.directions
    pooled, direction_shifts = model.bounds, model.pool_sums
    directions[:bound_count] = 0.0
    previous_norm = np.inf
    for _ in range(4 * bound_count):
        norm = max_residual = 0.0  # the norm is squared, and preconditioned by the curvatures
        for bound in range(bound_count):
            residuals[bound] = 0.0
            if model.min_steps[bound] < steps[bound] < radius and model.curvatures[bound] > 0:
                gradient = _multiply_row(pooled, bound, model.shifts) - pooled.limits[bound]
                residuals[bound] = gradient / model.curvatures[bound]
                norm += gradient * residuals[bound]
                max_residual = max(max_residual, abs(gradient))
        if max_residual <= tolerance:
            return
        max_length, blocking_bound, slope = np.inf, -1, 0.0
        for bound in range(bound_count):
            direction = residuals[bound] + norm / previous_norm * directions[bound]
            directions[bound] = direction
            if direction:
                boundary = radius if direction > 0 else model.min_steps[bound]
                if (boundary - steps[bound]) / direction < max_length:
                    max_length, blocking_bound = (boundary - steps[bound]) / direction, bound
                slope += direction * residuals[bound] * model.curvatures[bound]
                _shift_pools(model, bound, direction, direction_shifts)
        curvature = 0.0
        for pool in pooled.nodes[: pooled.offsets[bound_count]]:
            curvature += direction_shifts[pool] ** 2 / model.inverse_weights[pool]
            direction_shifts[pool] = 0.0
        if not slope > 0:
            return
        length = min(slope / curvature, max_length)
        for bound in range(bound_count):
            if directions[bound]:
                is_blocked = length == max_length and bound == blocking_bound
                step = steps[bound] + (np.inf if is_blocked else length) * directions[bound]
                step = min(max(step, model.min_steps[bound]), radius)
                _shift_pools(model, bound, step - steps[bound], model.shifts)
                steps[bound] = step
                if not model.min_steps[bound] < step < radius:
                    norm = np.inf  # restart on the remaining steps
        previous_norm = norm


@inlined
def _compute_slope(workspace: NewtonWorkspace, bound_count: int) -> float:
    """The dual's derivative along the model's steps."""
    model, slope = workspace.model, 0.0
    for index in range(bound_count):
        slope += model.steps[index] * workspace.gradient[model.bound_indices[index]]
    return slope


@inlined
def _search_line(
    links: LinkGraph,
    bounds: Bounds,
    row: RowState,
    bound_count: int,
    isotonic: IsotonicWorkspace,
    workspace: NewtonWorkspace,
) -> tuple[float, float]:
    """Take the model's steps, or a fraction of them found by a safeguarded secant search.

    Return that fraction and the new residual.
    """
    model, values = workspace.model, row.values
    for node in range(len(values)):
        workspace.initial_moments[node] = row.moments[node]
        workspace.initial_values[node] = clip_to_unit(values[node])
        workspace.moment_steps[node] = 0.0
    initial_multipliers = model.residuals  # free until the next model is maximised
    for index in range(bound_count):
        bound = model.bound_indices[index]
        initial_multipliers[index] = workspace.multipliers[bound]
        for entry in range(bounds.offsets[bound], bounds.offsets[bound + 1]):
            node = bounds.nodes[entry]
            if row.signs[node] == 0:
                workspace.moment_steps[node] -= bounds.coefficients[entry] * model.steps[index]
    initial_slope = _compute_slope(workspace, bound_count)
    low, low_slope, high, high_slope = 0.0, initial_slope, 1.0, 0.0
    fraction, residual = 1.0, np.inf
    for trial in range(_MAX_LINE_SEARCH_STEPS):
        if trial:
            secant = low_slope / (low_slope - high_slope)
            fraction = low + (high - low) * min(max(secant, 0.01), 0.9 if trial == 1 else 0.5)
        for index in range(bound_count):
            multiplier = initial_multipliers[index] + fraction * model.steps[index]
            workspace.multipliers[model.bound_indices[index]] = multiplier
        for node in range(len(values)):
            moment_step = fraction * workspace.moment_steps[node]
            row.moments[node] = workspace.initial_moments[node] + moment_step
        solve_isotonic(links, row.weights, row.moments, values, isotonic)
        residual = _update_gradient(bounds, values, workspace)
        slope = _compute_slope(workspace, bound_count)
        if residual <= _CONVERGED_RESIDUAL or not initial_slope > 0:
            break
        if slope >= 0:
            if fraction == 1 or slope <= 0.1 * initial_slope:
                break
            low, low_slope = fraction, slope
            high_slope /= 2  # the Illinois rule, so that the bracket shrinks from both ends
            continue
        # Strong convexity bounds the dual's increase from below, with no cancellation error.
        gain = fraction * slope
        for node in range(len(values)):
            change = clip_to_unit(values[node]) - workspace.initial_values[node]
            gain += row.weights[node] * change * change / 2
        if gain >= _MIN_RELATIVE_GAIN * fraction * initial_slope:
            break
        high, high_slope = fraction, slope
    return fraction, residual
