"""A saved model's container: a zip file with a JSON manifest, a rule file and arrays."""

import io
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from entail_logic import __version__
from entail_logic.rules.loader import parse_rules
from entail_logic.rules.problog.editor import save_text
from entail_logic.rules.problog.metadata import compute_digest
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.errors import EntailError, LimitError
from entail_logic.utils.files import FilePath, write_atomically

# Format 1 always has the training rows, and no portable classifiers. Format 3 has a rule file of
# format 3, may have a null metric, and may have portable classifiers alone.
MODEL_FORMAT = 3
RULE_MEMBER = "rules.pl"

_MANIFEST_MEMBER = "model.json"
_ALWAYS_ALLOWED_BYTES = 2**28
_MAX_COMPRESSION_RATIO = 200  # that of a forest is about 6


class ArchiveWriter:
    """Adds members to a model file. `manifest` is written last."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self.manifest: dict[str, Any] = {"format": MODEL_FORMAT, "entail_logic": __version__}

    def write_bytes(self, name: str, content: bytes) -> None:
        self._file.writestr(name, content)

    def write_text(self, name: str, text: str) -> None:
        self.write_bytes(name, text.encode(errors="backslashreplace"))

    def write_array(self, name: str, array: NDArray[Any]) -> None:
        with self._file.open(f"{name}.npy", "w", force_zip64=True) as member:
            np.save(member, array, allow_pickle=False)

    def write_rules(self, rules: Rules) -> None:
        """Add the model's rule file, and the digest that detects an edit inside the archive."""
        text = rules.text()
        self.write_text(RULE_MEMBER, text)
        self.manifest["rules_digest"] = compute_digest(text)


class ArchiveReader:
    """Reads the members of a model file whose format is supported."""

    def __init__(self, file: zipfile.ZipFile, path: FilePath) -> None:
        self._file, self.path, self._members = file, path, set(file.namelist())
        self.manifest: dict[str, Any] = json.loads(file.read(_MANIFEST_MEMBER))
        if self.manifest["format"] not in range(1, MODEL_FORMAT + 1):
            raise EntailError(
                f"{path} has model format {self.manifest['format']}, but entail-logic "
                f"{__version__} reads up to {MODEL_FORMAT}. Upgrade entail-logic."
            )

    def has_member(self, name: str) -> bool:
        return name in self._members

    def read_bytes(self, name: str) -> bytes:
        return self._file.read(name)

    def read_text(self, name: str) -> str:
        return io.TextIOWrapper(io.BytesIO(self.read_bytes(name)), "utf-8-sig").read()

    def read_array(self, name: str) -> NDArray[Any]:
        return np.asarray(np.load(io.BytesIO(self.read_bytes(f"{name}.npy")), allow_pickle=False))

    def read_rules(self, name: str = RULE_MEMBER) -> Rules:
        return parse_rules(self.read_text(name), f"{self.path}/{name}")

    def has_edited_rules(self) -> bool:
        """Whether the rule file was changed inside the archive."""
        return compute_digest(self.read_text(RULE_MEMBER)) != self.manifest["rules_digest"]

    def validate_has_rules(self) -> None:
        if "rules_digest" not in self.manifest:
            raise EntailError(
                f"{self.path} is a credal model, which has no rules. Name another model."
            )


@contextmanager
def create_archive(path: FilePath) -> Iterator[ArchiveWriter]:
    """Write a whole model file or, if the block raises, leave `path` unchanged."""
    with (
        write_atomically(path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file,
    ):
        writer = ArchiveWriter(file)
        yield writer
        file.writestr(_MANIFEST_MEMBER, json.dumps(writer.manifest, indent=1, default=_to_json))


@contextmanager
def open_archive(path: FilePath) -> Iterator[ArchiveReader]:
    """Open a model file. An unexpected exception in the block is reported as damage to it."""
    not_a_model = (
        f"{path} is not a saved model, or is truncated. "
        "Give a file that `entail-logic fit` or save_model wrote."
    )
    try:
        file = zipfile.ZipFile(path)
    except OSError as error:
        raise EntailError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except zipfile.BadZipFile as error:
        raise EntailError(not_a_model) from error
    with file:
        if _MANIFEST_MEMBER not in file.namelist():
            raise EntailError(not_a_model)
        validate_compression_ratio(file, Path(path).stat().st_size, path)
        try:
            yield ArchiveReader(file, path)
        except EntailError:
            raise
        except Exception as error:
            raise EntailError(
                f"{path} is damaged ({type(error).__name__}: {error}). "
                "Copy it again, or fit the model again."
            ) from error


def export_rules(path: FilePath, output: FilePath) -> None:
    """Write a saved model's rule file to `output`, without loading its classifiers."""
    with open_archive(path) as archive:
        archive.validate_has_rules()
        text = archive.read_text(RULE_MEMBER)
    save_text(text, output, overwrite=False)


def validate_compression_ratio(file: zipfile.ZipFile, byte_count: int, path: FilePath) -> None:
    """Refuse a zip file of `byte_count` bytes whose members would exhaust the memory."""
    uncompressed_bytes = sum(member.file_size for member in file.infolist())
    if uncompressed_bytes > max(_ALWAYS_ALLOWED_BYTES, _MAX_COMPRESSION_RATIO * byte_count):
        raise LimitError(
            f"{path} unpacks to over {_MAX_COMPRESSION_RATIO} times its size, which no saved "
            "model does. Get the model again from its source."
        )


def _to_json(value: object) -> object:
    """Convert a parameter that JSON lacks: a NumPy value from a grid search, a path or a set."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise EntailError(f"Cannot save the parameter value {value!r}. Use numbers, text and lists.")
