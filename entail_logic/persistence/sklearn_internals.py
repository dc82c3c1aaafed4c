"""Packing, restoring and validating scikit-learn objects, which needs their private attributes.

scikit-learn follows a tree's indices with no bounds check, so each loaded tree is validated.
Private types are matched by name, so that this module imports under any scikit-learn release.
"""

import copy
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.ensemble import (
    BaseEnsemble,
    ExtraTreesClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.pipeline import Pipeline

_TREE = "sklearn.tree._tree.Tree"
_BOOSTED_TREE = "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor"
_LEAF_CHILD = -1

# In addition to skops' own list, which has scikit-learn's public estimators and arrays.
ALLOWED_TYPES = (
    _BOOSTED_TREE,
    _TREE,
    "numpy.dtype",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.feature_selection._univariate_selection.chi2",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.model_selection._split.KFold",
    "sklearn.model_selection._split.StratifiedKFold",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.utils._bunch.Bunch",
)

_FORESTS = (RandomForestClassifier, ExtraTreesClassifier)
# A value for each training row, and what boosting keeps of its `scoring`.
_TRAINING_ONLY_ATTRIBUTES = ("oob_decision_function_", "_scorer", "_raw_predict")
_SCALAR_TYPES = (str, int, float, type(None), np.generic)


class _NestedObject(NamedTuple):
    """An object inside a model, and what is known of the number of features that it receives."""

    value: Any
    feature_count: float  # as validated by the estimator that owns the object
    # An ensemble validates its input once for all members, so they may assume no more than this.
    max_feature_count: float


def pack_model(model: Any) -> Any:
    """Copy `model` without its training-only attributes, and concatenate a forest's trees.

    skops takes milliseconds for each object, so a few large arrays are much faster.
    """
    if type(model) is Pipeline:
        model = copy.copy(model)
        model.steps = [(name, pack_model(step)) for name, step in model.steps]
    if not isinstance(model, BaseEnsemble | HistGradientBoostingClassifier):
        return model
    model = copy.copy(model)
    for name in _TRAINING_ONLY_ATTRIBUTES:
        vars(model).pop(name, None)
    if type(model) not in _FORESTS:
        return model
    states = [member.tree_.__getstate__() for member in model.estimators_]
    node_dtype = states[0]["nodes"].dtype
    model._sample_weight = None
    model.estimators_ = {
        "member": model.estimators_[0],
        "seeds": np.array([member.random_state for member in model.estimators_]),
        "depths": np.array([state["max_depth"] for state in states]),
        "sizes": np.array([state["node_count"] for state in states]),
        "nodes": np.concatenate([state["nodes"] for state in states], dtype=node_dtype),
        "values": np.concatenate([state["values"] for state in states]),
    }
    return model


def unpack_model(model: Any) -> None:
    """Reverse `pack_model`, in place."""
    if type(model) is Pipeline:
        for _, step in model.steps:
            unpack_model(step)
    if type(model) not in _FORESTS or isinstance(model.estimators_, list):
        return
    packed, model.estimators_ = model.estimators_, []
    template, boundaries = packed["member"], packed["sizes"].cumsum()[:-1]
    tree_class, arguments, _ = template.tree_.__reduce__()  # the arguments differ between releases
    for seed, depth, nodes, values in zip(
        packed["seeds"],
        packed["depths"],
        np.split(packed["nodes"], boundaries),
        np.split(packed["values"], boundaries),
        strict=True,
    ):
        member = object.__new__(type(template))
        vars(member).update(vars(template), random_state=int(seed))
        member.tree_ = tree_class(*arguments)
        state = {"max_depth": depth, "node_count": len(nodes), "nodes": nodes, "values": values}
        member.tree_.__setstate__(state)
        model.estimators_.append(member)


def add_missing_parameters(model: object) -> None:
    """Set each constructor parameter that an estimator inside `model` lacks to its default.

    An estimator from an older scikit-learn lacks newer parameters, and `get_params` needs them.
    """
    for nested in _iterate_objects(model):
        if isinstance(estimator := nested.value, BaseEstimator):
            for name, parameter in inspect.signature(type(estimator).__init__).parameters.items():
                if parameter.default is not parameter.empty and not hasattr(estimator, name):
                    setattr(estimator, name, parameter.default)


def validate_trees(model: object) -> None:
    """Raise `IndexError` if any tree inside `model` has a cycle or an index out of bounds."""
    for value, feature_count, _ in _iterate_objects(model):
        type_name = f"{type(value).__module__}.{type(value).__name__}"
        if type_name == _TREE:
            _validate_tree(value, feature_count)
        elif type_name == _BOOSTED_TREE:
            _validate_boosted_tree(value, feature_count)


def _iterate_objects(model: object) -> Iterator[_NestedObject]:
    """Yield every object that is reachable from `model`, except scalars and classes."""
    pending, visited = [_NestedObject(model, 0, math.inf)], set()
    while pending:
        nested = pending.pop()
        value, feature_count, max_feature_count = nested
        key = (id(value), feature_count, max_feature_count)
        if key in visited or isinstance(value, type):
            continue
        visited.add(key)
        yield nested
        if hasattr(value, "__dict__") and not isinstance(value, Mapping):
            feature_count = min(vars(value).get("n_features_in_", 0), max_feature_count)
            max_feature_count = feature_count if isinstance(value, BaseEnsemble) else math.inf
        pending += [
            _NestedObject(child, feature_count, max_feature_count)
            for child in _get_children(value)
            if not isinstance(child, _SCALAR_TYPES)
        ]


def _get_children(value: object) -> Iterable[object]:
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype == object else ()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    return getattr(value, "__dict__", {}).values()


def _validate_tree(tree: Any, feature_count: float) -> None:
    if tree.node_count != tree.capacity:
        raise IndexError("a tree's size does not match its nodes")
    nodes = tree.__getstate__()["nodes"]
    left, right = nodes["left_child"], nodes["right_child"]
    feature_count = min(feature_count, tree.n_features)
    _validate_nodes(left != _LEAF_CHILD, left, right, nodes["feature"], feature_count)


def _validate_boosted_tree(tree: Any, feature_count: float) -> None:
    nodes = tree.nodes
    is_split = nodes["is_leaf"] == 0
    _validate_nodes(is_split, nodes["left"], nodes["right"], nodes["feature_idx"], feature_count)
    bitset_indices = nodes["bitset_idx"][is_split & (nodes["is_categorical"] != 0)]
    if (bitset_indices >= len(tree.raw_left_cat_bitsets)).any():
        raise IndexError("a tree has a category set index out of bounds")


def _validate_nodes(
    is_split: NDArray[np.bool_],
    left: NDArray[Any],
    right: NDArray[Any],
    feature: NDArray[Any],
    feature_count: float,
) -> None:
    """Require children to come after their parent, which excludes cycles."""
    node_count = len(left)
    is_valid = np.minimum(left, right) > np.arange(node_count)
    is_valid &= np.maximum(left, right) < node_count
    is_valid &= (feature >= 0) & (feature < feature_count)
    if not node_count or (is_split & ~is_valid).any():
        raise IndexError("a tree has a node or feature index out of bounds")
