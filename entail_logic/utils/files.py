"""Atomic writes, protection of inputs from being overwritten, and the cache directory."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from platformdirs import user_cache_path

from entail_logic.utils.errors import EntailError

FilePath = str | os.PathLike[str]


def get_cache_directory() -> Path | None:
    """Return `$ENTAIL_LOGIC_CACHE` or the user's cache directory, which may not exist yet.

    Returns None if the user has no home directory, as in a container with an arbitrary user id.
    """
    if configured := os.environ.get("ENTAIL_LOGIC_CACHE"):
        return Path(configured)
    try:
        directory = user_cache_path("entail-logic")
    except KeyError, RuntimeError:
        return None
    return directory if directory.is_absolute() else None


def validate_output_path(
    output: FilePath | None, *inputs: FilePath | None, writes_rules: bool = False
) -> None:
    """Raise `EntailError` if `output` is, contains or is inside an input, following links.

    An existing rule file may hold manual edits, so it is replaced only if `writes_rules`.
    """
    if output is None or os.fspath(output) == "-":
        return
    output_path = Path(output).expanduser().resolve()
    for input_path in filter(None, inputs):
        with suppress(OSError):  # the reader reports a missing input
            if _is_overlapping(output_path, input_path):
                raise EntailError(
                    f"Writing {output} would change the input {input_path}. Write elsewhere."
                )
    if not writes_rules and output_path.suffix.lower() == ".pl" and output_path.is_file():
        raise EntailError(f"Writing {output} would replace a rule file. Write elsewhere.")


def _is_overlapping(output_path: Path, input_path: FilePath) -> bool:
    if os.fspath(input_path) == "-":
        return output_path.is_file() and os.path.samestat(
            output_path.stat(), os.fstat(sys.stdin.fileno())
        )
    resolved = Path(input_path).expanduser().resolve()
    if not (resolved.is_file() or resolved.is_dir()):
        return False
    return _is_within(resolved, output_path) or _is_within(output_path, resolved)


def _is_within(inner: Path, outer: Path) -> bool:
    """Whether `outer` is the same file as `inner` or as one of its parent directories."""
    return outer.exists() and any(
        path.exists() and outer.samefile(path) for path in (inner, *inner.parents)
    )


@contextmanager
def write_atomically(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds."""
    try:
        if Path(path).is_char_device() or Path(path).is_fifo():
            yield Path(path)  # renaming over /dev/null or a pipe would destroy it
            return
        final_path = Path(path).resolve()
        temporary_path = final_path.with_name(f".{token_hex(4)}.{final_path.name}")
        try:
            temporary_path.touch(exist_ok=False)
            if final_path.is_file():
                shutil.copymode(final_path, temporary_path)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(final_path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        directory = Path(path).parent
        if not directory.is_dir():
            raise EntailError(
                f"Cannot write {path}: directory '{directory}' does not exist. Create it first."
            ) from error
        raise EntailError(
            f"Cannot write {path}: {error.strerror or error}. "
            f"Check that directory '{directory}' is writable and has free space."
        ) from error
