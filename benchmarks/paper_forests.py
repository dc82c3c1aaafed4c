"""The folds and forests of the paper's experiments, whose predictions are cached on disk."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import KFold

from entail_logic.estimators.base_models import (
    compute_leak_targets,
    fit_models,
    get_label_targets,
    predict_models,
)
from entail_logic.utils.files import write_atomically

CACHE_DIRECTORY = Path(__file__).parent / ".cache" / "paper"
FOLD_COUNT = 10
FOREST = RandomForestClassifier(10, criterion="entropy", max_features="log2", random_state=0)


def create_folds(row_count):
    """Return the (training rows, test rows) of each fold."""
    return list(KFold(FOLD_COUNT, shuffle=True, random_state=0).split(np.arange(row_count)))


def predict_with_forests(name, fold, X, labels, leaks):
    """Return a column per label and leak on the fold's test rows. Columns are cached by name."""
    train, test = create_folds(X.shape[0])[fold]
    path = CACHE_DIRECTORY / f"{name}-{fold}.parquet"
    cached = pd.read_parquet(path) if path.exists() else pd.DataFrame(index=range(len(test)))
    training = labels.take(train)
    targets = get_label_targets(training) | compute_leak_targets(leaks, training)
    if missing := {column: target for column, target in targets.items() if column not in cached}:
        forests = fit_models(FOREST, _to_dense(X[train]), missing).estimators
        cached = pd.concat([cached, predict_models(forests, _to_dense(X[test]))], axis=1)
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            cached.to_parquet(temporary_path)
    return cached[list(targets)]


def _to_dense(X):
    """Trees grow two or three times faster on dense columns than on sparse ones."""
    X = X.astype(np.float32)
    return X.toarray(order="F") if sparse.issparse(X) else np.asfortranarray(X)
