"""Log messages, warnings and progress bars, all on standard error."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from entail_logic.cli.flags import render_flags
from entail_logic.utils import progress

_PROGRESS_LOG_INTERVAL_SECONDS = 10

_command_flags: dict[str, str] = {}


def set_command_flags(flags: Mapping[str, str]) -> None:
    """Set the flags of the running command, by parameter name."""
    _command_flags.clear()
    _command_flags.update(flags)


def format_message(message: object) -> str:
    """Return a library message with its parameter names as the running command's flags."""
    return render_flags(str(message), _command_flags)


def print_message(message: object) -> None:
    """Print a message on standard error, which keeps it apart from the command's result."""
    print(format_message(message), file=sys.stderr)


@contextmanager
def redirect_library_output() -> Iterator[None]:
    """Print the library's log messages, warnings and progress while the block runs."""
    logger = logging.getLogger("entail_logic")
    logger.setLevel(logging.INFO)
    logger.handlers = [_ConsoleHandler()]
    display = _show_progress_bar if sys.stderr.isatty() else _log_progress
    with warnings.catch_warnings(), progress.use_display(display):
        warnings.showwarning = lambda message, *_, **__: print_message(f"Warning: {message}")
        yield


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


@cache
def _get_progress_bars() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )


@contextmanager
def _show_progress_bar(
    description: str, total: float | None
) -> Iterator[progress.ProgressCallback]:
    bars = _get_progress_bars()
    task = bars.add_task(description, total=total)
    bars.start()
    try:
        yield lambda amount: bars.advance(task, amount)
    finally:
        bars.remove_task(task)
        if not bars.tasks:
            bars.stop()


@contextmanager
def _log_progress(description: str, total: float | None) -> Iterator[progress.ProgressCallback]:
    """Print a progress line at intervals, where standard error is not a terminal."""
    completed, last_log_time = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal completed, last_log_time
        completed += amount
        is_finished = bool(total and completed >= total)
        if not is_finished and time.monotonic() - last_log_time > _PROGRESS_LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            status = f"{completed / total:.0%}" if total else f"{completed:,.0f}"
            print_message(f"{description}: {status}")

    yield advance
