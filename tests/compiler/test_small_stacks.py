"""CPython on Windows refuses a thread stack of 256 MiB or more."""

import os
import subprocess
import sys

AS_ON_WINDOWS = """
import pathlib, threading
set_size = threading.stack_size
def stack_size(size=0):
    if size >= 2**28:
        pathlib.Path(__file__).with_name("refused").touch()
        raise ValueError("size not valid")
    return set_size(size)
threading.stack_size = stack_size
"""


def test_rules_compile_where_a_large_stack_is_refused(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(AS_ON_WINDOWS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    code = "import entail_logic as el; print(el.compile(el.implies('a', 'b'), cache=False).labels)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "['a', 'b']\n", done.stderr
    assert (tmp_path / "refused").exists()
