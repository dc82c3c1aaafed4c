"""Progress reporting. Long tasks report here, and an application installs a display for them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

type ProgressCallback = Callable[[float], None]
type Display = Callable[[str, float | None], AbstractContextManager[ProgressCallback]]


@contextmanager
def _discard_progress(description: str, total: float | None) -> Iterator[ProgressCallback]:
    yield lambda amount: None


_display: ContextVar[Display] = ContextVar("display", default=_discard_progress)


def track_task(
    description: str, total: float | None = None
) -> AbstractContextManager[ProgressCallback]:
    """Start a task of `total` units. Call the yielded callback with each completed amount."""
    return _display.get()(description, total)


@contextmanager
def use_display(display: Display) -> Iterator[None]:
    """Send every task that starts inside the block to `display`."""
    with _display.set(display):
        yield
