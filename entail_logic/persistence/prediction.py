"""A saved model's predictions for the rows of a file, as a table."""

import logging
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from entail_logic.data.alignment import align_rows, has_ids
from entail_logic.data.containers import to_array
from entail_logic.data.labels import LabelMatrix
from entail_logic.inference.circuit import Circuit, compile, get_pipeline
from entail_logic.io.datasets.loader import Features
from entail_logic.persistence.archive import open_archive
from entail_logic.persistence.portable import PortableClassifier, read_portable
from entail_logic.utils.errors import EntailError
from entail_logic.utils.files import FilePath
from entail_logic.utils.limits import Limits
from entail_logic.weights.ops import FloatArray

log = logging.getLogger(__name__)

type ModelQuery = Literal["correct", "decide", "most_probable"]  # methods of `Circuit`


class Predictor:
    """A saved classifier, opened for prediction. With portable arrays, `model` is not loaded."""

    def __init__(
        self,
        path: FilePath,
        *,
        trusted: Iterable[str] = (),
        limits: Limits | None = None,
        threads: int | None = None,
    ) -> None:
        self.threads = threads
        self.model: Any = None
        self.circuit: Circuit | None = None  # a credal model has none
        self._portable: dict[str, PortableClassifier] = {}
        with open_archive(path) as archive:
            manifest = archive.manifest
            _validate_takes_named_features(manifest)
            self.feature_names: list[str] = manifest["feature_names"]
            self.labels: list[str] = manifest["labels"]
            self._classes = np.array(manifest.get("classes", [[0, 1]]))
            if "portable" in manifest and not archive.has_edited_rules():
                self._portable = read_portable(archive)
                self.circuit = compile(archive.read_rules(), limits=limits, threads=threads)
                return
        from entail_logic.persistence.models import load_model  # imports scikit-learn

        self.model = load_model(path, trusted=trusted, limits=limits, threads=threads)
        self.circuit = getattr(self.model, "circuit_", None)

    def predict_table(
        self, features: Features, query: ModelQuery = "correct", given: LabelMatrix | None = None
    ) -> pd.DataFrame:
        """Return any ids and, for each label, a probability, a credal decision, or 0 and 1."""
        if self.circuit is None:
            if given is not None:
                raise EntailError("A credal model has no rules, so it takes no given=.")
            predict = self.model.predict_credal if query == "correct" else self.model.predict
            values = predict(features.X)
        else:
            values = self._run_query(self.circuit, features, query, given)
        table = pd.DataFrame(values, features.ids, self.labels)
        return table if features.ids is None else table.reset_index()

    def _run_query(
        self, circuit: Circuit, features: Features, query: ModelQuery, given: LabelMatrix | None
    ) -> NDArray[Any]:
        log.info(get_pipeline(circuit).describe())
        given_table = None if given is None else _align_given(given, features)
        scores = self._predict_scores(circuit.labels + circuit.leaks, features.X)
        values = getattr(circuit, query)(scores, given=given_table, threads=self.threads)
        values = values[:, : len(self.labels)]
        is_binary_classifier = self._classes.ndim == 1
        return self._classes[values] if is_binary_classifier and query != "correct" else values

    def _predict_scores(self, names: list[str], X: Any) -> FloatArray:
        if self.model is None:
            columns = [self._portable[name].predict_positive(X, self.threads) for name in names]
            return np.column_stack(columns)
        from entail_logic.estimators.base_models import predict_models  # imports scikit-learn

        classifiers = {name: self.model.estimators_[name] for name in names}
        if any(hasattr(classifier, "feature_names_in_") for classifier in classifiers.values()):
            X = pd.DataFrame(to_array(X), columns=self.feature_names, copy=False)
        return predict_models(classifiers, X, self.threads or -1).to_numpy()


def _validate_takes_named_features(manifest: dict[str, Any]) -> None:
    if manifest["kind"] == "Corrector":
        raise EntailError(
            "This model corrects probabilities and reads no features. Write its rule file with "
            "`entail-logic rules`, and give that to `entail-logic correct`."
        )
    if "feature_names" not in manifest:
        raise EntailError(
            "This model was fitted on unnamed features, so a file's columns cannot be matched to "
            "them. Fit it on a DataFrame or with `entail-logic fit`, or predict from Python."
        )


def _align_given(given: LabelMatrix, features: Features) -> pd.DataFrame:
    """Return `given` in the order of the features. With ids, it may have only some rows."""
    cells = np.full((features.X.shape[0], len(given.names)), np.nan)
    row_ids = features.ids if has_ids(features.ids) else len(cells)
    owners = "the given labels", "the features"
    cells[align_rows(given.index, row_ids, owners, allow_extra_rows=True, hint="")] = (
        given.to_dense()
    )
    return pd.DataFrame(cells, columns=list(given.names))
