"""The package's exceptions and warning, and helpers that format their messages."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

MAX_ERRORS = 20


class EntailError(ValueError):
    """The input is invalid. The message names the location of the error and how to fix it.

    Examples
    --------
    >>> import entail_logic as el
    >>> try:
    ...     el.Limits(seconds=0)
    ... except el.EntailError as error:
    ...     print(error)
    seconds= must be above 0, got 0.
    """


class ParameterError(EntailError):
    """A parameter has an invalid value, or conflicts with another parameter."""


class LimitError(EntailError):
    """A job needs more time, more memory or a larger circuit than its `Limits` allow."""


class RuleError(EntailError):
    """Rules contain one or more errors. `args` holds one message for each."""

    def __str__(self) -> str:
        return "\n".join(self.args)


class EntailWarning(UserWarning):
    """The result is correct for the input, but the input is probably not what was intended."""


class ErrorCollector:
    """Collects distinct error messages, so that one run reports up to `MAX_ERRORS` of them."""

    def __init__(self) -> None:
        self.messages: dict[str, None] = {}  # an insertion-ordered set

    def add(self, location: object, message: str) -> None:
        """Record `message`, prefixed with `location` unless that is empty."""
        self.messages[f"{location}: {message}" if location else message] = None
        if len(self.messages) >= MAX_ERRORS:
            raise RuleError(*self.messages, f"Stopped after {MAX_ERRORS} errors.")

    @contextmanager
    def capture(self, location: object = None) -> Iterator[None]:
        """Record an `EntailError` or `RuleError` from the block. Other subclasses propagate."""
        try:
            yield
        except EntailError as error:
            if type(error) not in (EntailError, RuleError):
                raise
            for message in error.args:
                self.add(location, message)

    def raise_if_errors(self) -> None:
        """Raise a `RuleError` with all recorded messages, if there are any."""
        if self.messages:
            raise RuleError(*self.messages)


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """Suggest the most similar known name, as a sentence with a leading space, or return ''."""
    candidates = {candidate.strip().casefold(): candidate for candidate in known}
    matches = get_close_matches(name.strip().casefold(), candidates, n=1)
    return f' Did you mean "{candidates[matches[0]]}"?' if matches else ""


def format_names(names: Sequence[object], max_names: int = 8) -> str:
    """Quote the first `max_names` names and count the rest."""
    quoted = ", ".join(f'"{name}"' for name in names[:max_names])
    return quoted if len(names) <= max_names else f"{quoted} and {len(names) - max_names:,} more"


def format_row(position: int, name: object = None) -> str:
    """Return "Row 3", or "Row 3 (index photo7)" if the row's `name` differs from its position."""
    return f"Row {position}" if name in (None, position) else f"Row {position} (index {name})"


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 rule" or "1,200 rules"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def find_duplicates[T](items: Iterable[T]) -> list[T]:
    """Return the items that occur more than once, in order of first occurrence."""
    return [item for item, count in Counter(items).items() if count > 1]
