"""Queries about whole label sets: the most probable ones, and the probability of any one."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from entail_logic.backends.cpu.assembler import ValueIds
from entail_logic.backends.top_sets import find_top_sets
from entail_logic.inference.ops import KernelFunction, ProgramBuilder
from entail_logic.inference.stages import CircuitStages
from entail_logic.weights.ops import FloatArray


class LabelSetQueries:
    """The distribution of `stages.joint_circuit`, for valid scores and given labels."""

    def __init__(self, stages: CircuitStages) -> None:
        self._stages, self._circuit = stages, stages.joint_circuit
        self._label_count = len(self._circuit.logic.labels)

    def find_top_sets(
        self, scores: FloatArray, given: FloatArray | None, set_count: int, threads: int | None
    ) -> tuple[NDArray[np.int8], FloatArray]:
        """Find each row's most probable valid label sets, and their probabilities."""
        if given is None:
            log_weights = self._weigh_scores([scores], threads)
        else:
            log_odds = self._condition(self._compute_log_odds([scores], threads), given)
            log_weights = self._weigh_log_odds([log_odds], threads)
        sets, set_log_weights = find_top_sets(
            self._circuit.graph, log_weights[:, :-1], self._label_count, set_count, threads
        )
        probabilities = np.exp(set_log_weights - log_weights[:, -1:])
        is_invalid = np.isneginf(set_log_weights)
        if given is not None:
            is_invalid |= (sets == 1 - given[:, None]).any(axis=2)
        sets[is_invalid], probabilities[is_invalid] = -1, 0
        return sets, probabilities

    def compute_log_probability(
        self, scores: FloatArray, given: FloatArray | None, labels: FloatArray, threads: int | None
    ) -> FloatArray:
        """Compute log P(labels | given) for each row. NaN labels are summed out."""
        log_odds = self._compute_log_odds([scores], threads)
        given = np.full_like(labels, np.nan) if given is None else given
        known = np.where(np.isnan(given), labels, given)
        log_totals = []
        for evidence in (known, given):
            conditioned = self._condition(log_odds, evidence)
            excess = (conditioned - log_odds)[:, : self._label_count].sum(
                axis=1, where=evidence == 1
            )
            log_totals.append(
                self._circuit.compute_marginals(conditioned, None, threads).log_total - excess
            )
        is_impossible = (labels == 1 - given).any(axis=1)
        is_impossible |= self._count_conflicts([known], threads)[:, 0] > 0
        return np.where(is_impossible, -np.inf, np.minimum(log_totals[0] - log_totals[1], 0))

    def _condition(self, log_odds: FloatArray, evidence: FloatArray) -> FloatArray:
        """Give each known label log-odds that outweigh all others."""
        conditioned, dominant = log_odds.copy(), self._circuit.get_dominant_log_odds(log_odds)
        values = dominant[:, None] * (2 * evidence - 1)
        np.copyto(conditioned[:, : self._label_count], values, where=~np.isnan(evidence))
        return conditioned

    def _emit_odds(self, builder: ProgramBuilder, scores: ValueIds) -> ValueIds:
        return np.asarray(self._stages.compute_odds(builder, scores)[1])

    @cached_property
    def _compute_log_odds(self) -> KernelFunction:
        return KernelFunction(
            lambda builder, scores: builder.to_log_odds(self._emit_odds(builder, scores)),
            len(self._stages.transform.names),
        )

    @cached_property
    def _weigh_scores(self) -> KernelFunction:
        return KernelFunction(
            lambda builder, scores: builder.compute_log_weights(
                self._circuit, self._emit_odds(builder, scores)
            ),
            len(self._stages.transform.names),
        )

    @cached_property
    def _weigh_log_odds(self) -> KernelFunction:
        return KernelFunction(
            lambda builder, log_odds: builder.compute_log_weights(
                self._circuit, builder.to_weights(log_odds)
            ),
            len(self._stages.transform.names),
        )

    @cached_property
    def _count_conflicts(self) -> KernelFunction:
        return KernelFunction(
            lambda builder, known: builder.count_conflicts(self._circuit, known), self._label_count
        )
