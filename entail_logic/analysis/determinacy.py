"""`evaluate_credal`: how often the credal classifier decides, and the accuracy elsewhere."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.model_selection import KFold

from entail_logic.analysis.plots import to_printable
from entail_logic.credal.classifier import NaiveCredalClassifier
from entail_logic.credal.features import read_features
from entail_logic.data.features import align_labels, take_rows
from entail_logic.data.labels import UNDECIDED, to_label_matrix
from entail_logic.utils import progress
from entail_logic.utils.errors import EntailError
from entail_logic.utils.files import FilePath, write_atomically

_MAX_PLOTTED_LABELS = 50
_MAX_NAME_LENGTH = 40
_BAR_HEIGHT = 0.27
_BARS = {  # column: (display name, color)
    "determinacy": ("determinacy", "#b0b0b0"),
    "accuracy_decided": ("accuracy, decided", "#0072b2"),
    "accuracy_undecided": ("accuracy, undecided", "#e69f00"),
}


@dataclass(frozen=True, eq=False)
class Determinacy:
    """The result of `evaluate_credal`. Printing it shows a table.

    Attributes
    ----------
    per_label : pandas.DataFrame of shape (n_labels, 4)
        `determinacy` is the fraction of rows in which the label is decided. `accuracy_decided` and
        `accuracy_undecided` are the precise model's accuracy on those rows and on the others, or
        NaN if there are none. `undecided` is the number of undecided rows.
    pooled : pandas.Series of shape (4,)
        The same statistics over all labels.
    """

    per_label: pd.DataFrame
    pooled: pd.Series

    def __str__(self) -> str:
        table = pd.concat([self.per_label, self.pooled.to_frame("(pooled)").T])
        table = table.astype({"undecided": int})
        table.columns = [*(name for name, _ in _BARS.values()), "undecided rows"]
        return table.to_string(float_format="{:.3f}".format, na_rep="-")

    def plot(self, path: FilePath) -> None:
        """Write a bar chart of the 50 labels that are most often undecided.

        Parameters
        ----------
        path : str or path-like
            The `.png`, `.svg` or `.pdf` file to create or replace.

        Raises
        ------
        EntailError
            If `path` has another suffix, or cannot be written.
        """
        from matplotlib.figure import Figure  # slow to import

        suffix = Path(path).suffix
        if suffix.lower() not in (".png", ".svg", ".pdf"):
            raise EntailError(f"Cannot plot to {path}. End the name in .png, .svg or .pdf.")
        table, title = self.per_label, "Credal decisions, and the precise model's accuracy"
        if len(table) > _MAX_PLOTTED_LABELS:
            title += f"\nthe {_MAX_PLOTTED_LABELS} least determinate of {len(table):,} labels"
            table = table.nlargest(_MAX_PLOTTED_LABELS, "undecided")
        figure = Figure(figsize=(8, 1.4 + 0.45 * len(table)), layout="constrained")
        axes = figure.subplots()
        positions = np.arange(len(table))
        for offset, (column, (name, color)) in enumerate(_BARS.items(), start=-1):
            centers = positions + offset * _BAR_HEIGHT
            axes.barh(centers, table[column], _BAR_HEIGHT, label=name, color=color)
        names = [to_printable(name, _MAX_NAME_LENGTH) for name in table.index]
        axes.set_yticks(positions, names, parse_math=False)
        axes.set(xlim=(0, 1), ylim=(len(table) - 0.5, -0.5), title=title, xlabel="fraction of rows")
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, format=suffix[1:], dpi=150)


def evaluate_credal(
    X: Any,
    Y: Any,
    *,
    estimator: NaiveCredalClassifier | None = None,
    folds: int = 10,
    random_state: int | None = 0,
) -> Determinacy:
    """Cross-validate the credal classifier on shuffled folds.

    Parameters
    ----------
    X : table, array or sparse matrix of shape (n_rows, n_features)
        The features.
    Y : table or array-like of shape (n_rows, n_labels), or list of sets
        The true labels. NaN is an unknown label, which is not scored.
    estimator : NaiveCredalClassifier, optional
        The classifier, which is cloned. The default has default parameters.
    folds : int, default=10
        The number of folds, from 2 to `n_rows`.
    random_state : int or None, default=0
        The seed of the folds.

    Returns
    -------
    Determinacy
        The fraction of decided rows, and the precise model's accuracies, by label and pooled.

    Raises
    ------
    EntailError
        If `folds` is out of range, or the rows of `X` and `Y` do not match.

    Examples
    --------
    >>> X, Y = [[0], [1]] * 10, [[1, 0], [0, 1]] * 10
    >>> float(evaluate_credal(X, Y).pooled["determinacy"])
    1.0
    """
    X = read_features(X)
    labels, row_count = align_labels(X, to_label_matrix(Y)), X.shape[0]
    if not 2 <= folds <= row_count:
        raise EntailError(
            f"folds= must be 2 or more, and at most the number of rows ({row_count:,}), "
            f"got {folds}."
        )
    model = NaiveCredalClassifier() if estimator is None else clone(estimator)
    counts = np.zeros((4, len(labels.names)), int)
    with progress.track_task("Cross-validating", folds) as advance:
        for train, test in KFold(folds, shuffle=True, random_state=random_state).split(X):
            model.fit(take_rows(X, train), labels.take(train))
            targets, features = labels.take(test).to_dense(), take_rows(X, test)
            is_known, is_correct = ~np.isnan(targets), model.predict(features) == targets
            is_undecided = is_known & (model.predict_credal(features) == UNDECIDED)
            masks = [is_known, is_undecided, is_correct & ~is_undecided, is_correct & is_undecided]
            counts += np.sum(masks, axis=1)
            advance(1)
    per_label = _compute_statistics(counts, pd.Index(labels.names, name="label"))
    per_label.attrs["for_spreadsheets"] = True  # `write_table` then escapes labels such as "=1+1"
    pooled = _compute_statistics(counts.sum(axis=1, keepdims=True), pd.Index(["pooled"]))
    return Determinacy(per_label, pooled.iloc[0])


def _compute_statistics(counts: NDArray[np.int64], index: pd.Index) -> pd.DataFrame:
    known, undecided, correct_decided, correct_undecided = (pd.Series(row, index) for row in counts)
    return pd.DataFrame(
        {
            "determinacy": 1 - undecided / known,
            "accuracy_decided": correct_decided / (known - undecided),
            "accuracy_undecided": correct_undecided / undecided,
            "undecided": undecided,
        }
    )
