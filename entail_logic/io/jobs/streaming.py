"""The loop that reads, queries and writes a chunk at a time, for a file or a directory."""

import os
import shutil
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from entail_logic.data.scores import SparseScores
from entail_logic.inference.engine import Query
from entail_logic.inference.pipeline import Pipeline
from entail_logic.io.jobs.cluster import map_on_cluster
from entail_logic.io.scores.codecs import ScoreFile, Scores
from entail_logic.tables.parquet import open_directory, write_parquet
from entail_logic.tables.sources import STANDARD_STREAM, open_output
from entail_logic.tables.table import Chunk, JsonChunk
from entail_logic.tables.writer import OutputFormat, choose_output_format, encode_parquet
from entail_logic.utils import progress
from entail_logic.utils.errors import EntailError, ParameterError
from entail_logic.utils.files import FilePath
from entail_logic.utils.threads import get_thread_count

# In the metadata of each file written. Only a directory of such files is ever replaced.
_OUTPUT_MARKER = "entail_logic.corrected"


@dataclass(frozen=True)
class FileJob:
    """The query to answer for each row of a file. It can be sent to a cluster."""

    pipeline: Pipeline
    query: Query
    extra_queries: tuple[Query, ...] = ()  # each adds a column of its name
    threads: int | None = None

    def run(
        self, file: ScoreFile, given: SparseScores | None, output: FilePath, scheduler: str | None
    ) -> int:
        """Write the results to a file or a directory, and return the number of rows."""
        table, target = file.table, Path(output)
        if scheduler is not None and not (table.parts and scheduler):
            raise ParameterError(
                "scheduler= takes an address, and needs a directory of Parquet files."
            )
        if query := next((each for each in self.extra_queries if each.value in table.header), None):
            raise EntailError(f'{table.name} already has a column "{query.value}". Rename it.')
        is_stream = (
            os.fspath(output) == STANDARD_STREAM or target.is_char_device() or target.is_fifo()
        )
        if table.parts and not is_stream and (target.is_dir() or not target.suffix):
            return self._write_directory(file, given, target, scheduler)
        is_nested_json = file.layout.shape not in ("wide", "long") and isinstance(
            table.sample, JsonChunk
        )
        has_header = table.has_header or not table.is_text
        output_format = choose_output_format(
            output, has_header, ".jsonl" if is_nested_json else ".csv"
        )
        if scheduler is None:
            return self.write_file(file, given, output, output_format)
        # The workers write parts beside the output, where they have access, to be joined here.
        with (
            open_output(output) as stream,
            TemporaryDirectory(prefix=".", dir=Path() if is_stream else target.parent) as scratch,
        ):
            row_count = self._write_directory(file, given, Path(scratch, "parts"), scheduler)
            chunks = open_directory(Path(scratch, "parts")).read_chunks()
            output_format.write(map(output_format.encode, chunks), stream)
        return row_count

    def write_file(
        self,
        file: ScoreFile,
        given: SparseScores | None,
        output: FilePath,
        output_format: OutputFormat,
    ) -> int:
        """Write the results atomically, and return the number of rows."""
        thread_count, row_count = self.threads or get_thread_count(), 0
        has_known_size = file.table.sample.fraction > 0

        def read_tasks() -> Iterator[tuple[Chunk, slice]]:
            nonlocal row_count
            for chunk in file.read_chunks():
                start, row_count = row_count, row_count + file.count_rows(chunk)
                yield chunk, slice(start, row_count)

        def process(task: tuple[Chunk, slice]) -> tuple[Any, float]:
            chunk, rows = task
            decoded = file.decode(chunk)
            run_query = partial(
                self._run_query,
                scores=decoded.scores,
                labels=file.labels,
                given=given and given.take(rows),
                threads=thread_count if chunk.fraction > 0.5 else 1,
            )
            extra = {query.value: np.asarray(run_query(query)) for query in self.extra_queries}
            block = output_format.encode(file.encode(decoded, run_query(self.query), extra))
            return block, chunk.fraction if has_known_size else rows.stop - rows.start

        def compute_blocks() -> Generator[Any]:
            # This thread reads and writes, so it counts towards an explicit limit.
            worker_count = thread_count - 1 if self.threads else thread_count
            with (
                progress.track_task("Correcting", 1 if has_known_size else None) as advance,
                ThreadPoolExecutor(max(worker_count, 1)) as executor,
            ):
                parallel_map = partial(executor.map, buffersize=thread_count)
                for block, amount in (parallel_map if thread_count > 1 else map)(
                    process, read_tasks()
                ):
                    yield block
                    advance(amount)

        with open_output(output) as stream, closing(compute_blocks()) as blocks:
            output_format.write(blocks, stream)
        return row_count

    def _run_query(
        self,
        query: Query,
        scores: Scores,
        labels: tuple[str, ...],
        given: SparseScores | None,
        threads: int,
    ) -> Any:
        """With given labels the rows carry their ids, for the error about a contradiction."""
        method = partial(getattr(self.pipeline, query.value), threads=threads, given=given)
        if (
            isinstance(scores, SparseScores)
            and scores.matrix.nnz == np.prod(scores.matrix.shape) > 0
        ):
            # No score is absent, and the dense kernels are faster.
            result = self._run_query(query, scores.matrix.toarray(), labels, given, threads)
            if result.ndim == 1:
                return result
            cells = result.ravel(), scores.matrix.indices, scores.matrix.indptr
            return replace(scores, matrix=sparse.csr_array(cells, result.shape))
        if given is None:
            return method(scores)
        if isinstance(scores, SparseScores):
            return method(replace(scores, index=given.index))
        return method(pd.DataFrame(scores, given.index, list(labels), copy=False)).to_numpy()

    def _write_directory(
        self, file: ScoreFile, given: SparseScores | None, output: Path, scheduler: str | None
    ) -> int:
        """Write the results of each part to the same relative path under `output`."""
        parts = file.split_parts()
        given_parts: list[SparseScores | None] = [None] * len(parts)
        if given is not None:
            counts = (sum(map(part.count_rows, part.read_chunks())) for part in parts)
            given_parts = [
                given.take(slice(*span)) for span in pairwise(accumulate(counts, initial=0))
            ]
        output_format = OutputFormat(
            partial(_encode_part, partition_keys=list(parts[0].table.partition_keys)),
            partial(write_parquet, metadata={_OUTPUT_MARKER: "1"}),
        )
        job = self if scheduler is None else replace(self, threads=self.threads or 1)
        write_part = partial(job.write_file, output_format=output_format)
        map_parts = map if scheduler is None else partial(map_on_cluster, scheduler)
        row_count = 0
        with (
            _replace_directory(output) as directory,
            progress.track_task("Files corrected", len(parts)) as advance,
        ):
            targets = [directory / path for path in file.table.parts]
            for parent in {target.parent for target in targets}:
                parent.mkdir(parents=True, exist_ok=True)
            # A cluster may write a part twice, which does no harm.
            for part_row_count in map_parts(write_part, parts, given_parts, targets):
                row_count += part_row_count
                advance(1)
            for unfinished in list(directory.rglob(".*")):  # left by a worker that died
                unfinished.unlink(missing_ok=True)
        return row_count


