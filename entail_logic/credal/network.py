"""Inference in the credal network: the most probable label set, and the undominated states.

Label 0 is the super-class, or root. The other labels are its children. Each label has its own copy
of every feature.

A label set is dominated if a rival set has a higher probability under every prior of the imprecise
Dirichlet model. So the test minimizes the ratio of the rival's probability to the candidate's. The
prior adds x pseudo-counts to the candidate's state and z to the rival's. The local model allows
x = z = s, and the global model requires x + z = s.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.data.labels import UNDECIDED
from entail_logic.weights.ops import FloatArray

type PseudoCounts = float | FloatArray

_DOMINANCE_TOLERANCE = 1e-9  # a log ratio up to this does not dominate
_BLOCK_CELLS = 2**17
_BISECTION_STEPS = 40
_MIN_PRIOR_FRACTION = 2.0**-50  # the set of priors is open, so a count plus x is never 0


class CountTables(NamedTuple):
    """The sufficient statistics of the training rows."""

    root: FloatArray  # (root state,)
    pairs: FloatArray  # (root state, child, child state)
    values: FloatArray  # (feature value, label, label state)
    sizes: NDArray[np.int64]  # the number of values of each feature

    def add_uniform_prior(self, pseudo_count: float) -> CountTables:
        """Return these counts with `pseudo_count` rows distributed uniformly over each table."""
        value_priors = pseudo_count / (2 * np.repeat(self.sizes, self.sizes))
        return CountTables(
            self.root + pseudo_count / 2,
            self.pairs + pseudo_count / 4,
            self.values + value_priors[:, None, None],
            self.sizes,
        )

    @property
    def feature_offsets(self) -> NDArray[np.int64]:
        """The index in `values` of each feature's first value."""
        return self.sizes.cumsum() - self.sizes

    @property
    def pair_totals(self) -> FloatArray:
        """`pairs`, summed over the child's states."""
        return self.pairs.sum(axis=2, keepdims=True)

    @property
    def value_totals(self) -> FloatArray:
        """`values`, summed over each feature's values and repeated to the same shape."""
        return np.repeat(np.add.reduceat(self.values, self.feature_offsets), self.sizes, axis=0)


def compute_most_probable(counts: CountTables, codes: sparse.csc_array) -> NDArray[np.int8]:
    """Return each row's most probable label set. `counts` must include the prior."""
    log_likelihoods = np.log(counts.values / counts.value_totals)
    log_likelihood_ratios = log_likelihoods[..., 1] - log_likelihoods[..., 0]
    log_conditionals = np.log(counts.pairs / counts.pair_totals)
    blocks = []
    for indicators in _iterate_indicator_blocks(counts, codes):
        evidence = indicators @ log_likelihood_ratios
        # The log weights of each child's states, with shape (row, root state, child).
        if_false = log_conditionals[..., 0]
        if_true = log_conditionals[..., 1] + evidence[:, None, 1:]
        root_weights = np.maximum(if_false, if_true).sum(axis=2) + np.log(counts.root)
        root_states = (root_weights[:, 1] + evidence[:, 0] > root_weights[:, 0]).astype(np.int8)
        child_states = (if_true > if_false)[np.arange(len(root_states)), root_states]
        blocks.append(np.column_stack([root_states, child_states]))
    return np.concatenate(blocks)


class DominanceFactors(NamedTuple):
    """Factors of the minimum log ratio of a rival to a candidate, by what the rival changes."""

    flip_root: FloatArray  # (row, root state)
    flip_child: FloatArray  # (row, root state, child, child state); the root is kept
    keep_child_flip_root: FloatArray  # (root state, child, child state)
    flip_child_flip_root: FloatArray  # (row, root state, child, child state)


