"""Each label's posterior probability, given the scores, the rules and the row's observed labels.

An observed label is a noisy measurement of the true label: its log-likelihood ratio is added to
the fitted log-odds. Missing and spurious labels are assumed to be equally frequent, and their rate
is estimated by expectation-maximization.
"""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from entail_logic.analysis.attribution import NumpyCircuitOps
from entail_logic.analysis.evaluate import suppress_fit_messages
from entail_logic.data.folds import create_group_folds, find_duplicate_groups
from entail_logic.data.labels import LabelMatrix
from entail_logic.data.scores import SparseScores
from entail_logic.estimators.corrector import Corrector
from entail_logic.inference.circuit import get_pipeline
from entail_logic.inference.circuit_engine import CircuitEngine
from entail_logic.inference.pipeline import Pipeline
from entail_logic.inference.projection_engine import ProjectionEngine
from entail_logic.rules.ruleset import Rules
from entail_logic.utils import progress
from entail_logic.utils.errors import EntailError
from entail_logic.utils.limits import Limits
from entail_logic.weights.ops import NUMPY_OPS, FloatArray, IndexArray

_FOLD_COUNT = 3
# The noise rate is the fraction of errors among the cells that hold the minority value.
_PRIOR_NOISE_RATE = 0.02
_PRIOR_CELL_COUNT = 500
_MAX_NOISE_RATE = 0.25
_EM_ITERATIONS = 3
_EM_CHUNK_COUNT = 3  # the noise rate is estimated on this many chunks
_CHUNK_CELLS = 2**20


class HeldOutModel(NamedTuple):
    """A pipeline, and rows that it was not fitted on."""

    rows: IndexArray
    pipeline: Pipeline


def fit_held_out_models(
    rules: Rules,
    scores: pd.DataFrame | SparseScores,
    labels: LabelMatrix,
    mine: bool,
    limits: Limits | None,
) -> list[HeldOutModel]:
    """Use `rules` for all rows if they were fitted on scores; otherwise fit them on each fold."""
    row_count = len(labels.index)
    if rules.weights.adjustments:
        return [HeldOutModel(np.arange(row_count), Pipeline(rules, limits=limits))]
    if row_count < _FOLD_COUNT:
        raise EntailError(
            f"Fitting on folds needs at least {_FOLD_COUNT} rows, got {row_count}. "
            "Pass fitted rules as rules=."
        )
    ground_rules = Rules(rules.logic, metadata=rules.metadata)  # without terms that are no labels
    corrector = Corrector(ground_rules, mine, check_scores=False, limits=limits)
    matrix = scores.matrix if isinstance(scores, SparseScores) else scores
    folds = create_group_folds(find_duplicate_groups(matrix, labels), _FOLD_COUNT)
    models = []
    with progress.track_task("Fitting on folds", len(folds)) as advance, suppress_fit_messages():
        for train, test in folds:
            corrector.fit(scores.take(train), labels.take(train))
            models.append(HeldOutModel(test, get_pipeline(corrector.circuit_)))
            advance(1)
    return models


