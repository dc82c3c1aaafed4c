"""One binary classifier for each label and leak, and its out-of-fold probabilities."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import BaseEstimator, clone
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.model_selection import KFold
from sklearn.pipeline import Pipeline
from sklearn.utils import check_random_state
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from entail_logic.data.features import take_rows
from entail_logic.data.folds import Fold
from entail_logic.data.labels import LabelMatrix
from entail_logic.logic.relations import Leak
from entail_logic.utils import progress
from entail_logic.utils.errors import EntailError
from entail_logic.weights.ops import FloatArray, IndexArray

type BinaryTarget = NDArray[Any]  # for each row: 1, 0, or NaN where unknown
type BinaryModel = BaseEstimator | float  # a float is the probability of a constant target
type RandomSeed = int | np.random.RandomState | None

_FORESTS = (RandomForestClassifier, ExtraTreesClassifier)
# An out-of-bag estimate uses about a third of the trees, which is too noisy in a smaller forest.
_MIN_TREES_FOR_OUT_OF_BAG = 50


class BaseModels(NamedTuple):
    """Classifiers by label or leak name, and their out-of-fold probabilities if requested."""

    estimators: dict[str, BinaryModel]
    held_out: pd.DataFrame | None


def create_base_estimator(
    estimator: BaseEstimator | None, random_state: RandomSeed
) -> BaseEstimator:
    """Clone `estimator`, or create the default forest, and seed it where it has no seed."""
    estimator = RandomForestClassifier() if estimator is None else clone(estimator)
    if not _is_parameter_search(estimator):  # a search may choose whether there are probabilities
        _validate_has_probabilities(estimator)
    if random_state is None:
        return estimator
    if not isinstance(random_state, Integral):
        random_state = check_random_state(random_state).randint(2**31 - 1)
    unset_seeds = [
        name
        for name, value in estimator.get_params().items()
        if value is None and name.rpartition("__")[2] == "random_state"
    ]
    return estimator.set_params(**dict.fromkeys(unset_seeds, random_state))


def get_label_targets(labels: LabelMatrix) -> dict[str, BinaryTarget]:
    """Return each label's column."""
    cells = labels.by_column.astype(bool).toarray() if labels.unknown is None else labels.to_dense()
    return dict(zip(labels.names, cells.T, strict=True))


def compute_leak_targets(leaks: Iterable[Leak], labels: LabelMatrix) -> dict[str, BinaryTarget]:
    """Evaluate each leak's condition on each row."""
    targets = {}
    for leak in leaks:
        is_true, is_false = labels.evaluate(leak.target)
        targets[leak.name] = np.where(is_true | is_false, is_true, np.nan)
    return targets


def fit_models(
    estimator: BaseEstimator,
    X: Any,
    targets: Mapping[str, BinaryTarget],
    *,
    cv: int | Sequence[Fold] | None = None,
    sample_weight: FloatArray | None = None,
    groups: IndexArray | None = None,
    n_jobs: int | None = None,
) -> BaseModels:
    """Train a clone of `estimator` for each target, on the rows where that target is known.

    With `cv`, each row also gets a probability from a model that did not train on it, or NaN if no
    fold tests it. If `cv` is a number, a forest uses its out-of-bag estimate in place of folds.
    """
    fit_parameters = _get_fit_parameters(estimator, sample_weight, groups)
    jobs = (delayed(_fit_target)(estimator, X, y, cv, fit_parameters) for y in targets.values())
    estimators, held_out = {}, {}
    with progress.track_task("Training classifiers", len(targets)) as advance:
        results = Parallel(n_jobs, return_as="generator")(jobs)
        for name, result in zip(targets, results, strict=True):
            estimators[name], held_out[name] = result
            advance(1)
    return BaseModels(estimators, None if cv is None else pd.DataFrame(held_out))


def predict_models(
    estimators: Mapping[str, BinaryModel], X: Any, n_jobs: int | None = None
) -> pd.DataFrame:
    """Compute each model's probability that its target is true, in a column for each name."""
    jobs = (delayed(_predict_positive)(model, X) for model in estimators.values())
    columns = Parallel(n_jobs, prefer="threads")(jobs)
    return pd.DataFrame(dict(zip(estimators, columns, strict=True)))


