"""Running a function in a worker process, under limits on time and memory.

PySDD holds the GIL and exits the process on failure, and a Prolog program may never terminate.
The worker is a new interpreter, not a `multiprocessing` child, so it can be started from daemonic
processes, from notebooks and from scripts without a `__main__` guard.
"""

import atexit
import ctypes
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import IO, Any, Literal, NamedTuple, NoReturn

import psutil

from entail_logic.utils import progress
from entail_logic.utils.errors import LimitError
from entail_logic.utils.limits import SizeLimitError, read_memory_quota

type MessageKind = Literal["pid", "stage", "task", "advance", "returned", "raised", "exited"]

_POLL_SECONDS = 0.02
_EXIT_TIMEOUT_SECONDS = 5
_MAX_REUSABLE_BYTES = 300 * 2**20
_USABLE_QUOTA_FRACTION = 0.9  # stop the worker before the kernel's OOM killer picks a process
# PySDD and ProbLog both recurse once per label.
_STACK_BYTES = 2**29
_WINDOWS_STACK_BYTES = 2**28 - 2**20
_PR_SET_PDEATHSIG = 1
_STARTUP_CODE = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from entail_logic.utils.worker import serve_requests; serve_requests()"
)


class ResourceLimitError(LimitError):
    """The worker was stopped. The message is a clause, such as 'it took over 5 s'."""

    def __init__(self, reason: str, stage: object = None) -> None:
        super().__init__(reason)
        self.stage = stage


class WorkerCrashedError(ResourceLimitError):
    """The worker failed to start or exited unexpectedly. The message gives the cause."""


class WorkerSizeLimitError(ResourceLimitError, SizeLimitError):
    """The function stopped because its result would be too large."""


class _Request(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[object, ...]
    timeout: float


def run_in_worker[Result](
    function: Callable[..., Result], *arguments: object, seconds: float, memory: float
) -> Result:
    """Call a module-level function in a worker, with at most `seconds` and `memory` bytes.

    The function's exceptions and progress tasks reach the caller. Exceeding a limit raises
    `ResourceLimitError`, whose `stage` is the last value passed to `report_stage`.
    """
    worker = _take_idle_worker() or _WorkerProcess()
    try:
        kind, value = worker.execute_request(_Request(function, arguments, seconds), memory)
    except BaseException:
        worker.stop()
        raise
    if _measure_memory(worker.pid) < _MAX_REUSABLE_BYTES:
        _idle_workers.append(worker)
    else:
        worker.stop()
    if kind == "raised":
        raise value
    result: Result = value
    return result


def report_stage(stage: object) -> None:
    """In the worker: record the current step, for the error message if a limit is exceeded."""
    _send_message("stage", stage)


class _WorkerProcess:
    """The parent's handle on one worker."""

    def __init__(self) -> None:
        self._messages: SimpleQueue[tuple[MessageKind, Any]] = SimpleQueue()
        self._last_error_line: deque[bytes] = deque(maxlen=1)
        started = Future[subprocess.Popen[bytes]]()
        threading.Thread(target=self._start_and_listen, args=(started,), daemon=True).start()
        self.process = started.result()
        self.pid = self.process.pid  # on Windows a launcher's, until the worker reports its own
        self._stderr_reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._stderr_reader.start()

    def execute_request(self, request: _Request, max_bytes: float) -> tuple[MessageKind, Any]:
        """Send `request`, and enforce the limits until the reply: "returned" or "raised"."""
        assert self.process.stdin is not None
        with suppress(OSError):  # the listener reports that the worker has exited
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
        deadline = time.monotonic() + request.timeout
        quota = read_memory_quota()
        free_quota_bytes = _USABLE_QUOTA_FRACTION * (quota - _measure_memory(os.getpid()))
        stage = None
        with ExitStack() as current_task:
            while True:
                try:
                    kind, value = self._messages.get(timeout=_POLL_SECONDS)
                except Empty:
                    kind, value = None, None
                if isinstance(value, ResourceLimitError):
                    value.stage = stage
                match kind:
                    case "returned" | "raised":
                        return kind, value
                    case "stage":
                        stage = value
                    case "pid":
                        self.pid = value
                    case "task":
                        current_task.close()
                        advance = current_task.enter_context(progress.track_task(*value))
                    case "advance":
                        advance(value)
                if time.monotonic() > deadline:
                    raise ResourceLimitError(f"it took over {request.timeout:g} s", stage)
                if kind == "exited":
                    raise WorkerCrashedError(self._describe_exit(), stage)
                if kind == "stage":  # these can be too frequent to measure the memory after each
                    continue
                used_bytes = _measure_memory(self.pid)
                if used_bytes > max_bytes:
                    reason = f"it needed over {max_bytes / 2**30:.3g} GB of memory"
                    raise ResourceLimitError(reason, stage)
                if used_bytes > free_quota_bytes:
                    reason = f"it reached the container's memory quota of {quota / 2**30:.3g} GB"
                    raise ResourceLimitError(reason, stage)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        assert self.process.stdin is not None
        with suppress(OSError):
            self.process.stdin.close()

    def _start_and_listen(self, started: Future[subprocess.Popen[bytes]]) -> None:
        """Linux kills the worker when its parent thread ends, so this thread must outlive it."""
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _STARTUP_CODE, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            )
        except OSError as error:
            started.set_exception(WorkerCrashedError(f"its process could not start ({error})"))
            return
        started.set_result(process)
        assert process.stdout is not None
        try:
            with process.stdout, suppress(EOFError, pickle.UnpicklingError):
                while True:
                    self._messages.put(pickle.load(process.stdout))
        finally:
            self._messages.put(("exited", None))

    def _read_stderr(self) -> None:
        assert self.process.stderr is not None
        with self.process.stderr as lines:
            self._last_error_line.extend(filter(bytes.strip, lines))

    def _describe_exit(self) -> str:
        """Give the cause of an unexpected exit: the signal, or the status and the last error."""
        try:
            status = self.process.wait(_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return "its process sent an unreadable reply"
        if status < 0:
            cause = f"its process ended early on signal {-status} ({signal.strsignal(-status)})"
            return f"{cause}, possibly for lack of memory" if -status == signal.SIGKILL else cause
        self._stderr_reader.join(_EXIT_TIMEOUT_SECONDS)
        cause = f"its process ended early with exit status {status}"
        if self._last_error_line:
            cause += f" ({self._last_error_line[0].decode(errors='replace').strip()})"
        return cause


def _measure_memory(pid: int) -> int:
    """Return the resident memory of a process in bytes, or 0 if it has exited."""
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0


# Starting an interpreter takes longer than most jobs, so a worker that stayed small is reused.
_idle_workers: list[_WorkerProcess] = []
# A forked process neither uses nor closes its parent's workers: their pipes' locks may be held.
_inherited_workers: list[_WorkerProcess] = []


def _take_idle_worker() -> _WorkerProcess | None:
    while True:
        try:
            worker = _idle_workers.pop()
        except IndexError:
            return None
        if worker.process.poll() is None:
            return worker
        worker.stop()


@atexit.register
def stop_idle_workers() -> None:
    """Stop the workers that are kept for reuse."""
    while worker := _take_idle_worker():
        worker.stop()


def _release_inherited_workers() -> None:
    _inherited_workers.extend(_idle_workers)
    _idle_workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_inherited_workers)


