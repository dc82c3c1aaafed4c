"""Reading the features and targets that users pass to an estimator."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils import check_array
from sklearn.utils.multiclass import type_of_target

from entail_logic.data.alignment import align_rows, match_names, validate_row_ids
from entail_logic.data.containers import get_index, get_row_ids, is_table, to_eager_frame
from entail_logic.data.labels import LabelMatrix, read_labels, to_label_matrix
from entail_logic.utils.errors import EntailError, format_names

_OWNERS = ("the features", "the labels")


def validate_features(X: Any) -> Any:
    """Return features that `take_rows` can index. Tables and documents are left as they are."""
    if hasattr(X, "columns") or hasattr(X, "iloc"):
        return X
    if isinstance(X, list | tuple | np.ndarray) and all(isinstance(row, str | dict) for row in X):
        return np.asarray(X, object)
    return check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False, allow_nd=True)


def take_rows(X: Any, rows: NDArray[np.integer]) -> Any:
    """Select rows of the features from `validate_features`."""
    if hasattr(X, "iloc"):
        return X.iloc[rows]
    return to_eager_frame(X)[rows].to_native() if hasattr(X, "columns") else X[rows]


def align_labels(X: Any, labels: LabelMatrix) -> LabelMatrix:
    """Reorder the rows of `labels` to match the features."""
    return labels.take(align_rows(get_row_ids(X), labels.index, _OWNERS))


def read_targets(y: Any) -> tuple[LabelMatrix, NDArray[Any] | None]:
    """Read the labels and, if `y` is a single column of two classes, those classes."""
    if y is None:
        raise EntailError("Fitting requires y to be passed, but the target y is None.")
    if not hasattr(y, "shape") and hasattr(y, "__array__"):
        y = np.asarray(y)
    is_flat = isinstance(y, list | tuple) or len(getattr(y, "shape", ())) == 1
    if is_flat and all(map(np.isscalar, y)):
        cells = np.asarray(y)
    elif isinstance(y, np.ndarray) and y.shape[1:] == (1,) and not np.isin(y, (0, 1)).all():
        cells = y[:, 0]
    else:
        return to_label_matrix(y), None
    try:
        kind = type_of_target(cells, "y", raise_unknown=True)
    except ValueError as error:
        raise EntailError(f"y is not a column of classes. {error}") from error
    if kind != "binary":
        raise EntailError(
            f"Only binary classification is supported for a single column, but y is {kind}. "
            "Give a 0/1 column for each label."
        )
    classes, class_indices = np.unique(cells, return_inverse=True)
    if len(classes) == 1 and classes[0] == 1:  # a label that is always true is active
        classes, class_indices = np.array([0, 1], classes.dtype), class_indices + 1
    return to_label_matrix(pd.DataFrame(class_indices, get_index(y))), classes


def compute_exact_match(model: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """Compute a classifier's `score`: the fraction of rows with every known label right."""
    validate_row_ids(get_index(X), get_index(y), _OWNERS)
    predicted = model.predict(X)
    if predicted.ndim == 1:
        classes = np.ravel(y)[align_rows(get_row_ids(X), get_row_ids(y), _OWNERS)]
        return float(np.average(predicted == classes, weights=sample_weight))
    labels = align_labels(X, read_labels(y))
    truth, default_names = labels.to_dense(), tuple(map(str, range(predicted.shape[1])))
    if not (
        truth.shape == predicted.shape and default_names in (labels.names, tuple(model.labels_))
    ):
        columns = match_names(model.labels_, labels.names, "The labels")
        if is_table(y) and (missing := [name for name in model.labels_ if name not in columns]):
            raise EntailError(f"The labels have no column {format_names(missing)}. Add it.")
        if not columns and labels.names:
            raise EntailError(f"None of these labels is the model's: {format_names(labels.names)}.")
        truth = np.zeros(predicted.shape)  # a tag that no row lists is false
        truth[:, [name in columns for name in model.labels_]] = labels.to_dense()[
            :, [*columns.values()]
        ]
    return float(np.average((truth != 1 - predicted).all(axis=1), weights=sample_weight))
