"""`save_model` and `load_model`: each kind of model's state in an archive."""

import logging
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from entail_logic.credal.classifier import NaiveCredalClassifier
from entail_logic.credal.features import Bins
from entail_logic.credal.network import CountTables
from entail_logic.estimators.base import RuleEstimator, RulesParameter
from entail_logic.estimators.classifier import EntailClassifier
from entail_logic.estimators.corrector import Corrector
from entail_logic.persistence.archive import (
    ArchiveReader,
    ArchiveWriter,
    create_archive,
    open_archive,
)
from entail_logic.rules.loader import to_rules
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.errors import EntailError, ParameterError
from entail_logic.utils.files import FilePath
from entail_logic.utils.limits import Limits

log = logging.getLogger(__name__)

# A file selects one of these classes by name, and no other.
_MODEL_CLASSES: dict[str, type] = {
    "EntailClassifier": EntailClassifier,
    "Corrector": Corrector,
    "NaiveCredalClassifier": NaiveCredalClassifier,
}
_USER_RULES_MEMBER = "given_rules.pl"
_COUNT_TABLES = ("root", "pairs", "values")


def save_model(
    model: EntailClassifier | Corrector | NaiveCredalClassifier,
    path: FilePath,
    *,
    keep_rows: bool = False,
) -> None:
    """Write a fitted model to one file.

    Parameters
    ----------
    model : EntailClassifier, Corrector or NaiveCredalClassifier
        The fitted model.
    path : path
        The file to write. It is replaced whole or not at all.
    keep_rows : bool, default False
        Whether an `EntailClassifier`'s file also holds each training row's labels and out-of-fold
        scores, so that its weights can be fitted again without the data.

    Raises
    ------
    EntailError
        If `model` is not fitted, or its base estimator cannot be stored without pickle.

    Examples
    --------
    >>> import entail_logic as el
    >>> model = el.NaiveCredalClassifier().fit([[0], [1]] * 5, [[1, 0], [0, 1]] * 5)
    >>> el.save_model(model, "credal.model")
    >>> el.load_model("credal.model").predict_credal([[1]])
    array([[0, 1]])
    """
    kind = type(model).__name__
    if type(model) is not _MODEL_CLASSES.get(kind):
        raise EntailError(
            f"Cannot save a {kind}: model= must be one of {', '.join(_MODEL_CLASSES)}. To keep a "
            "pipeline's steps, make the pipeline the estimator of an EntailClassifier."
        )
    if not hasattr(model, "labels_"):
        raise EntailError(f"This {kind} is not fitted. Call fit before saving it.")
    validate_keep_rows(model, keep_rows)
    with create_archive(path) as archive:
        archive.manifest.update(kind=kind, parameters=model.get_params(deep=False))
        if hasattr(model, "feature_names_in_"):
            archive.manifest["feature_names"] = model.feature_names_in_
        if hasattr(model, "n_features_in_"):
            archive.manifest["features"] = model.n_features_in_
        if isinstance(model, RuleEstimator):
            _write_rules(archive, model)
        else:
            _write_credal(archive, model)
        if isinstance(model, EntailClassifier):
            _write_classifier(archive, model)
            if keep_rows:
                _write_rows(archive, model)


def validate_keep_rows(model: object, keep_rows: bool) -> None:
    """Refuse `keep_rows` for a classifier, fitted or not, whose method computes no rows."""
    if keep_rows and isinstance(model, EntailClassifier) and model.method == "paper":
        raise ParameterError(
            "The paper's method fits no weights, so there are no rows to keep. Omit keep_rows=True."
        )