# The rest of this module runs in the worker.

_reply_stream: IO[bytes] | None = None


def serve_requests() -> None:
    """Run the worker until the parent closes its end of the pipe."""
    global _reply_stream
    if sys.platform == "linux":  # the kernel then kills it with its parent, whoever holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    _reply_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the output of C libraries must not mix with the replies
    # On Windows, loading a library blocks while any thread reads the standard input.
    request_stream = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        _send_message("pid", os.getpid())
        requests: SimpleQueue[_Request] = SimpleQueue()
        try:
            threading.stack_size(_STACK_BYTES)
        except ValueError:
            threading.stack_size(_WINDOWS_STACK_BYTES)
        threading.Thread(target=_execute_requests, args=(requests,)).start()
        while True:
            requests.put(pickle.load(request_stream))
    except BaseException as error:
        _exit_with_error(error)


def _execute_requests(requests: SimpleQueue[_Request]) -> None:
    try:
        with progress.use_display(_forward_progress):
            while True:
                function, arguments, timeout = requests.get()
                # This watchdog needs no GIL, so it also ends a function that never releases it.
                faulthandler.dump_traceback_later(min(timeout, 1e6) + 2, exit=True)
                try:
                    _send_message("returned", function(*arguments))
                except MemoryError:
                    raise
                except Exception as error:
                    _send_message("raised", error)
                faulthandler.cancel_dump_traceback_later()
    except BaseException as error:
        _exit_with_error(error)


def _exit_with_error(error: BaseException) -> NoReturn:
    """Exit at once, with `error` as the last line of the standard error, for the parent."""
    try:
        print(*"".join(traceback.format_exception_only(error)).split(), file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _send_message(kind: MessageKind, value: object) -> None:
    if _reply_stream is not None:
        pickle.dump((kind, value), _reply_stream, protocol=pickle.HIGHEST_PROTOCOL)
        _reply_stream.flush()


@contextmanager
def _forward_progress(description: str, total: float | None) -> Iterator[progress.ProgressCallback]:
    """A progress display that sends to the parent, at most once per polling interval."""
    unsent_amount, last_send_time = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal unsent_amount, last_send_time
        unsent_amount += amount
        if time.monotonic() - last_send_time > _POLL_SECONDS:
            _send_message("advance", unsent_amount)
            unsent_amount, last_send_time = 0.0, time.monotonic()

    _send_message("task", (description, total))
    yield advance
