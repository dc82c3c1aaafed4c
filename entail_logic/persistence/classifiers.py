"""The base classifiers in a saved model. skops stores them, so that loading runs no code.

A file also holds synthetic probe rows and each classifier's probabilities for them. Whatever
replaces the original objects, under another scikit-learn or as arrays, must reproduce those.
"""

import io
import logging
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
import sklearn
import skops.io
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.exceptions import InconsistentVersionWarning
from skops.io.exceptions import UntrustedTypesFoundException

from entail_logic.estimators.base_models import BinaryModel, predict_models
from entail_logic.persistence.archive import (
    ArchiveReader,
    ArchiveWriter,
    validate_compression_ratio,
)
from entail_logic.persistence.conversion import convert_to_portable
from entail_logic.persistence.portable import PortableClassifier, read_portable, write_portable
from entail_logic.persistence.sklearn_internals import (
    ALLOWED_TYPES,
    add_missing_parameters,
    pack_model,
    unpack_model,
    validate_trees,
)
from entail_logic.utils import progress
from entail_logic.utils.errors import EntailError, EntailWarning, format_names
from entail_logic.weights.ops import FloatArray

log = logging.getLogger(__name__)

_PARAMETERS_MEMBER = "classifiers/parameters.skops"
_PROBE_ROW_COUNT = 16
_PROBE_TOLERANCE = 1e-9


class UnavailableEstimator(ClassifierMixin, BaseEstimator):
    """Replaces a stored `estimator` parameter that the installed scikit-learn cannot rebuild."""

    def fit(self, X: Any, y: Any = None, **parameters: Any) -> NoReturn:
        raise EntailError(
            "The installed scikit-learn cannot rebuild this model's estimator=, so it cannot "
            "train. Set one with set_params(estimator=...), or fit a new model."
        )

    predict_proba = fit


def write_classifiers(
    archive: ArchiveWriter,
    parameters: dict[str, Any],
    classifiers: Mapping[str, BinaryModel],
    feature_count: int,
) -> None:
    """Add the `parameters` that JSON cannot hold, and the classifiers by label or leak name."""
    archive.manifest.update(scikit_learn=sklearn.__version__, classifiers=list(classifiers))
    # Cloning drops the fitted state of an estimator that was passed in already trained.
    archive.write_bytes(_PARAMETERS_MEMBER, _serialize(clone(parameters, safe=False)))
    if all(isinstance(model, PortableClassifier) for model in classifiers.values()):
        write_portable(archive, list(classifiers.values()))  # type: ignore[arg-type]
        return

    probes = _create_probes(feature_count)
    expected = _predict_probes(classifiers, probes)
    archive.manifest["probes"] = expected is not None
    if expected is not None:
        archive.write_array("probes", probes)
        archive.write_array("probe_answers", expected)

    types_to_trust: list[str] | None = None
    portable: dict[str, Any] = {}
    is_portable = expected is not None
    with progress.track_task("Saving classifiers", len(classifiers)) as advance:
        for index, (name, model) in enumerate(classifiers.items()):
            content = _serialize(pack_model(model))
            if types_to_trust is None and not isinstance(model, float):
                types_to_trust = _find_types_to_trust(content)
            archive.write_bytes(_get_member_name(index), content)
            if is_portable:
                portable[name] = convert_to_portable(content, feature_count)
                is_portable = portable[name] is not None
            advance(1)
    if is_portable and _is_consistent_with_probes(portable, probes, expected):
        write_portable(archive, list(portable.values()))
    if types_to_trust:
        message = f"To load this model, pass trusted={types_to_trust}."
        warnings.warn(message, EntailWarning, stacklevel=4)


