"""Converting a classifier that skops has serialized to a `PortableClassifier`.

The serialized form is read as plain data, and no scikit-learn class is built. The conversion
therefore also works on files from a scikit-learn release whose classes have since changed.
"""

import io
import json
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from entail_logic.persistence.portable import PortableClassifier
from entail_logic.weights.ops import FloatArray

# A node's feature, children, direction for a missing value, and threshold.
_TREE_FIELDS = ("feature", "left_child", "right_child", "missing_go_to_left", "threshold")
_HISTOGRAM_TREE_FIELDS = ("feature_idx", "left", "right", "missing_go_to_left", "num_threshold")


class SerializedObject(NamedTuple):
    """An object in a skops file. `class_name` is empty unless the class is scikit-learn's."""

    class_name: str
    attributes: dict[str, Any]


def convert_to_portable(content: bytes, feature_count: int) -> PortableClassifier | None:
    """Convert a skops file, or return None if its classifier has no portable form."""
    with zipfile.ZipFile(io.BytesIO(content)) as file:
        model = _read_node(json.loads(file.read("schema.json")), file)
    if isinstance(model, float):
        return PortableClassifier(feature_count, model)
    steps = [model]
    if model.class_name == "Pipeline":
        steps = [step for _, step in model.attributes["steps"] if not _is_identity(step)]
    *transformers, (class_name, attributes) = steps
    preprocessing = _convert_preprocessing(transformers, feature_count)
    if preprocessing is None or not _has_only_numeric_features(attributes, feature_count):
        return None
    match class_name:
        case "LogisticRegression":
            return _convert_linear(attributes, preprocessing)
        case "RandomForestClassifier" | "ExtraTreesClassifier":
            return _convert_forest(attributes["estimators_"], preprocessing)
        case "DecisionTreeClassifier" | "ExtraTreeClassifier":
            return _convert_forest([steps[-1]], preprocessing)
        case "GradientBoostingClassifier" if attributes["init"] is None:
            return _convert_gradient_boosting(attributes, preprocessing)
        case "HistGradientBoostingClassifier":
            return _convert_histogram_boosting(attributes, preprocessing)
    return None


def _read_node(node: dict[str, Any], file: zipfile.ZipFile) -> Any:
    """Read a node of skops' schema as numbers, arrays, containers and `SerializedObject`."""
    content: Any = node.get("content")
    match node["__loader__"]:
        case "JsonNode":
            return json.loads(content)
        case "NdArrayNode" if "file" in node:
            return np.load(io.BytesIO(file.read(node["file"])), allow_pickle=False)
        case "ListNode" | "TupleNode" | "NdArrayNode":  # an array of objects is nested lists
            return [_read_node(item, file) for item in content]
        case "DictNode":
            return {key: _read_node(item, file) for key, item in content.items()}
        case "SliceNode":
            return slice(content["start"], content["stop"], content["step"])
        case "ObjectNode" | "TreeNode" if content and node["__module__"].startswith("sklearn."):
            return SerializedObject(node["__class__"], _read_node(content, file))
    return SerializedObject("", {})


def _is_identity(step: SerializedObject | str | None) -> bool:
    """Whether a pipeline step changes no value."""
    if not isinstance(step, SerializedObject):
        return step in (None, "passthrough")
    match step.class_name, step.attributes.get("transformers"):
        case "ColumnTransformer", [[_, "passthrough", slice(start=0, stop=None, step=None)]]:
            return True
    return False


def _has_only_numeric_features(model: dict[str, Any], feature_count: int) -> bool:
    has_categories = np.any(model.get("is_categorical_"))
    return model.get("n_features_in_") == feature_count and not has_categories