def load_model(
    path: FilePath,
    *,
    rules: RulesParameter = None,
    trusted: Iterable[str] = (),
    limits: Limits | None = None,
    threads: int | None = None,
) -> Any:
    """Read a model that `save_model` wrote. No code from the file is run.

    Parameters
    ----------
    path : path
        The model file.
    rules : Rules, path, or list of them, optional
        Replaces an `EntailClassifier`'s rules, as `set_rules` does.
    trusted : iterable of str, optional
        The qualified names of further types that the base classifiers may hold.
    limits : Limits, optional
        The model's `limits`. They depend on the machine, so a file holds none.
    threads : int, optional
        The model's `threads`, likewise.

    Returns
    -------
    EntailClassifier, Corrector or NaiveCredalClassifier
        The fitted model.

    Raises
    ------
    EntailError
        If the file is damaged, has a later format or holds an untrusted type; or if its
        classifiers come from another scikit-learn and cannot be shown to give the same numbers.

    Examples
    --------
    >>> import entail_logic as el
    >>> model = el.NaiveCredalClassifier().fit([[0], [1], [2]], [{"sea"}, {"sea", "sky"}, {"sky"}])
    >>> el.save_model(model, "tags.model")
    >>> el.load_model("tags.model").labels_
    ['sea', 'sky']
    """
    with open_archive(path) as archive:
        manifest = archive.manifest
        if (kind := manifest["kind"]) not in _MODEL_CLASSES:
            raise EntailError(f"{path} holds a {kind}, which is unknown. Upgrade entail-logic.")
        model = _MODEL_CLASSES[kind](**manifest["parameters"])
        if rules is not None and not isinstance(model, EntailClassifier):
            archive.validate_has_rules()
            raise EntailError(
                f"{path} is a Corrector, which keeps no rows to fit on. Use "
                "Corrector(rules=edited, mine=False).fit(P, Y)."
            )
        if "feature_names" in manifest:
            model.feature_names_in_ = np.array(manifest["feature_names"], object)
        if "features" in manifest:
            model.n_features_in_ = manifest["features"]
        if isinstance(model, NaiveCredalClassifier):
            _read_credal(archive, model)
            return model
        model.set_params(limits=limits, threads=threads)
        _read_rules(archive, model)
        if isinstance(model, EntailClassifier):
            _read_classifier(archive, model, [trusted] if isinstance(trusted, str) else trusted)
            if rules is None and archive.has_edited_rules():
                log.info("%s: the rules were edited in the file.", path)
                rules = model.rules_
    if rules is not None:
        return model.set_rules(rules)
    model._compile_rules(model.rules_)
    return model


def _write_rules(archive: ArchiveWriter, model: EntailClassifier | Corrector) -> None:
    parameters = archive.manifest["parameters"]
    del parameters["limits"], parameters["threads"]
    if not isinstance(model.cv, Integral):  # a splitter, or lists of row indices
        del parameters["cv"]
    archive.write_rules(model.rules_)
    # Only a new fit reads the `rules` parameter. A path stays a path, as it does in a clone.
    sources = model.rules if isinstance(model.rules, list | tuple) else [model.rules]
    if any(isinstance(source, Rules) for source in sources):
        archive.write_text(_USER_RULES_MEMBER, to_rules(model.rules).text())
        parameters["rules"] = None
        archive.manifest["given_rules"] = True


def _read_rules(archive: ArchiveReader, model: RuleEstimator) -> None:
    model.rules_, model.report_ = archive.read_rules(), None
    if archive.manifest.get("given_rules"):
        model.rules = archive.read_rules(_USER_RULES_MEMBER)
    if archive.manifest["format"] < 3:
        _migrate_decision_target(model, archive.manifest["format"])


def _migrate_decision_target(model: RuleEstimator, model_format: int) -> None:
    """Record in the weights the target that formats 1 and 2 keep only in the parameters."""
    if model.method == "paper":
        model.set_params(metric=None, precision=None)
        return
    if model_format == 1:  # it has no thresholds, and a refit adds none
        model.set_params(metric="exact")
    model.rules_ = model.rules_._replace_weights(decision_target=model._get_decision_target())
    if model.metric == "f1" and model.precision is None:  # the default of format 2
        model.set_params(metric=None)