def read_classifiers(
    archive: ArchiveReader, trusted: Iterable[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read the parameters and the classifiers that `write_classifiers` added.

    Under another scikit-learn, the rebuilt classifiers must reproduce the probes. If they do not,
    or cannot be rebuilt, portable classifiers replace them.
    """
    placeholder_type = f"{UnavailableEstimator.__module__}.{UnavailableEstimator.__name__}"
    allowed_types = [*ALLOWED_TYPES, placeholder_type, *trusted]
    has_objects = archive.has_member(_get_member_name(0))
    if archive.manifest["scikit_learn"] == sklearn.__version__:
        classifiers = (
            _load_classifiers(archive, allowed_types) if has_objects else read_portable(archive)
        )
        return _load_object(archive, _PARAMETERS_MEMBER, allowed_types), classifiers

    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        classifiers = (
            _migrate_classifiers(archive, allowed_types) if has_objects else read_portable(archive)
        )
        try:
            parameters = _load_object(archive, _PARAMETERS_MEMBER, allowed_types)
        except Exception:  # only training needs the parameters
            parameters = {"estimator": UnavailableEstimator(), "random_state": None}
    add_missing_parameters([parameters, classifiers])
    return parameters, classifiers


def _migrate_classifiers(
    archive: ArchiveReader, allowed_types: list[str]
) -> dict[str, BinaryModel]:
    """Load the classifiers of another scikit-learn release, or else their portable form."""
    version = archive.manifest["scikit_learn"]
    mismatch = (
        f"{archive.path} was saved with scikit-learn {version}, and this is {sklearn.__version__}"
    )
    load_error = None
    try:
        classifiers = _load_classifiers(archive, allowed_types)
    except Exception as error:
        load_error = error
    if archive.manifest["probes"]:
        probes, expected = archive.read_array("probes"), archive.read_array("probe_answers")
        if load_error is None:
            add_missing_parameters(classifiers)
            if _is_consistent_with_probes(classifiers, probes, expected):
                warnings.warn(
                    f"{mismatch}. Its classifiers give the same numbers on {len(probes)} test "
                    "rows, but scikit-learn guarantees nothing across versions: install "
                    f"scikit-learn=={version}, or fit the model again.",
                    EntailWarning,
                    stacklevel=5,
                )
                return classifiers
        portable = _read_or_convert_portable(archive)
        if portable and _is_consistent_with_probes(portable, probes, expected):
            log.info("%s. Its classifiers are evaluated from their arrays.", mismatch)
            return dict(portable)
    if isinstance(load_error, EntailError):
        message = f"{load_error} {mismatch}, so try scikit-learn=={version}."
        raise EntailError(message) from load_error
    raise EntailError(
        f"{mismatch}, under which its classifiers cannot be shown to give the same numbers. "
        f"Install scikit-learn=={version}, or fit the model again. "
        "`entail-logic rules` still exports its rules and weights."
    ) from load_error


def _read_or_convert_portable(archive: ArchiveReader) -> dict[str, PortableClassifier] | None:
    """Read the portable classifiers. A file of format 1 has none, so its objects are converted."""
    if "portable" in archive.manifest:
        return read_portable(archive)
    classifiers = {}
    for index, name in enumerate(archive.manifest["classifiers"]):
        content = _read_skops_member(archive, _get_member_name(index))
        if (classifier := convert_to_portable(content, archive.manifest["features"])) is None:
            return None
        classifiers[name] = classifier
    return classifiers


def _get_member_name(classifier_index: int) -> str:
    return f"classifiers/{classifier_index}.skops"


def _load_classifiers(archive: ArchiveReader, allowed_types: list[str]) -> dict[str, BinaryModel]:
    names, classifiers = archive.manifest["classifiers"], {}
    with progress.track_task("Loading classifiers", len(names)) as advance:
        for index, name in enumerate(names):
            classifiers[name] = _load_object(archive, _get_member_name(index), allowed_types)
            advance(1)
    return classifiers


def _read_skops_member(archive: ArchiveReader, member: str) -> bytes:
    content = archive.read_bytes(member)
    with zipfile.ZipFile(io.BytesIO(content)) as inner_file:
        validate_compression_ratio(inner_file, len(content), archive.path)
    return content


def _load_object(archive: ArchiveReader, member: str, allowed_types: list[str]) -> Any:
    content = _read_skops_member(archive, member)
    try:
        value = skops.io.loads(content, trusted=allowed_types)
    except UntrustedTypesFoundException:
        untrusted = sorted(set(skops.io.get_untrusted_types(data=content)) - set(allowed_types))
        raise EntailError(
            f"{archive.path} holds {format_names(untrusted, 20)}, which could run code when "
            "loaded. If you trust the file's author, name each with trusted=."
        ) from None
    unpack_model(value)
    validate_trees(value)
    return value


def _serialize(value: object) -> bytes:
    try:
        return bytes(skops.io.dumps(value))
    except (TypeError, RecursionError) as error:
        raise _create_serialization_error(error) from error


def _find_types_to_trust(content: bytes) -> list[str]:
    """List the types outside `ALLOWED_TYPES`, and check that `content` loads with them.

    skops writes a lambda with no error, but cannot read it.
    """
    types = skops.io.get_untrusted_types(data=content)
    try:
        skops.io.loads(content, trusted=types)
    except Exception as error:
        raise _create_serialization_error(error) from error
    return sorted(set(types) - set(ALLOWED_TYPES))


def _create_serialization_error(cause: Exception) -> EntailError:
    return EntailError(
        f"estimator= cannot be stored safely ({cause}). Build it from classes and functions that "
        "can be imported by name, or use pickle for files that only you open."
    )


def _create_probes(feature_count: int) -> FloatArray:
    """Create random rows over four orders of magnitude. Every other row is non-negative."""
    scales = np.geomspace(0.01, 100, _PROBE_ROW_COUNT)[:, None]
    probes = np.random.default_rng(0).normal(size=(_PROBE_ROW_COUNT, feature_count)) * scales
    probes[::2] = np.maximum(probes[::2], 0)
    return probes.round(2)


def _predict_probes(
    classifiers: Mapping[str, BinaryModel], probes: FloatArray
) -> FloatArray | None:
    """Return None if the classifiers reject rows of numbers, as a pipeline for text does."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return predict_models(classifiers, probes).to_numpy()
    except Exception:
        return None


def _is_consistent_with_probes(
    classifiers: Mapping[str, BinaryModel], probes: FloatArray, expected: Any
) -> bool:
    actual = _predict_probes(classifiers, probes)
    return actual is not None and np.allclose(actual, expected, rtol=0, atol=_PROBE_TOLERANCE)