def _convert_preprocessing(
    transformers: list[SerializedObject], feature_count: int
) -> PortableClassifier | None:
    """Convert an optional imputer and then an optional scaler, to a classifier with no terms."""
    arrays: dict[str, Any] = {}
    if transformers and transformers[0].class_name == "SimpleImputer":
        imputer = transformers.pop(0).attributes
        missing_value, fills = imputer["missing_values"], imputer["statistics_"]
        imputes_nan = isinstance(missing_value, float) and np.isnan(missing_value)
        if not (imputes_nan and isinstance(fills, np.ndarray)) or imputer["add_indicator"]:
            return None
        arrays["fills"] = fills.astype(np.float64)
    if transformers and transformers[0].class_name == "StandardScaler":
        scaler = transformers.pop(0).attributes
        arrays["means"] = scaler["mean_"] if scaler["with_mean"] else np.zeros(feature_count)
        arrays["scales"] = scaler["scale_"] if scaler["with_std"] else np.ones(feature_count)
    if transformers or any(len(array) != feature_count for array in arrays.values()):
        return None
    return PortableClassifier(feature_count, 0.0, **arrays)


def _convert_linear(model: dict[str, Any], preprocessing: PortableClassifier) -> PortableClassifier:
    """Fold the standardization into the weights, so that sparse features stay sparse."""
    weights, intercept = model["coef_"][0].astype(np.float64), float(model["intercept_"][0])
    if len(preprocessing.scales):
        weights /= preprocessing.scales
        intercept -= float(weights @ preprocessing.means)
    return PortableClassifier(
        len(weights), intercept, is_logit=True, weights=weights, fills=preprocessing.fills
    )


def _convert_forest(
    trees: dict[str, Any] | list[SerializedObject], preprocessing: PortableClassifier
) -> PortableClassifier:
    """Convert a forest's `estimators_`: the result of `pack_model`, or a list of trees."""
    packed = trees if isinstance(trees, dict) else _concatenate_trees(trees)
    leaf_values = packed["values"][:, 0, 1] / len(packed["sizes"])
    arrays = _to_tree_arrays(packed["nodes"], packed["sizes"], _TREE_FIELDS, leaf_values)
    return replace(preprocessing, uses_float32=True, **arrays)


def _convert_gradient_boosting(
    model: dict[str, Any], preprocessing: PortableClassifier
) -> PortableClassifier:
    packed = _concatenate_trees([tree for [tree] in model["estimators_"]])
    leaf_values = packed["values"][:, 0, 0] * model["learning_rate"]
    arrays = _to_tree_arrays(packed["nodes"], packed["sizes"], _TREE_FIELDS, leaf_values)
    intercept = float(logit(model["init_"].attributes["class_prior_"][1]))
    return replace(preprocessing, intercept=intercept, is_logit=True, uses_float32=True, **arrays)


def _convert_histogram_boosting(
    model: dict[str, Any], preprocessing: PortableClassifier
) -> PortableClassifier:
    trees = [predictor.attributes["nodes"] for [predictor] in model["_predictors"]]
    nodes, sizes = np.concatenate(trees), np.array([len(tree) for tree in trees])
    arrays = _to_tree_arrays(nodes, sizes, _HISTOGRAM_TREE_FIELDS, nodes["value"])
    intercept = model["_baseline_prediction"].item()
    return replace(preprocessing, intercept=intercept, is_logit=True, **arrays)


def _concatenate_trees(trees: list[SerializedObject]) -> dict[str, Any]:
    states = [tree.attributes["tree_"].attributes for tree in trees]
    return {
        "nodes": np.concatenate([state["nodes"] for state in states]),
        "values": np.concatenate([state["values"] for state in states]),
        "sizes": np.array([len(state["nodes"]) for state in states]),
    }


def _to_tree_arrays(
    nodes: NDArray[Any], sizes: NDArray[Any], fields: Sequence[str], leaf_values: FloatArray
) -> dict[str, Any]:
    """Convert the concatenated `nodes` of trees that have `sizes` nodes each."""
    feature, left, right, missing_goes_left, threshold = (nodes[name] for name in fields)
    roots = (sizes.cumsum() - sizes).astype(np.int64)
    index_in_tree = np.arange(len(nodes)) - np.repeat(roots, sizes)
    is_split = left > 0
    links = np.column_stack(
        [feature, left - index_in_tree, right - index_in_tree, missing_goes_left]
    )
    return {
        "roots": roots,
        "links": np.where(is_split[:, None], links, 0).astype(np.int32),
        "numbers": np.where(is_split, threshold, leaf_values),
    }