def _fit_target(
    estimator: BaseEstimator,
    X: Any,
    target: BinaryTarget,
    cv: int | Sequence[Fold] | None,
    fit_parameters: Mapping[str, NDArray[Any]],
) -> tuple[BinaryModel, FloatArray]:
    """Return the model that is trained on all rows, and the out-of-fold probabilities."""
    is_known, all_rows = ~np.isnan(target), np.arange(len(target))
    base_rate = float(target[is_known].sum() / max(is_known.sum(), 1))

    def fit_on_rows(estimator: BaseEstimator, rows: IndexArray) -> BinaryModel:
        rows = rows[is_known[rows]]
        if not 0 < target[rows].sum() < len(rows):
            return float(target[rows].any())
        features = X if np.array_equal(rows, all_rows) else take_rows(X, rows)
        parameters = {name: values[rows] for name, values in fit_parameters.items()}
        model = clone(estimator).fit(features, target[rows].astype(int), **parameters)
        _validate_has_probabilities(model)
        return model

    if cv is None or base_rate in (0, 1):
        return fit_on_rows(estimator, all_rows), np.full(len(target), base_rate)
    held_out = np.full(len(target), np.nan)
    if isinstance(cv, int) and not fit_parameters and _has_out_of_bag_estimate(estimator):
        model = fit_on_rows(clone(estimator).set_params(oob_score=True), all_rows)
        votes = vars(model).pop("oob_decision_function_")  # a saved model must hold no row
        held_out[is_known] = np.where(votes.any(axis=1), votes[:, 1], base_rate)
        if not is_known.all():
            held_out[~is_known] = _predict_positive(model, take_rows(X, all_rows[~is_known]))
        return model, held_out
    if isinstance(cv, int):
        cv = list(KFold(min(cv, len(target)), shuffle=True, random_state=0).split(target))
    for train_rows, test_rows in cv:
        model = fit_on_rows(estimator, train_rows)
        if isinstance(model, float):  # all rows of one class are in the test set
            model = base_rate
        if len(test_rows):
            held_out[test_rows] = _predict_positive(model, take_rows(X, test_rows))
    return fit_on_rows(estimator, all_rows), held_out


def _predict_positive(model: BinaryModel, X: Any) -> FloatArray:
    if isinstance(model, float):
        return np.full(X.shape[0], model)
    return np.asarray(model.predict_proba(X), float)[:, 1]


def _has_out_of_bag_estimate(estimator: BaseEstimator) -> bool:
    is_forest = isinstance(estimator, _FORESTS)
    return is_forest and estimator.bootstrap and estimator.n_estimators >= _MIN_TREES_FOR_OUT_OF_BAG


def _is_parameter_search(estimator: BaseEstimator) -> bool:
    """Whether `estimator`, or a pipeline's last step, is like `GridSearchCV`."""
    if isinstance(estimator, Pipeline):
        return _is_parameter_search(estimator[-1])
    return hasattr(estimator, "refit") and hasattr(estimator, "estimator")


def _validate_has_probabilities(estimator: BaseEstimator) -> None:
    if not hasattr(estimator, "predict_proba"):
        raise EntailError(
            f"estimator= is a {type(estimator).__name__}, which gives no probabilities. Choose a "
            "classifier with predict_proba, or wrap this one in CalibratedClassifierCV."
        )


def _get_fit_parameters(
    estimator: BaseEstimator, sample_weight: FloatArray | None, groups: IndexArray | None
) -> dict[str, NDArray[Any]]:
    """Return the per-row keyword arguments of `estimator.fit`."""
    parameters: dict[str, NDArray[Any]] = {}
    if sample_weight is not None and (keyword := _find_weight_keyword(estimator)):
        parameters[keyword] = sample_weight
    if groups is not None and (keyword := _find_groups_keyword(estimator)):
        parameters[keyword] = groups
    return parameters


def _find_weight_keyword(estimator: BaseEstimator) -> str | None:
    """Return the keyword that passes `sample_weight`, or None if `estimator` declines it."""
    if get_config()["enable_metadata_routing"]:
        return "sample_weight" if _is_weight_routed(estimator) else None
    if isinstance(estimator, Pipeline):
        step_name, step = estimator.steps[-1]
        return f"{step_name}__{_find_weight_keyword(step)}"
    if _is_parameter_search(estimator):  # it forwards its keywords unchanged
        return _find_weight_keyword(estimator.estimator)
    parameters = inspect.signature(estimator.fit).parameters.values()
    accepts_any_keyword = any(item.kind is item.VAR_KEYWORD for item in parameters)
    if not (accepts_any_keyword or has_fit_parameter(estimator, "sample_weight")):
        raise EntailError(
            f"{type(estimator).__name__} takes no sample_weight=. Omit it, or choose another "
            "estimator=."
        )
    return "sample_weight"


def _is_weight_routed(estimator: BaseEstimator) -> bool:
    """Whether metadata routing passes `sample_weight` to `estimator` or to one of its steps."""
    mapping = MethodMapping().add(caller="fit", callee="fit")
    router = MetadataRouter("EntailClassifier").add(estimator=estimator, method_mapping=mapping)
    try:
        routed = router.route_params(caller="fit", params={"sample_weight": np.ones(1)})
    except UnsetMetadataPassedError:
        return True  # a single classifier takes it, and a pipeline raises this error again in `fit`
    return bool(routed.estimator.fit)


def _find_groups_keyword(estimator: BaseEstimator) -> str | None:
    """Return the keyword that passes `groups` to an inner group splitter, if there is one."""
    if get_config()["enable_metadata_routing"]:
        return "groups" if get_routing_for_object(estimator).consumes("fit", ["groups"]) else None
    if isinstance(estimator, Pipeline):
        step_name, step = estimator.steps[-1]
        keyword = _find_groups_keyword(step)
        return keyword and f"{step_name}__{keyword}"
    if not _is_parameter_search(estimator):
        return None
    return "groups" if get_routing_for_object(estimator.cv).consumes("split", ["groups"]) else None
