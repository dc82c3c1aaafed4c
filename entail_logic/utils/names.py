"""Normalization of label and column names, for comparing different spellings."""

from collections.abc import Iterable
from unicodedata import normalize


def normalize_name(name: str) -> str:
    """Normalize letter case, Unicode form and whitespace.

    >>> normalize_name(" Red  Wine")
    'red wine'
    """
    return " ".join(normalize("NFKC", name).casefold().split())


def normalize_tag(name: str) -> str:
    """Apply `normalize_name`, and remove the trailing period that may end a list of tags."""
    return normalize_name(name).removesuffix(".")


def split_commas(items: Iterable[str] | None) -> list[str]:
    """Flatten the values of a repeatable option, each of which may be a comma-separated list."""
    return [name.strip() for item in items or () for name in item.split(",")]
