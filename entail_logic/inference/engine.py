"""What the engines behind `Pipeline` share. An engine sees only arrays."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.compiler.driver import compile_logic
from entail_logic.compiler.graph import Graph
from entail_logic.data.batches import Batch
from entail_logic.inference.soft_rules import SoftRuleUpdate
from entail_logic.logic.model import Logic
from entail_logic.utils.limits import Limits
from entail_logic.weights.ops import FloatArray, IndexArray

CELLS_PER_BLOCK = 2**21  # sparse rows are made dense in blocks of about this many cells


class Query(Enum):
    """What is asked of each row."""

    CORRECT = "correct"
    DECIDE = "decide"
    MOST_PROBABLE = "most_probable"
    LOG_PROBABILITY = "log_probability"

    def get_dtype(self, float_dtype: DTypeLike = np.float64) -> np.dtype[Any]:
        """Return the type of the answer."""
        is_label_set = self in (Query.DECIDE, Query.MOST_PROBABLE)
        return np.dtype(np.int64 if is_label_set else float_dtype)


class Engine(Protocol):
    """Runs the stages after reading. Given labels contradict none of its hard rules."""

    input_names: list[str]  # the labels, then the leaks that it can read
    update: SoftRuleUpdate | None

    def find_possible_conflicts(
        self, given: FloatArray | sparse.csr_array, threads: int | None
    ) -> IndexArray:
        """Find rows whose given labels may contradict the hard rules. It omits none that do."""

    def run_dense(
        self,
        query: Query,
        batch: Batch,
        given: FloatArray | None,
        threads: int | None,
        dtype: np.dtype[Any],
    ) -> NDArray[Any]:
        """Answer a query in the layout of `batch.allocate`. `given` holds 1, 0 and NaN."""

    def run_sparse(
        self,
        query: Query,
        scores: sparse.csr_array,
        signs: sparse.csr_array | None,
        threads: int | None,
    ) -> sparse.csr_array | FloatArray:
        """Answer a query on rows with absent scores. `signs` stores 1 and -1 for given labels."""


@dataclass(frozen=True)
class CircuitCompiler:
    """Compiles circuits under `limits`, and keeps their graphs, so that a pickle carries them."""

    limits: Limits
    use_cache: bool = True
    graphs: dict[Logic, Graph] = field(default_factory=dict)

    def __call__(self, logic: Logic) -> Evaluator:
        if (graph := self.graphs.get(logic)) is None:
            graph = self.graphs[logic] = compile_logic(logic, self.limits, self.use_cache)
        return Evaluator(logic, graph, self.limits)


def split_into_blocks(row_count: int, column_count: int) -> list[slice]:
    """Split rows into blocks of about CELLS_PER_BLOCK cells. There is at least one block."""
    block_size = max(CELLS_PER_BLOCK // max(column_count, 1), 1)
    return [slice(start, start + block_size) for start in range(0, max(row_count, 1), block_size)]


def merge_rows(parts: list[tuple[IndexArray, Any]]) -> Any:
    """Assemble one answer, sparse or dense, from (row indices, answer) parts."""
    if len(parts) == 1:
        return parts[0][1]
    answers = [answer for _, answer in parts]
    stacked = (
        sparse.vstack(answers, "csr") if sparse.issparse(answers[0]) else np.concatenate(answers)
    )
    return stacked[np.argsort(np.concatenate([rows for rows, _ in parts]))]