class DominanceTest:
    """The maximality criterion, in time linear in the number of labels times features."""

    def __init__(self, counts: CountTables, s: float, is_local: bool) -> None:
        self._counts = counts
        values, totals = counts.values, counts.value_totals
        feature_ratios = _divide_conditionals(values, totals, values[..., ::-1], totals[..., ::-1])
        self._root_features = _FeatureRatios(feature_ratios.select(np.s_[:, :1]), s, is_local)
        self._child_features = _FeatureRatios(feature_ratios.select(np.s_[:, 1:]), s, is_local)

        candidate, rival = counts.root[None], counts.root[None, ::-1]
        if is_local:
            self._root_ratio = _Ratio(_compute_log_counts(rival), [(-1, candidate)])
        else:  # the root has one table row, so the rival gets what the candidate leaves of s
            self._root_ratio = _Ratio(np.zeros_like(candidate), [(-1, candidate)], [(1, rival)])

        pairs, pair_totals = counts.pairs, counts.pair_totals
        # A ratio of 1, which leaves the features' ratios alone, and then one per root state.
        self._child_ratios = [
            _Ratio(np.zeros_like(pairs[0])),
            *(_Ratio(_compute_log_counts(table[:, ::-1]), [(-1, table)]) for table in pairs),
        ]

        def minimize_with_flipped_root(rival_pairs: FloatArray) -> FloatArray:
            ratio = _divide_conditionals(pairs, pair_totals, rival_pairs, pair_totals[::-1])
            return ratio.minimize_log(s, is_local)

        self._keep_child_flip_root = minimize_with_flipped_root(pairs[::-1])
        self._flip_child_flip_root = minimize_with_flipped_root(pairs[::-1, :, ::-1])

    def iterate_factors(self, codes: sparse.csc_array) -> Iterator[DominanceFactors]:
        """Yield the factors of each block of rows."""
        for indicators in _iterate_indicator_blocks(self._counts, codes):
            (flip_root,) = self._root_features.minimize_logs(indicators, [self._root_ratio])
            features_only, *flip_child = self._child_features.minimize_logs(
                indicators, self._child_ratios
            )
            yield DominanceFactors(
                flip_root[:, 0],
                np.stack(flip_child, axis=1),
                self._keep_child_flip_root,
                self._flip_child_flip_root + features_only[:, None],
            )

    def decide_labels(self, codes: sparse.csc_array) -> NDArray[np.int8]:
        """Return 1 or 0 where all undominated label sets agree, and `UNDECIDED` elsewhere."""
        is_possible = np.concatenate(list(map(_mask_possible_states, self.iterate_factors(codes))))
        can_be_false, can_be_true = is_possible[..., 0], is_possible[..., 1]
        return np.where(can_be_false == can_be_true, np.int8(UNDECIDED), can_be_true)


def _mask_possible_states(factors: DominanceFactors) -> NDArray[np.bool_]:
    """Return, by row, label and state, whether some undominated label set has that state."""
    survives_flip = factors.flip_child <= _DOMINANCE_TOLERANCE
    # A rival that flips the root picks each child's best state, and the candidate its own safest.
    rival_terms = np.maximum(factors.keep_child_flip_root, factors.flip_child_flip_root)
    allowed_terms = np.where(survives_flip, rival_terms, np.inf)
    min_terms = np.minimum(allowed_terms[..., 0], allowed_terms[..., 1])
    # Prefix and suffix sums omit one child without a subtraction, which fails at minus infinity.
    root_terms = factors.flip_root[..., None]
    prefix_sums = np.concatenate([root_terms, min_terms], axis=2).cumsum(axis=2)
    padded_terms = np.concatenate([min_terms, np.zeros_like(root_terms)], axis=2)
    suffix_sums = padded_terms[..., ::-1].cumsum(axis=2)[..., ::-1]
    sums_of_others = prefix_sums[..., :-1] + suffix_sums[..., 1:]
    root_states = prefix_sums[:, None, :, -1] <= _DOMINANCE_TOLERANCE
    child_states = survives_flip & (sums_of_others[..., None] + rival_terms <= _DOMINANCE_TOLERANCE)
    return np.concatenate([root_states, child_states[:, 0] | child_states[:, 1]], axis=1)


