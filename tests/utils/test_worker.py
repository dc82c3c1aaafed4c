"""The worker process reports why it failed, and respects a container's memory quota."""

import math
import os
import signal
import sys
import time

import pytest

from entail_logic.utils import limits, worker
from entail_logic.utils.worker import ResourceLimitError, WorkerCrashedError, run_in_worker

GENEROUS_LIMITS = {"seconds": 120, "memory": 2**32}


@pytest.fixture(autouse=True)
def stop_idle_workers():
    worker.stop_idle_workers()


@pytest.fixture
def create_cgroups(tmp_path, monkeypatch):
    """Return a function that mocks this process's control groups with files in `tmp_path`."""

    def create(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(limits, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    return create


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": 500}, 500),
        ("0::/", {"memory.max": "max"}, math.inf),
        ("0::/job/step", {"job/memory.max": 300, "job/step/memory.max": "max"}, 300),
        ("4:memory:/docker/abc\n1:cpu:/", {"memory/memory.limit_in_bytes": 700}, 700),
        ("1:cpu:/", {"memory/memory.limit_in_bytes": 700}, math.inf),
    ],
)
def test_memory_quota_is_the_lowest_cgroup_limit(create_cgroups, membership, files, expected):
    create_cgroups(membership, files)
    assert limits.read_memory_quota() == expected


def test_memory_quota_is_infinite_without_cgroups(create_cgroups):
    assert limits.read_memory_quota() == math.inf


def test_worker_stops_at_the_memory_quota(create_cgroups):
    create_cgroups("0::/", {"memory.max": 2**24})
    with pytest.raises(ResourceLimitError, match=r"memory quota of 0\.0156 GB"):
        run_in_worker(time.sleep, 60, **GENEROUS_LIMITS)


def test_import_error_at_startup_is_reported(tmp_path, monkeypatch):
    (tmp_path / "psutil.py").write_text("raise ImportError('libexample.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(WorkerCrashedError, match=r"ImportError: libexample\.so is") as raised:
        run_in_worker(os.getpid, **GENEROUS_LIMITS)
    assert "memory" not in str(raised.value)


def test_function_that_the_worker_cannot_import_is_reported(monkeypatch):
    module = type(sys)("parent_only")
    exec("def do_nothing(): pass", vars(module))
    monkeypatch.setitem(sys.modules, "parent_only", module)
    with pytest.raises(WorkerCrashedError, match="No module named 'parent_only'"):
        run_in_worker(module.do_nothing, **GENEROUS_LIMITS)


def test_missing_interpreter_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(WorkerCrashedError, match="could not start"):
        run_in_worker(os.getpid, **GENEROUS_LIMITS)


def test_failed_allocation_is_reported():
    with pytest.raises(WorkerCrashedError, match="MemoryError"):
        run_in_worker(bytearray, 2**60, **GENEROUS_LIMITS)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_only_sigkill_suggests_lack_of_memory():
    with pytest.raises(WorkerCrashedError, match=r"signal 9 .*lack of memory"):
        run_in_worker(signal.raise_signal, signal.SIGKILL, **GENEROUS_LIMITS)
    with pytest.raises(WorkerCrashedError, match=r"signal 15 \(Terminated[^)]*\)$"):
        run_in_worker(signal.raise_signal, signal.SIGTERM, **GENEROUS_LIMITS)