def compute_label_posteriors(
    models: list[HeldOutModel], scores: pd.DataFrame, labels: LabelMatrix, has_absent_scores: bool
) -> Iterator[tuple[IndexArray, FloatArray]]:
    """Yield chunks of row indices, with the probability that each of their labels is true."""
    chunk_size = max(_CHUNK_CELLS // len(labels.names), 1)
    chunks = [
        HeldOutModel(rows[start : start + chunk_size], pipeline)
        for rows, pipeline in models
        for start in range(0, len(rows), chunk_size)
    ]
    positive_count = labels.matrix.nnz
    negative_count = labels.count_known_rows().sum() - positive_count
    minority_count = max(min(positive_count, negative_count), 1)
    # Converts the noise rate to the false positive and false negative rates.
    rate_scales = minority_count / np.maximum([negative_count, positive_count], 1)

    def create_model(chunk: HeldOutModel) -> LabelNoiseModel:
        rows, pipeline = chunk
        return LabelNoiseModel(pipeline, scores.iloc[rows], labels.take(rows), has_absent_scores)

    sample = [create_model(chunk) for chunk in chunks[:_EM_CHUNK_COUNT]]
    sample_cells = minority_count * sum(len(model.observed) for model in sample) / len(scores)
    noise_rate = _PRIOR_NOISE_RATE
    for _ in range(_EM_ITERATIONS):
        expected_errors = sum(
            np.nansum(np.abs(model.compute_posteriors(*noise_rate * rate_scales) - model.observed))
            for model in sample
        )
        minority_errors = expected_errors / 2 + _PRIOR_NOISE_RATE * _PRIOR_CELL_COUNT
        noise_rate = min(minority_errors / (sample_cells + _PRIOR_CELL_COUNT), _MAX_NOISE_RATE)
    for index, chunk in enumerate(chunks):
        model = sample[index] if index < len(sample) else create_model(chunk)
        yield chunk.rows, model.compute_posteriors(*noise_rate * rate_scales)


class _SoftEvidenceOps(NumpyCircuitOps):
    """Runs the stages with log-likelihood ratios in place of given labels."""

    def apply_given(self, values: FloatArray, given: FloatArray) -> FloatArray:
        return values

    def to_log_odds(self, odds: FloatArray, given: FloatArray | None) -> FloatArray:
        log_odds = np.log(odds)
        if given is not None:
            log_odds[:, : given.shape[1]] += given
        return log_odds


class LabelNoiseModel:
    """The scores and the observed labels of one chunk of rows, under one pipeline.

    With `has_absent_scores`, a 0 in `scores` stands for an absent score.
    """

    def __init__(
        self, pipeline: Pipeline, scores: pd.DataFrame, labels: LabelMatrix, has_absent_scores: bool
    ) -> None:
        self._pipeline, self.observed = pipeline, labels.to_dense()
        self._columns = pd.Index(pipeline.labels).get_indexer(pd.Index(labels.names))
        batch = pipeline.read_dense(scores)
        self._scores = batch.to_matrix(len(batch.names))
        is_zero = self._scores[:, : len(pipeline.labels)] == 0
        self._is_absent = is_zero & (has_absent_scores or pipeline.rules.weights.zeros_are_absent)

    def compute_posteriors(
        self, false_positive_rate: float, false_negative_rate: float
    ) -> FloatArray:
        """Return P(label is true | scores, observed labels) under these observation error rates."""
        ratio_if_true = np.log((1 - false_negative_rate) / false_positive_rate)
        ratio_if_false = np.log(false_negative_rate / (1 - false_positive_rate))
        log_ratios = np.zeros(self._is_absent.shape)
        log_ratios[:, self._columns] = np.select(
            [self.observed == 1, self.observed == 0], [ratio_if_true, ratio_if_false]
        )
        posteriors, engine = np.empty_like(log_ratios), self._pipeline.engine
        is_projected = np.ones(len(posteriors), bool)
        if isinstance(engine, CircuitEngine):
            is_projected = self._is_absent.any(axis=1)  # as in `correct`
            if not is_projected.all():
                rows = ~is_projected
                posteriors[rows] = _run_circuit(engine, self._scores[rows], log_ratios[rows])
        if is_projected.any():
            prior_logits, projection = self._projection_inputs
            probabilities = expit(prior_logits + log_ratios)[is_projected]
            posteriors[is_projected] = projection.correct_matrix(probabilities, None, None)
        return np.asarray(posteriors[:, self._columns])

    @cached_property
    def _projection_inputs(self) -> tuple[FloatArray, ProjectionEngine]:
        """The adjusted logits, and an engine for the stages after the adjustments."""
        engine = self._pipeline.engine
        engine = engine.projection_engine if isinstance(engine, CircuitEngine) else engine
        assert isinstance(engine, ProjectionEngine)
        scores, columns = self._scores[:, : len(self._pipeline.labels)], engine.adjusted_columns
        logits = np.log(NUMPY_OPS.odds(scores))
        if len(columns):
            logits[:, columns] = engine.transform.compute_logits(NUMPY_OPS, scores[:, columns])
        # The weights do not model absent scores, so their prior is the observed positive rate.
        is_absent = self._is_absent[:, self._columns] & ~np.isnan(self.observed)
        rates = (np.nansum(self.observed * is_absent, axis=0) + 0.5) / (is_absent.sum(axis=0) + 1)
        logits[:, self._columns] = np.where(is_absent, logit(rates), logits[:, self._columns])
        remaining_stages = copy(engine)
        remaining_stages.adjusted_columns = np.empty(0, np.intp)
        return logits, remaining_stages


def _run_circuit(engine: CircuitEngine, scores: FloatArray, log_ratios: FloatArray) -> FloatArray:
    """Run the stages on `scores`, a copy that may be changed, with `log_ratios` as evidence."""
    label_count = log_ratios.shape[1]
    stages = engine.get_stages(has_leaks=scores.shape[1] > label_count)
    # A label with no rule and no weight bypasses the circuit, so its score takes the evidence.
    free = stages.circuit.graph.find_free_labels(label_count)
    free = free[~stages.transform.weighted[free]]
    scores[:, free] = expit(np.log(NUMPY_OPS.odds(scores[:, free])) + log_ratios[:, free])
    return np.asarray(stages.correct(_SoftEvidenceOps(), scores, log_ratios)[:, :label_count])
