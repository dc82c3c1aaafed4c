"""The folds and base models of the accuracy benchmark, whose predictions are cached on disk."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

import entail_logic as el
from benchmarks.rule_sets import DATA
from entail_logic.data.labels import LabelMatrix
from entail_logic.estimators.base_models import (
    compute_leak_targets,
    fit_models,
    get_label_targets,
    predict_models,
)
from entail_logic.utils.files import write_atomically

CACHE_DIRECTORY = Path(__file__).parent / ".cache" / "accuracy"
FOLD_COUNT = 5
BASE_MODELS = {
    "forest": RandomForestClassifier(100, random_state=0),
    "logistic": LogisticRegression(max_iter=1000),
    "boosting": GradientBoostingClassifier(
        n_estimators=50, learning_rate=0.15, max_features="sqrt", random_state=0
    ),
}


class ScoredFold(NamedTuple):
    """Training labels with their held-out probabilities; test labels with theirs."""

    name: str
    base: str
    fold_index: int
    seed: int
    labels: LabelMatrix
    test_labels: np.ndarray
    held_out: pd.DataFrame = None
    test: pd.DataFrame = None


@cache
def load_features_and_labels(name):
    data = el.load_dataset(sorted((DATA / name).glob("*.arff.gz"), reverse=True))
    return data.X, data.label_matrix


def split_rows(row_count, fold_index, seed):
    return list(KFold(FOLD_COUNT, shuffle=True, random_state=seed).split(np.arange(row_count)))[
        fold_index
    ]


def score_fold(name, base, fold_index, seed):
    _, labels = load_features_and_labels(name)
    train, test = split_rows(len(labels.index), fold_index, seed)
    fold = ScoredFold(
        name, base, fold_index, seed, labels.take(train), labels.matrix[test].toarray()
    )
    held_out, test_scores = _predict_targets(fold, get_label_targets(fold.labels))
    return fold._replace(held_out=held_out, test=test_scores)


def predict_leaks(fold, leaks):
    return _predict_targets(fold, compute_leak_targets(leaks, fold.labels))


def _predict_targets(fold, targets):
    """Return held-out and test probabilities of the targets, which are cached by name."""
    X, _ = load_features_and_labels(fold.name)
    train, test = split_rows(X.shape[0], fold.fold_index, fold.seed)
    path = CACHE_DIRECTORY / f"{fold.name}-{fold.base}-{fold.seed}-{fold.fold_index}.parquet"
    cached = pd.read_parquet(path) if path.exists() else pd.DataFrame(index=range(X.shape[0]))
    if missing := {column: target for column, target in targets.items() if column not in cached}:
        models = fit_models(BASE_MODELS[fold.base], X[train], missing, cv=5)
        rows = [models.held_out, predict_models(models.estimators, X[test])]
        cached = cached.join(pd.concat(rows, ignore_index=True))
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            cached.to_parquet(temporary_path)
    requested = cached[list(targets)]
    return requested[: len(train)], requested[len(train) :].reset_index(drop=True)