def _encode_part(chunk: Chunk, partition_keys: list[str]) -> pa.Table:
    return encode_parquet(chunk).drop_columns(partition_keys)


@contextmanager
def _replace_directory(output: Path) -> Iterator[Path]:
    """Yield an empty directory, which replaces `output` if the block succeeds."""
    target = output.resolve()
    temporary, backup = (target.with_name(f".{token_hex(4)}.{target.name}") for _ in range(2))
    try:
        _validate_replaceable(output)
        temporary.mkdir()
        yield temporary
        _validate_replaceable(output)
        if target.exists():
            shutil.copymode(target, temporary)
            target.rename(backup)
        temporary.rename(target)
    except OSError as error:
        raise EntailError(f"Cannot write the directory {output}: {error.strerror}.") from error
    finally:
        if backup.exists() and not target.exists():
            backup.rename(target)
        for leftover in (temporary, backup):
            shutil.rmtree(leftover, ignore_errors=True)


def _validate_replaceable(output: Path) -> None:
    for path in [output, *output.rglob("*")]:
        if path.exists() and not path.is_dir() and (path == output or not _has_marker(path)):
            raise EntailError(
                f"Cannot replace {output} with a directory of results: {path} is not from an "
                "earlier run. Name a new or empty directory."
            )


def _has_marker(path: Path) -> bool:
    try:
        return _OUTPUT_MARKER.encode() in (pq.read_schema(path).metadata or {})
    except pa.ArrowException, OSError:
        return False
