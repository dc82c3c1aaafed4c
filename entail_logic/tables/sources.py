"""Opening files for reading and writing, whether plain, compressed or a standard stream."""

import codecs
import io
import os
import re
import shutil
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from tempfile import mkstemp
from typing import IO

from xopen import xopen

from entail_logic.utils.errors import EntailError, LimitError
from entail_logic.utils.files import FilePath, write_atomically

STANDARD_STREAM = "-"
MAX_TEXT_CHARACTERS = 2**28
RULE_FORMATS = {
    ".pl": "problog",
    ".obo": "obo",
    ".arff": "arff",
    **dict.fromkeys([".cnf", ".dimacs"], "dimacs"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".xlsx", ".xls", ".parquet"], "table"),
    **dict.fromkeys([".owl", ".xml", ".rdf", ".ttl", ".nt"], "XML or RDF"),
    **dict.fromkeys([".yml", ".yaml"], "YAML"),
}
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst)$")
_DECOMPRESSOR_MODULE = re.compile("zlib|isal|igzip|lzma|zstd")
_HEAD_BYTES = 4096


class InputFile:
    """A file that can be read repeatedly. A pipe is first copied to a temporary file.

    `name` is the name for messages, `suffix` the suffix without that of the compression, and
    `head` the first bytes after decompression.
    """

    def __init__(self, path: FilePath, encoding: str | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise EntailError(f"Expected the path of a file, got a {type(path).__name__}.")
        is_stdin = os.fspath(path) == STANDARD_STREAM
        self.name = "standard input" if is_stdin else os.fspath(path)
        self.path = Path(path).expanduser()
        self.suffix = get_format_suffix(path)
        self.encoding = encoding
        with self.translate_errors():
            if is_stdin or self.path.is_fifo() or self.path.is_char_device():
                with nullcontext(sys.stdin.buffer) if is_stdin else self.path.open("rb") as pipe:
                    self.path = self._copy_to_temporary_file(pipe)
            with self.open_binary() as stream, self.path.open("rb") as raw_stream:
                self.head: bytes = stream.read(_HEAD_BYTES)
                self.is_compressed = self.head != raw_stream.read(_HEAD_BYTES)

    @cached_property
    def uncompressed_path(self) -> Path:
        """The path of the decompressed content, for formats that need random access."""
        with self.open_binary() as stream:
            return self._copy_to_temporary_file(stream) if self.is_compressed else self.path

    def estimate_fraction(self, byte_count: int) -> float:
        """Return the fraction of the content that `byte_count` is, or 0 if the size is unknown."""
        return 0.0 if self.is_compressed else byte_count / self.path.stat().st_size

    @contextmanager
    def open_binary(self) -> Iterator[IO[bytes]]:
        with self.translate_errors(), xopen(self.path, "rb", threads=0) as stream:
            yield stream

    @contextmanager
    def open_text(self, newline: str | None = None) -> Iterator[IO[str]]:
        with self.open_binary() as stream:
            is_utf8 = codecs.lookup(self.encoding or "utf-8").name == "utf-8"
            text = io.TextIOWrapper(
                stream, "utf-8-sig" if is_utf8 else self.encoding, newline=newline
            )
            if not self.encoding and b"\0" in self.head[:4]:  # UTF-16 with no byte-order mark
                raise UnicodeError
            yield text

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise decoding, decompression and system errors as an `EntailError` about this file."""
        try:
            yield
        except UnicodeError as error:
            raise EntailError(
                f"{self.name} is not {self.encoding or 'UTF-8'} text. Name its encoding, as in "
                'encoding="cp1252" or encoding="utf-16".'
            ) from error
        except Exception as error:
            if type(error) is LookupError:
                raise EntailError(f"Cannot read {self.name}: {error}. Check encoding=.") from error
            # Each decompressor has its own exception class, and xopen picks one per platform.
            is_corrupt = _DECOMPRESSOR_MODULE.search(type(error).__module__)
            if not (is_corrupt or isinstance(error, OSError | EOFError)):
                raise
            cause = getattr(error, "strerror", None) or error
            raise EntailError(f"Cannot read {self.name}: {cause}.") from error

    def _copy_to_temporary_file(self, stream: IO[bytes]) -> Path:
        descriptor, temporary_path = mkstemp(prefix="entail-logic-")
        weakref.finalize(self, os.unlink, temporary_path)
        with os.fdopen(descriptor, "wb") as file:
            shutil.copyfileobj(stream, file)
        return Path(temporary_path)


def strip_compression_suffix(path: FilePath) -> Path:
    """Return the file name in lower case: "scores.csv" for "Scores.CSV.gz"."""
    return Path(_COMPRESSION_SUFFIX.sub("", Path(path).name.lower()))


def get_format_suffix(path: FilePath) -> str:
    """Return the suffix that names the format: ".csv" for "Scores.CSV.gz"."""
    return strip_compression_suffix(path).suffix


def read_text(source: FilePath | InputFile) -> str:
    """Read a whole file of rules as text."""
    file = source if isinstance(source, InputFile) else InputFile(source)
    with file.open_text() as stream:
        try:
            text = stream.read(MAX_TEXT_CHARACTERS + 1)
        except UnicodeDecodeError as error:
            line_number = error.object.count(b"\n", 0, error.start) + 1
            raise EntailError(
                f"{file.name}, line {line_number}: this is not {error.encoding.upper()} text. Save "
                'it as UTF-8 or, for a taxonomy, pass load_hierarchy(encoding="cp1252").'
            ) from error
    if len(text) > MAX_TEXT_CHARACTERS:
        raise LimitError(f"{file.name} is over 256 MB, the limit for rules. Is it the right file?")
    return text


def validate_problog_path(path: FilePath) -> None:
    """Refuse to write rules under a name that would be read back as another format."""
    suffix = get_format_suffix(path)
    if RULE_FORMATS.get(suffix, "problog") != "problog":
        raise EntailError(
            f"Rules are written as ProbLog, but {path} would be read as a {suffix} file. "
            "Give it the suffix .pl."
        )


@contextmanager
def open_output(path: FilePath) -> Iterator[IO[bytes]]:
    """Open `path` for an atomic write, compressed as its suffix says. "-" is standard output."""
    if os.fspath(path) != STANDARD_STREAM:
        with (
            write_atomically(path) as temporary_path,
            xopen(temporary_path, "wb", compresslevel=1, threads=0) as file,
        ):
            yield file
        return
    try:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise EntailError(f"Cannot write to standard output: {error.strerror}.") from error