def _iterate_indicator_blocks(
    counts: CountTables, codes: sparse.csc_array
) -> Iterator[sparse.csr_array]:
    """Yield blocks of rows, one-hot encoded by feature value. A missing feature has no entry."""
    value_count, label_count, _ = counts.values.shape
    block_size = max(1, _BLOCK_CELLS // max(label_count * 4, len(counts.sizes)))
    by_row = codes.tocsr()
    for start in range(0, codes.shape[0], block_size):
        block = by_row[start : start + block_size].toarray()
        is_known = block < counts.sizes
        columns = (block + counts.feature_offsets)[is_known]
        indptr = np.append(0, is_known.sum(axis=1).cumsum())
        yield sparse.csr_array(
            (np.ones(len(columns)), columns, indptr), shape=(len(block), value_count)
        )


class _Ratio(NamedTuple):
    """An array of ratios: exp(log_constant), times (count + x or z) ** power for each term."""

    log_constant: FloatArray
    candidate_terms: Sequence[tuple[int, FloatArray]] = ()  # (power, count) pairs that take x
    rival_terms: Sequence[tuple[int, FloatArray]] = ()  # those that take z

    def compute_log(self, x: PseudoCounts, z: PseudoCounts) -> FloatArray:
        return self.log_constant + (
            sum(power * np.log(count + x) for power, count in self.candidate_terms)
            + sum(power * np.log(count + z) for power, count in self.rival_terms)
        )

    def compute_log_derivative(self, x: PseudoCounts, z: PseudoCounts) -> FloatArray:
        """Differentiate the log by x, with x + z held constant."""
        candidate = sum(power / (count + x) for power, count in self.candidate_terms)
        rival = sum(power / (count + z) for power, count in self.rival_terms)
        return np.zeros_like(self.log_constant) + candidate - rival

    def minimize_log(self, s: float, is_local: bool) -> FloatArray:
        """Return the minimum log of each ratio over the priors."""
        if is_local:
            return self.compute_log(s, s)
        x = _bisect_minima(
            lambda x: self.compute_log_derivative(x, s - x), s, self.log_constant.shape
        )
        return self.compute_log(x, s - x)

    def select(self, index: tuple[slice | NDArray[np.intp], ...]) -> _Ratio:
        """Apply a NumPy index to every array."""
        return _Ratio(
            self.log_constant[index],
            [(power, count[index]) for power, count in self.candidate_terms],
            [(power, count[index]) for power, count in self.rival_terms],
        )


def _compute_log_counts(counts: FloatArray) -> FloatArray:
    """The log of 0 is minus infinity, so a rival state that was never observed cannot dominate."""
    with np.errstate(divide="ignore"):
        return np.log(counts)


def _divide_conditionals(
    candidate: FloatArray, candidate_total: FloatArray, rival: FloatArray, rival_total: FloatArray
) -> _Ratio:
    """Return the rival's conditional probability over the candidate's, under the worst prior."""
    candidate, candidate_total, rival, rival_total = np.broadcast_arrays(
        candidate, candidate_total, rival, rival_total
    )
    return _Ratio(
        _compute_log_counts(rival), [(1, candidate_total), (-1, candidate)], [(-1, rival_total)]
    )


class _FeatureRatios:
    """The ratios of the features, with shape (feature value, label, candidate state)."""

    def __init__(self, ratios: _Ratio, s: float, is_local: bool) -> None:
        self._ratios, self._s, self._is_local = ratios, s, is_local
        self._endpoints = (s * _MIN_PRIOR_FRACTION, s), (s, s * _MIN_PRIOR_FRACTION)
        if is_local:
            tables = [ratios.compute_log(s, s)]
        else:
            tables = [ratios.compute_log(*point) for point in self._endpoints]
            tables += [ratios.compute_log_derivative(*point) for point in self._endpoints]
        self._tables = np.stack(tables, axis=1)

    def minimize_logs(
        self, indicators: sparse.csr_array, factors: Sequence[_Ratio]
    ) -> list[FloatArray]:
        """For each factor, minimize the log of its product with each row's feature ratios.

        Each result has shape (row, label, candidate state).
        """
        value_count, *shape = self._tables.shape
        sums = indicators @ self._tables.reshape(value_count, math.prod(shape))
        row_tables = np.moveaxis(sums.reshape(indicators.shape[0], *shape), 1, 0)
        if self._is_local:
            return [row_tables[0] + factor.compute_log(self._s, self._s) for factor in factors]
        return [self._minimize_global(indicators, factor, row_tables) for factor in factors]

    def _minimize_global(
        self, indicators: sparse.csr_array, factor: _Ratio, row_tables: FloatArray
    ) -> FloatArray:
        start_logs, end_logs, start_derivatives, end_derivatives = row_tables
        start, end = self._endpoints
        minima = np.minimum(
            start_logs + factor.compute_log(*start), end_logs + factor.compute_log(*end)
        )
        # The log is convex, so its minimum is interior only where its derivative changes sign.
        is_interior = start_derivatives + factor.compute_log_derivative(*start) < 0
        is_interior &= end_derivatives + factor.compute_log_derivative(*end) > 0
        rows, labels, states = np.nonzero(is_interior & np.isfinite(minima))
        if not len(rows):
            return minima

        cases, values = indicators[rows].nonzero()
        case_features = self._ratios.select((values, labels[cases], states[cases]))
        case_factor = factor.select((labels, states))

        def sum_terms(
            method: Callable[[_Ratio, FloatArray, FloatArray], FloatArray], x: FloatArray
        ) -> FloatArray:
            z = self._s - x
            feature_terms = method(case_features, x[cases], z[cases])
            return method(case_factor, x, z) + np.bincount(cases, feature_terms, len(rows))

        x = _bisect_minima(
            lambda x: sum_terms(_Ratio.compute_log_derivative, x), self._s, rows.shape
        )
        minima[rows, labels, states] = sum_terms(_Ratio.compute_log, x)
        return minima


def _bisect_minima(
    compute_derivatives: Callable[[FloatArray], FloatArray], s: float, shape: tuple[int, ...]
) -> FloatArray:
    """Return the minimizer in (0, s) of each of an array of convex functions."""
    x = np.full(shape, s / 2)
    for step in range(_BISECTION_STEPS):
        x -= np.sign(compute_derivatives(x)) * s / 2 ** (step + 2)
    return x