def _write_classifier(archive: ArchiveWriter, model: EntailClassifier) -> None:
    from entail_logic.persistence.classifiers import write_classifiers  # imports skops

    parameters = archive.manifest["parameters"]
    objects = {name: parameters.pop(name) for name in ("estimator", "random_state")}
    write_classifiers(archive, objects, model.estimators_, getattr(model, "n_features_in_", 0))
    archive.manifest.update(labels=model.labels_, classes=model.classes_)


def _read_classifier(
    archive: ArchiveReader, model: EntailClassifier, trusted: Iterable[str]
) -> None:
    from entail_logic.persistence.classifiers import read_classifiers  # imports skops

    objects, model.estimators_ = read_classifiers(archive, trusted)
    model.estimator, model.random_state = objects["estimator"], objects["random_state"]
    model.labels_ = archive.manifest["labels"]
    model.classes_ = np.array(archive.manifest.get("classes", [[0, 1]] * len(model.labels_)))
    model.held_out_ = model.training_labels_ = model.row_weights_ = model.row_groups_ = None
    if "held_out" in archive.manifest:
        _read_rows(archive, model)


def _write_rows(archive: ArchiveWriter, model: Any) -> None:
    if model.held_out_ is None:
        raise EntailError("This model was saved without its rows, so it has none to keep.")
    archive.manifest["held_out"] = list(model.held_out_.columns)
    archive.write_array("held_out", model.held_out_.to_numpy())
    cells = model.training_labels_.tocoo()
    archive.write_array("training_labels", np.array(cells.coords))
    archive.write_array("unknown_labels", np.isnan(cells.data))
    archive.write_array("row_weights", model.row_weights_)
    archive.write_array("row_groups", model.row_groups_)


def _read_rows(archive: ArchiveReader, model: EntailClassifier) -> None:
    scores = archive.read_array("held_out")
    model.held_out_ = pd.DataFrame(scores, columns=archive.manifest["held_out"])
    rows, columns = archive.read_array("training_labels")
    values = np.ones(len(rows))
    if archive.manifest["format"] == 1:
        model.row_weights_, model.row_groups_ = np.ones(len(scores)), np.arange(len(scores))
    else:
        values[archive.read_array("unknown_labels")] = np.nan
        model.row_weights_ = archive.read_array("row_weights")
        model.row_groups_ = archive.read_array("row_groups")
    shape = len(scores), len(model.labels_)
    model.training_labels_ = sparse.csr_array((values, (rows, columns)), shape)


def _write_credal(archive: ArchiveWriter, model: NaiveCredalClassifier) -> None:
    archive.manifest.update(
        labels=model.labels_,
        multilabel=model.multilabel_,
        classes=model.classes_,
        constants=model.constants_,
        order=model.order_,
        bins=model.features_,
    )
    if model.counts_ is not None:
        for name in _COUNT_TABLES:
            archive.write_array(name, getattr(model.counts_, name))


def _read_credal(archive: ArchiveReader, model: NaiveCredalClassifier) -> None:
    state = archive.manifest
    model.labels_, model.multilabel_ = state["labels"], state["multilabel"]
    model.classes_, model.constants_ = np.array(state["classes"]), np.array(state["constants"])
    model.order_, model.features_ = state["order"], [Bins(*bins) for bins in state["bins"]]
    model.counts_, label_count = None, len(model.order_)
    if label_count:
        bin_counts = np.array([feature.size for feature in model.features_], np.int64)
        root, pairs, values = map(archive.read_array, _COUNT_TABLES)
        # The sparse products do not check these shapes, so reshaping validates them.
        model.counts_ = CountTables(
            root.reshape(2),
            pairs.reshape(2, label_count - 1, 2),
            values.reshape(bin_counts.sum(), label_count, 2),
            bin_counts,
        )
