"""The sufficient statistics of mining: co-occurrence counts of label pairs, and leak counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import batched
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.data.labels import (
    LabelMatrix,
    compute_frequencies,
    read_labels,
    validate_unknown_cells,
)
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Leak
from entail_logic.utils.errors import LimitError

if TYPE_CHECKING:
    from dask.dataframe import DataFrame as DaskDataFrame
    from dask.delayed import Delayed

type CountArray = NDArray[np.int64]
type LabelIndices = int | NDArray[np.integer]

MAX_LABELS = 15_000  # their pair counts take 1.8 GB
MAX_LABELS_WITH_UNKNOWN = 8_000  # unknown cells need three counts per pair
_REDUCTION_FAN_IN = 8
_MAX_SPARSE_DENSITY = 0.08  # above it, dense blocks multiply faster
_BLOCK_ROWS = 8192  # small enough for float32 to count exactly


class Contingency(NamedTuple):
    """The 2 x 2 tables of label pairs, over the rows where both labels are known."""

    row_counts: CountArray | int
    first_counts: CountArray
    second_counts: CountArray
    joint_counts: CountArray


@dataclass(frozen=True, eq=False)
class PairCounts:
    """`cooccurrences[a, b]` rows have both labels. The counts of disjoint row sets can be added.

    If any cell is unknown, b is unknown in `unknown[0, a, b]` rows that have a, and in
    `unknown[1, a, b]` rows where a is unknown too.
    """

    names: tuple[str, ...]
    row_count: int
    cooccurrences: CountArray
    unknown: CountArray | None = None

    @cached_property
    def columns(self) -> dict[str, int]:
        return {name: column for column, name in enumerate(self.names)}

    @cached_property
    def support(self) -> CountArray:
        """The number of rows that have each label."""
        return self.cooccurrences.diagonal().copy()

    @cached_property
    def known_counts(self) -> CountArray:
        """The number of rows where each label is known."""
        if self.unknown is None:
            return np.full(len(self.names), self.row_count)
        return self.row_count - self.unknown[1].diagonal()

    @cached_property
    def frequencies(self) -> NDArray[np.float64]:
        return self.support / np.maximum(self.known_counts, 1)

    @property
    def is_varying(self) -> NDArray[np.bool_]:
        """Whether each label is true in some row and false in another."""
        return (self.support > 0) & (self.support < self.known_counts)

    def get_contingency(self, firsts: LabelIndices, seconds: LabelIndices) -> Contingency:
        """Return the tables of the pairs that `firsts` and `seconds` broadcast to."""
        joint_counts = self.cooccurrences[firsts, seconds]
        if self.unknown is None:
            return Contingency(
                self.row_count, self.support[firsts], self.support[seconds], joint_counts
            )
        true_and_unknown, both_unknown = self.unknown
        known_sums = self.known_counts[firsts] + self.known_counts[seconds]
        return Contingency(
            known_sums - self.row_count + both_unknown[firsts, seconds],
            self.support[firsts] - true_and_unknown[firsts, seconds],
            self.support[seconds] - true_and_unknown[seconds, firsts],
            joint_counts,
        )

    def __add__(self, other: PairCounts) -> PairCounts:
        unknown = [counts.unknown for counts in (self, other) if counts.unknown is not None]
        return PairCounts(
            self.names,
            self.row_count + other.row_count,
            self.cooccurrences + other.cooccurrences,
            reduce(np.add, unknown) if unknown else None,
        )


class PartitionedLabels(NamedTuple):
    """The labels of a Dask DataFrame, as one delayed `LabelMatrix` per partition."""

    names: tuple[str, ...]
    partitions: list[Delayed]

    @classmethod
    def from_frame(cls, frame: DaskDataFrame) -> PartitionedLabels:
        from dask import delayed

        partitions = [delayed(read_labels)(partition) for partition in frame.to_delayed()]
        return cls(tuple(map(str, frame.columns)), partitions)

    def close_upward(self, logic: Logic) -> tuple[PartitionedLabels, int]:
        """Like `LabelMatrix.close_upward`, but lazy, so the count of added cells is always 0."""
        from dask import delayed

        shared_logic = delayed(logic, traverse=False)
        partitions = [partition.close_upward(shared_logic)[0] for partition in self.partitions]
        return self._replace(partitions=partitions), 0


type LabelSource = LabelMatrix | PartitionedLabels


class LeakCounts(NamedTuple):
    """Row counts per leak. Each field counts a subset of the rows of the one before."""

    known_counts: CountArray  # all labels of the leak are known
    head_counts: CountArray  # the head is true, or the leak has no head
    uncovered_counts: CountArray  # no member is true


def count_pairs(labels: LabelSource) -> PairCounts:
    """Count the rows that each pair of labels shares."""
    counts = _sum_over_partitions(_count_pairs_in_memory, labels)
    if isinstance(labels, PartitionedLabels) and counts.unknown is not None:
        unknown_counts = counts.row_count - counts.known_counts
        validate_unknown_cells(counts.names, counts.row_count, counts.support, unknown_counts)
    return counts


def count_leak_rows(labels: LabelSource, counts: PairCounts, leaks: Sequence[Leak]) -> LeakCounts:
    """Count the rows in which each leak is true.

    The pair counts suffice for a leak whose members are disjoint and always known. The other leaks
    need a pass over `labels`.
    """
    leak_counts, pending = np.zeros((3, len(leaks)), np.int64), []
    for index, leak in enumerate(leaks):
        columns = np.array([counts.columns[name] for name in leak.labels])
        members = columns[-len(leak.members) :]
        member_support = counts.support[members].sum()
        is_overlapping = counts.cooccurrences[np.ix_(members, members)].sum() > member_support
        if is_overlapping or (counts.known_counts[columns] < counts.row_count).any():
            pending.append(index)
            continue
        if leak.head is None:
            head_count, covered_count = counts.row_count, member_support
        else:
            head_count = counts.support[columns[0]]
            covered_count = counts.cooccurrences[columns[0], members].sum()
        leak_counts[:, index] = counts.row_count, head_count, head_count - covered_count
    if pending:
        count_pending = partial(_count_leak_rows_in_memory, [leaks[index] for index in pending])
        leak_counts[:, pending] = _sum_over_partitions(count_pending, labels)
    return LeakCounts(*leak_counts)


def compute_input_frequencies(
    labels: LabelSource, counts: PairCounts, leaks: Sequence[Leak]
) -> dict[str, float]:
    """Return the frequency of each label and leak, which is a rule file's example row.

    `counts` may omit labels that are never true.
    """
    leak_counts = count_leak_rows(labels, counts, leaks)
    return dict.fromkeys(labels.names, 0.0) | compute_frequencies(
        [*counts.names, *(leak.name for leak in leaks)],
        np.append(counts.support, leak_counts.uncovered_counts),
        np.append(counts.known_counts, leak_counts.known_counts),
    )


def _sum_over_partitions[Counts: (PairCounts, CountArray)](
    count: Callable[[LabelMatrix], Counts], labels: LabelSource
) -> Counts:
    """Apply `count` to the labels, or to each partition and add the results."""
    if not isinstance(labels, PartitionedLabels):
        return count(read_labels(labels))
    from dask import delayed

    results = [delayed(count)(partition) for partition in labels.partitions]
    while (
        len(results) > 1
    ):  # a tree reduction, so that no worker holds the counts of all partitions
        groups = batched(results, _REDUCTION_FAN_IN, strict=False)
        results = [delayed(sum)(others, first) for first, *others in groups]
    return results[0].compute()


def _count_pairs_in_memory(labels: LabelMatrix) -> PairCounts:
    true, unknown = labels.matrix, labels.unknown
    max_labels = MAX_LABELS if unknown is None else MAX_LABELS_WITH_UNKNOWN
    if len(labels.names) > max_labels:
        condition = "" if unknown is None else " where some cells are unknown"
        raise LimitError(
            f"There are {len(labels.names):,} labels, and mining takes at most {max_labels:,}"
            f"{condition}. Leave out the rarest."
        )
    unknown_counts = None
    if unknown is not None:
        unknown_counts = np.stack(
            [_count_cooccurrences(true, unknown), _count_cooccurrences(unknown, unknown)]
        )
    return PairCounts(labels.names, true.shape[0], _count_cooccurrences(true, true), unknown_counts)


def _count_cooccurrences(left: sparse.csr_array, right: sparse.csr_array) -> CountArray:
    """Return `left.T @ right` as a dense array."""
    row_count, label_count = left.shape
    if left.nnz * right.nnz <= (_MAX_SPARSE_DENSITY * row_count * label_count) ** 2:
        return (left.T @ right).astype(np.int64).toarray(order="C")
    counts = np.zeros((label_count, label_count), np.int64)
    for start in range(0, row_count, _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        left_block = left[rows].astype(np.float32).toarray()
        right_block = left_block if right is left else right[rows].astype(np.float32).toarray()
        counts += (left_block.T @ right_block).astype(np.int64)
    return counts


def _count_leak_rows_in_memory(leaks: Sequence[Leak], labels: LabelMatrix) -> CountArray:
    unknown = None if labels.unknown is None else labels.unknown.tocsc()
    leak_counts = []
    for leak in leaks:
        columns = [labels.columns[name] for name in leak.labels]
        is_known = np.ones(len(labels.index), bool)
        if unknown is not None:
            is_known[unknown[:, columns].indices] = False
        head_rows = slice(None) if leak.head is None else labels.by_column[:, columns[:1]].indices
        uncovered_count = labels.find_satisfying_rows(leak.target).sum()
        leak_counts.append([is_known.sum(), is_known[head_rows].sum(), uncovered_count])
    return np.array(leak_counts, np.int64).T
