import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from entail_logic.cli.app import main

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Only the first use of each kernel logs its compilation, which would make outputs depend on order.
logging.getLogger("entail_logic.utils.jit").disabled = True


@pytest.fixture(scope="session", autouse=True)
def use_temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENTAIL_LOGIC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def restore_recursion_limit():
    """ProbLog raises the limit, as does the compiler if a test runs it in this process."""
    limit = sys.getrecursionlimit()
    yield
    sys.setrecursionlimit(limit)


@pytest.fixture(scope="session")
def data_directory():
    if not DATA.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return DATA


@pytest.fixture
def cli(monkeypatch, capfd):
    """Run the command line in this process, and return .code, .out and .err."""
    monkeypatch.setattr(logging.getLogger("entail_logic"), "handlers", [])

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["entail-logic", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capfd.readouterr()
        return SimpleNamespace(code=exit_info.value.code or 0, out=out, err=err)

    return run
