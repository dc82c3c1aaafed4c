"""Circuit queries for CPU tensors: the CPU kernel, run on the tensors' own memory."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from entail_logic.backends.cpu.evaluator import Evaluator, SetLoss
from entail_logic.data.given import to_signs
from entail_logic.inference.conflicts import group_rows_by_active_rules
from entail_logic.utils.errors import EntailError, EntailWarning
from entail_logic.weights.ops import FloatArray, IndexArray

# The arrays have the shapes (rows,), (rows, labels) and (rows, soft rules).
type _QueryResult = tuple[FloatArray, FloatArray, FloatArray]

_MINED_RULE_WARNING = (
    "Some known labels violate a mined hard rule, so the nearest valid label sets replace them. "
    "To use the labels as they are, make that rule soft or mine with these rows too."
)


class CpuQueries:
    """The queries of `CircuitKernel` for one circuit."""

    def __init__(self, circuit: Evaluator) -> None:
        self._circuit = circuit

    def run(self, query: str, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        """Run `query` on (log-odds, log-factors, given or None[, direction])."""
        methods: dict[str, Callable[..., _QueryResult]] = {
            "marginals": self._compute_marginals,
            "jvp": self._compute_jvp,
            "mpe": self._compute_mpe,
            "loss": self._compute_loss,
        }
        arrays = [None if tensor is None else tensor.numpy(force=True) for tensor in tensors]
        try:
            results = methods[query](*arrays)
        except EntailError:
            # NaN propagates, as in any layer: mixed-precision training detects overflow by it.
            log_odds, log_factors, *other_arrays = arrays
            assert log_odds is not None and log_factors is not None
            is_nan_row = ~np.isfinite(log_odds).all(axis=1) | np.isnan(log_factors).any()
            if not is_nan_row.any():
                raise
            log_odds = np.where(is_nan_row[:, None], 0, log_odds)
            results = methods[query](log_odds, np.nan_to_num(log_factors), *other_arrays)
            for result in results:
                result[is_nan_row] = np.nan
        return list(map(torch.from_numpy, results))

    def validate_labels(self, labels: FloatArray) -> None:
        """Raise if `labels` violate the user's hard rules, and warn if they violate mined ones."""
        invalid_values = labels[(labels != 0) & (labels != 1) & ~np.isnan(labels)]
        if len(invalid_values):
            raise EntailError(
                f"A label is {invalid_values[0]:g}. Each must be 1, 0, or NaN for unknown."
            )
        signs = to_signs(labels)
        if len(_find_conflicting_rows(self._circuit, signs)):
            rows = _find_conflicting_rows(self._user_circuit, signs)
            # This raises an error that names the labels and the rules, if there are such rows.
            group_rows_by_active_rules(self._user_circuit.logic, signs, rows)
            warnings.warn(_MINED_RULE_WARNING, EntailWarning, stacklevel=1)

    def _compute_marginals(
        self, log_odds: FloatArray, log_factors: FloatArray, given: FloatArray | None
    ) -> _QueryResult:
        if given is not None:
            self.validate_labels(given)
        log_odds = self._condition(log_odds, log_factors, given)
        return self._circuit.compute_marginals(log_odds, log_factors, torch.get_num_threads())

    def _compute_jvp(
        self,
        log_odds: FloatArray,
        log_factors: FloatArray,
        given: FloatArray | None,
        direction: FloatArray,
    ) -> _QueryResult:
        log_odds, threads = self._condition(log_odds, log_factors, given), torch.get_num_threads()
        tangent = self._circuit.compute_jvp(log_odds, direction, log_factors, threads)
        return np.zeros(len(log_odds)), *tangent

    def _compute_mpe(
        self, log_odds: FloatArray, log_factors: FloatArray, given: FloatArray | None
    ) -> _QueryResult:
        if given is not None:
            self.validate_labels(given)
        log_odds, threads = self._condition(log_odds, log_factors, given), torch.get_num_threads()
        log_weight, labels = self._circuit.compute_mpe(log_odds, log_factors, threads)
        return log_weight, labels.astype(log_odds.dtype), np.zeros((len(labels), len(log_factors)))

    def _compute_loss(
        self, log_odds: FloatArray, log_factors: FloatArray, targets: FloatArray
    ) -> _QueryResult:
        """Compute the loss and its gradients: the marginals minus those given the targets."""
        if result := self._set_loss(log_odds, log_factors, targets, torch.get_num_threads()):
            return result
        log_total, marginals, violations = self._compute_marginals(log_odds, log_factors, None)
        conditioned = self._compute_marginals(log_odds, log_factors, targets)
        target_log_total, target_marginals, target_violations = conditioned
        # Every label set that counts includes the offset the same number of times.
        offset_count = np.einsum("ij,ij->i", to_signs(targets), target_marginals).round()
        target_log_total -= offset_count * self._compute_offset(log_odds, log_factors)
        gradient = (marginals - target_marginals).astype(log_odds.dtype)
        return log_total - target_log_total, gradient, violations - target_violations

    def _compute_offset(self, log_odds: FloatArray, log_factors: FloatArray) -> FloatArray:
        """Compute, for each row, log-odds that outweigh all its other weights together."""
        dominant = self._circuit.get_dominant_log_odds(log_odds.astype(np.float64, copy=False))
        return dominant + np.abs(log_factors).sum()

    def _condition(
        self, log_odds: FloatArray, log_factors: FloatArray, given: FloatArray | None
    ) -> FloatArray:
        """Offset the log-odds so that only the valid sets nearest to `given` count."""
        if given is None:
            return log_odds
        with np.errstate(invalid="ignore"):  # an infinite logit gives NaN, which `run` handles
            return log_odds + self._compute_offset(log_odds, log_factors)[:, None] * to_signs(given)

    @cached_property
    def _user_circuit(self) -> Evaluator:
        """The circuit of the hard rules that were not mined."""
        logic = self._circuit.logic
        user_rules = tuple(rule for rule in logic.relations if rule.hard and not rule.mined)
        logic = replace(logic, relations=user_rules, leaks=())
        return Evaluator.from_logic(logic, self._circuit.limits)

    @cached_property
    def _set_loss(self) -> SetLoss:
        return SetLoss(self._circuit)


def _find_conflicting_rows(circuit: Evaluator, signs: np.ndarray) -> IndexArray:
    """Find the rows in which no valid label set agrees with all the given labels."""
    no_penalties = np.zeros_like(circuit.log_factors)
    nearest = circuit.compute_mpe(signs.astype(np.float32), no_penalties, torch.get_num_threads())
    return np.flatnonzero(nearest.log_weight < (signs > 0).sum(axis=1) - 0.5)
