"""Cached kernels are never stale, and work where there is no cache."""

import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import entail_logic as el
from entail_logic.utils import jit

KERNEL_SOURCE = """
import logging
from entail_logic.utils.jit import kernel
from callee import scale_value

logging.basicConfig(level=logging.INFO)

@kernel
def scale_first(pair):
    return scale_value(pair.first)
"""
CALLEE_SOURCE = """
from entail_logic.utils.jit import inlined
from constants import FACTOR

@inlined
def scale_value(value):
    return FACTOR * value
"""
PAIR_SOURCE = """
import collections
Pair = collections.namedtuple("Pair", "first second")
"""
CALL_SCRIPT = """
import sample
from pairs import Pair
print(sample.scale_first(Pair(10, 20)))
"""


@pytest.fixture
def run_script(tmp_path):
    """Return a function that runs a script in a new process, beside a kernel in several files."""
    (tmp_path / "sample.py").write_text(KERNEL_SOURCE)
    (tmp_path / "callee.py").write_text(CALLEE_SOURCE)
    (tmp_path / "constants.py").write_text("FACTOR = 2")
    (tmp_path / "pairs.py").write_text(PAIR_SOURCE)
    environment = os.environ | {"PYTHONPATH": str(Path(el.__file__).parents[1])}
    environment.pop("NUMBA_CACHE_DIR", None)

    def run(script=CALL_SCRIPT):
        result = subprocess.run(
            [sys.executable, "-B", "-c", script],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stderr
        return int(result.stdout), "Compiling numerical kernels" in result.stderr

    return run


def test_only_a_change_of_code_or_types_recompiles(run_script, tmp_path):
    assert run_script() == (20, True)
    assert run_script() == (20, False)
    (tmp_path / "constants.py").write_text("FACTOR = 3")
    assert run_script() == (30, True)
    (tmp_path / "callee.py").write_text(CALLEE_SOURCE.replace("* value", "+ value"))
    assert run_script() == (13, True)
    (tmp_path / "pairs.py").write_text(PAIR_SOURCE.replace("first second", "second first"))
    assert run_script() == (23, True)


def test_upgrade_under_a_running_process_leaves_no_stale_code(run_script):
    upgrade = """
import pathlib, sample
for path in map(pathlib.Path, ["sample.py", "callee.py"]):
    path.write_text(path.read_text().replace("* value", "+ value") + "# version 2")
"""
    assert run_script(upgrade + CALL_SCRIPT) == (20, True)
    assert run_script() == (12, True)


def test_another_python_build_does_not_share_the_cache(run_script):
    another_build = """
from entail_logic.utils import jit
jit.EXTENSION_SUFFIXES = [".cpython-314t-another-build.so"]
"""
    assert run_script() == (20, True)
    assert run_script(another_build + CALL_SCRIPT) == (20, True)
    assert run_script() == (20, False)


def test_edit_to_the_module_of_a_primitive_recompiles(run_script, tmp_path):
    source = """
from entail_logic.utils.jit import primitive

class Emitter:
    def emit_operation(builder, value):
        return builder.add(value, value)

@primitive("int64", "int64")
def scale_value(builder, value):
    return Emitter.emit_operation(builder, value)
"""
    (tmp_path / "callee.py").write_text(source)
    assert run_script() == (20, True)
    (tmp_path / "callee.py").write_text(source.replace("builder.add", "builder.mul"))
    assert run_script() == (100, True)


def test_truncated_cache_files_are_replaced(run_script, tmp_path):
    run_script()
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[:-50])
    assert run_script() == (20, True)
    assert run_script() == (20, False)


@pytest.mark.skipif(sys.platform == "win32", reason="needs the pwd module")
def test_read_only_install_without_a_home_runs_with_no_cache(run_script, tmp_path):
    # File permissions do not restrict root, so a file blocks the directory and `access` is mocked.
    (tmp_path / "__pycache__").touch()
    container = """
import os, pwd
for name in ("HOME", "XDG_CACHE_HOME"):
    os.environ.pop(name, None)
pwd.getpwuid = dict().__getitem__
os.access = lambda path, mode, **options: mode != os.W_OK
"""
    files = set(tmp_path.rglob("*"))
    assert run_script(container + CALL_SCRIPT) == (20, True)
    assert set(tmp_path.rglob("*")) == files


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_fork_while_another_thread_loads_a_kernel(run_script):
    script = """
import os, signal, threading, time, sample
from pairs import Pair
from entail_logic.utils import jit

pair, is_loading = Pair(10, 20), threading.Event()

def pause_while_loading():
    is_loading.set()
    time.sleep(0.2)

jit._log_compilation_once = pause_while_loading
threading.Thread(target=sample.scale_first, args=(pair,)).start()
is_loading.wait()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(sample.scale_first(pair._replace(first=1.5))))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_script(script)[0] == 3


def test_disabled_jit_is_reported(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(el.EntailError, match="NUMBA_DISABLE_JIT"):
        jit.kernel(lambda value: value)(1)
