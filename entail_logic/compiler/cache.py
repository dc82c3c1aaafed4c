"""Compiled graphs on disk, keyed by everything that determines their structure.

Names, strengths and calibration are not part of a graph, so they always come from the current
rules. A missing or unwritable directory, or a damaged entry, only causes a recompilation.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from entail_logic import __version__
from entail_logic.compiler.graph import Graph
from entail_logic.compiler.problem import Problem
from entail_logic.utils.errors import EntailError
from entail_logic.utils.files import write_atomically

_FORMAT_VERSION = 2
_MAX_BYTES = 2 * 2**30
_MAX_ENTRIES = 500
_HEADER_WORDS = 3


class CacheEntry:
    """One problem's file: a checksum that covers the key, then an int32 header and three arrays."""

    def __init__(self, directory: Path, problem: Problem) -> None:
        self._key = hashlib.sha256(repr((_FORMAT_VERSION, __version__, problem)).encode())
        self._path = directory / f"{self._key.hexdigest()}.circuit"

    def read(self) -> Graph | None:
        try:
            content = memoryview(self._path.read_bytes())
        except OSError:
            return None
        checksum, body = content[: self._key.digest_size], content[self._key.digest_size :]
        if checksum != self._compute_checksum(body):
            return None
        with suppress(OSError):
            self._path.touch()
        words = np.frombuffer(body, "<i4")
        size, root_count, variable_count = words[:_HEADER_WORDS].tolist()
        boundaries = [root_count, root_count + variable_count]
        roots, groups, nodes = np.split(words[_HEADER_WORDS:], boundaries)
        return Graph(nodes.reshape(-1, 3), roots, groups, size)

    def write(self, graph: Graph) -> None:
        header = [graph.size, len(graph.roots), len(graph.groups)]
        words = np.concatenate(
            [header, graph.roots, graph.groups, graph.nodes.ravel()], dtype="<i4"
        )
        with suppress(OSError, EntailError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with write_atomically(self._path) as temporary_path, temporary_path.open("wb") as file:
                file.writelines([self._compute_checksum(words.data), words.data])
            self._evict_oldest_entries()

    def _compute_checksum(self, body: memoryview) -> bytes:
        digest = self._key.copy()
        digest.update(body)
        return digest.digest()

    def _evict_oldest_entries(self) -> None:
        entries = [(path.stat(), path) for path in self._path.parent.glob("*.circuit")]
        entries.sort(key=lambda entry: -entry[0].st_mtime)
        total_bytes = 0
        for index, (status, path) in enumerate(entries):
            total_bytes += status.st_size
            if index >= _MAX_ENTRIES or (index > 0 and total_bytes > _MAX_BYTES):
                path.unlink()
