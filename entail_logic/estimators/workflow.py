"""Training and refitting models on a loaded `Dataset`."""

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from entail_logic.data.containers import to_array
from entail_logic.estimators.base import RulesParameter
from entail_logic.estimators.classifier import EntailClassifier
from entail_logic.io.datasets.features import Matrix, build_feature_matrix
from entail_logic.io.datasets.loader import Dataset
from entail_logic.rules.loader import to_rules
from entail_logic.utils.errors import EntailError, ParameterError


def create_estimator(name: str | None, X: Matrix, random_state: int) -> Pipeline | None:
    """Create the named base classifier for features like `X`. None is the default forest."""
    if name == "logistic":
        # Scaling would amplify rare words, so sparse features are not scaled.
        scaler = StandardScaler() if isinstance(X, np.ndarray) else "passthrough"
        imputer = SimpleImputer(keep_empty_features=True)
        return make_pipeline(imputer, scaler, LogisticRegression(max_iter=1000))
    if name == "boosting":
        to_dense = make_column_transformer(("passthrough", slice(0, None)), sparse_threshold=0)
        return make_pipeline(to_dense, HistGradientBoostingClassifier(random_state=random_state))
    return None


def get_features(dataset: Dataset) -> Matrix:
    """Return `dataset.X`, or raise if the data set has only labels."""
    if not dataset.feature_names:
        raise EntailError(
            f"{dataset.raw_features.origin} has labels but no features to learn from. Add feature "
            "columns or, if you have a model already, give its scores to `mine` or `evaluate`."
        )
    return dataset.X


def fit_dataset(model: BaseEstimator, dataset: Dataset) -> None:
    """Fit `model`, and record the feature names, which a sparse matrix does not have."""
    model.fit(get_features(dataset), dataset.label_matrix)
    model.feature_names_in_ = np.array(dataset.feature_names, object)


def refit_dataset(
    model: BaseEstimator,
    rules: RulesParameter,
    dataset: Dataset | None,
    metric: str | None,
    precision: float | None,
) -> None:
    """Give a loaded classifier other rules or another decision target, and refit its weights.

    The target is `metric` and `precision` if either is given, or else the one that `rules` store,
    or else the model's.
    """
    has_new_target = metric is not None or precision is not None
    if not (rules or dataset or has_new_target):
        raise ParameterError(
            "There is nothing to change. Pass rules=, dataset=, metric= or precision=."
        )
    if not isinstance(model, EntailClassifier):
        raise EntailError(
            f"This model is a {type(model).__name__}, which keeps no rows to fit on. For a "
            "Corrector's rule file, use `entail-logic rules`, then `mine --no-mine`."
        )
    if has_new_target and model.method == "paper":
        raise EntailError(
            "This model uses the paper's method, which has no thresholds, so metric= and "
            "precision= have no effect. Fit a model with the default method."
        )
    new_rules = to_rules(rules) if rules else model.rules_
    stored_target = new_rules.weights.decision_target
    if has_new_target:
        model.set_params(metric=metric, precision=precision)
    elif stored_target and model.method != "paper":
        model.set_params(metric=stored_target.metric, precision=stored_target.precision)
    if dataset is None:
        model.set_rules(new_rules)
        return

    feature_names = getattr(model, "feature_names_in_", None)
    if feature_names is None:
        raise EntailError("This model was fitted on unnamed features. Use set_rules in Python.")
    X = build_feature_matrix(dataset.raw_features, list(feature_names))
    if any(hasattr(classifier, "feature_names_in_") for classifier in model.estimators_.values()):
        X = pd.DataFrame(to_array(X), columns=feature_names)
    else:
        del model.feature_names_in_  # scikit-learn would warn that the matrix has no names
    model.set_rules(new_rules, X, dataset.label_matrix)
    model.feature_names_in_ = feature_names
