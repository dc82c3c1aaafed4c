"""Trees, forests, boosting and logistic regression as plain arrays.

They predict without scikit-learn, so they outlive changes to its classes and avoid its import.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit

from entail_logic.persistence.archive import ArchiveReader, ArchiveWriter
from entail_logic.utils.errors import EntailError
from entail_logic.utils.jit import kernel
from entail_logic.utils.threads import run_in_chunks
from entail_logic.weights.ops import FloatArray

_CELLS_PER_BLOCK = 2**20
_INSTRUCTIONS_PER_TREE = 100  # estimated cost of one row, which sets the number of threads

# The columns of `PortableClassifier.links`. A child's offset is 0 at a leaf.
_FEATURE, _LEFT_OFFSET, _RIGHT_OFFSET, _MISSING_GOES_LEFT = range(4)
_ARRAY_DTYPES = {
    "weights": np.float64,
    "fills": np.float64,
    "means": np.float64,
    "scales": np.float64,
    "roots": np.int64,
    "links": np.int32,
    "numbers": np.float64,
}


@dataclass(frozen=True, eq=False, repr=False)
class PortableClassifier:
    """A binary classifier: `intercept`, plus a weight for each feature or a leaf of each tree.

    The names of the arrays are those of the members of a model file.
    """

    feature_count: int
    intercept: float
    is_logit: bool = False  # whether the sum is a logit, and not a probability
    uses_float32: bool = False  # whether features are rounded first, as forests round them
    weights: FloatArray = field(default_factory=lambda: np.empty(0))
    fills: FloatArray = field(default_factory=lambda: np.empty(0))  # imputed for missing features
    # The standardization of the trees' features. That of `weights` is folded into them.
    means: FloatArray = field(default_factory=lambda: np.empty(0))
    scales: FloatArray = field(default_factory=lambda: np.empty(0))
    # Each tree's first node, a row for each node, and each split's threshold or leaf's value.
    roots: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    links: NDArray[np.int32] = field(default_factory=lambda: np.empty((0, 4), np.int32))
    numbers: FloatArray = field(default_factory=lambda: np.empty(0))

    def __post_init__(self) -> None:
        """Raise `IndexError` for a cycle or an index out of bounds: the kernel checks neither."""
        node_count = len(self.numbers)
        splits = np.flatnonzero(self.links[:, _LEFT_OFFSET])
        features = self.links[splits, _FEATURE]
        offsets = self.links[splits][:, [_LEFT_OFFSET, _RIGHT_OFFSET]]
        feature_arrays = self.weights, self.fills, self.means, self.scales
        if not (
            self.links.shape == (node_count, 4)
            and self.roots.ndim == self.numbers.ndim == 1
            and all(array.shape in ((0,), (self.feature_count,)) for array in feature_arrays)
            and ((self.roots >= 0) & (self.roots < node_count)).all()
            and ((features >= 0) & (features < self.feature_count)).all()
            and ((offsets > 0) & (splits[:, None] + offsets < node_count)).all()
        ):
            raise IndexError("a tree has a node or feature index out of bounds")

    def predict_proba(self, X: Any) -> FloatArray:
        """Compute the probabilities of both classes, of shape (rows, 2), as scikit-learn does."""
        positive = self.predict_positive(X)
        return np.column_stack([1 - positive, positive])

    def predict_positive(self, X: Any, threads: int | None = None) -> FloatArray:
        """Compute the probability of the positive class for dense or sparse features."""
        X = X.tocsr() if sparse.issparse(X) else np.asarray(X, np.float64)
        if X.shape[1:] != (self.feature_count,):
            raise EntailError(f"X must have {self.feature_count} features, got shape {X.shape}.")
        totals = np.full(X.shape[0], self.intercept)
        if len(self.weights):
            totals += self._impute(X) @ self.weights
        rows_per_block = max(_CELLS_PER_BLOCK // self.feature_count, 1)

        def add_trees(start: int, stop: int) -> bool:
            for first_row in range(start, stop, rows_per_block):
                rows = slice(first_row, min(first_row + rows_per_block, stop))
                block = self._prepare_tree_features(X[rows])
                _add_leaf_values(block, self.roots, self.links, self.numbers, totals[rows])
            return True

        if len(self.roots):
            cost_per_row = len(self.roots) * _INSTRUCTIONS_PER_TREE
            run_in_chunks(lambda: add_trees, len(totals), cost_per_row, threads)
        return expit(totals) if self.is_logit else totals.clip(0, 1)

    def _prepare_tree_features(self, X: Any) -> FloatArray:
        """Impute, standardize and round a block of rows, as the original pipeline does."""
        block = X.toarray() if sparse.issparse(X) else X
        if len(self.fills):
            block = np.where(np.isnan(block), self.fills, block)
        if len(self.scales):
            block = (block - self.means) / self.scales
        if self.uses_float32:
            block = block.astype(np.float32)
        return np.ascontiguousarray(block, np.float64)

    def _impute(self, X: Any) -> Any:
        """Replace NaN with `fills`, for the linear part."""
        values = X.data if sparse.issparse(X) else X
        if np.isfinite(values).all():
            return X
        if np.isinf(values).any() or not len(self.fills):
            raise EntailError("This model cannot take a missing or infinite feature. Replace each.")
        X = X.toarray() if sparse.issparse(X) else X
        return np.where(np.isnan(X), self.fills, X)


@kernel
def _add_leaf_values(
    X: FloatArray,
    roots: NDArray[np.int64],
    links: NDArray[np.int32],
    numbers: FloatArray,
    totals: FloatArray,
) -> None:
    for root in roots:
        for row in range(len(X)):
            node = root
            while links[node, _LEFT_OFFSET]:
                value = X[row, links[node, _FEATURE]]
                if np.isnan(value):
                    goes_left = links[node, _MISSING_GOES_LEFT] != 0
                else:
                    goes_left = value <= numbers[node]
                node += links[node, _LEFT_OFFSET] if goes_left else links[node, _RIGHT_OFFSET]
            totals[row] += numbers[node]


def write_portable(archive: ArchiveWriter, classifiers: Sequence[PortableClassifier]) -> None:
    """Add the classifiers, in the order of the manifest's list of classifiers."""
    archive.manifest["portable"] = [
        [classifier.intercept, classifier.is_logit, classifier.uses_float32]
        for classifier in classifiers
    ]
    for index, classifier in enumerate(classifiers):
        for name in _ARRAY_DTYPES:
            if len(array := getattr(classifier, name)):
                archive.write_array(f"portable/{index}/{name}", array)


def read_portable(archive: ArchiveReader) -> dict[str, PortableClassifier]:
    """Read the classifiers that `write_portable` added, by label or leak name."""
    manifest, classifiers = archive.manifest, {}
    for index, name in enumerate(manifest["classifiers"]):
        arrays: dict[str, Any] = {}
        for array_name, dtype in _ARRAY_DTYPES.items():
            member = f"portable/{index}/{array_name}"
            if archive.has_member(f"{member}.npy"):
                arrays[array_name] = np.ascontiguousarray(archive.read_array(member), dtype)
        intercept, is_logit, uses_float32 = manifest["portable"][index]
        classifiers[name] = PortableClassifier(
            manifest["features"], float(intercept), is_logit, uses_float32, **arrays
        )
    return classifiers
