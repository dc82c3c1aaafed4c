"""The cache directory, and atomic writes."""

import pytest

import entail_logic as el
from entail_logic.utils.files import get_cache_directory, write_atomically


def test_cache_directory_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("ENTAIL_LOGIC_CACHE", str(tmp_path))
    assert get_cache_directory() == tmp_path


def test_no_cache_directory_without_a_home_directory(monkeypatch):
    pwd = pytest.importorskip("pwd")
    for name in ("ENTAIL_LOGIC_CACHE", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)  # raises KeyError, like a missing entry
    assert get_cache_directory() is None


def test_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "out.txt"
    path.write_text("old")
    with pytest.raises(RuntimeError), write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise RuntimeError
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_missing_output_directory_is_named(tmp_path):
    with (
        pytest.raises(el.EntailError, match=r"directory '.*missing' does not exist"),
        write_atomically(tmp_path / "missing" / "out.txt"),
    ):
        pass
