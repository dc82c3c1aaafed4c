import pytest

import entail_logic as el
from entail_logic.compiler import cache, driver

ROW = {"a": 0.3, "b": 0.8}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ENTAIL_LOGIC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def correct_label_a(rule_text):
    return el.compile(el.parse_rules(rule_text), ["a", "b"]).correct(ROW)["a"]


def test_a_second_run_does_not_compile(cache_directory, monkeypatch):
    expected = correct_label_a("implies(a, b).")
    monkeypatch.setattr(driver, "run_in_worker", lambda *_, **__: pytest.fail("compiled again"))
    assert correct_label_a("implies(a, b).  % a comment changes nothing") == expected


def test_edited_rules_never_read_a_stale_circuit(cache_directory):
    assert correct_label_a("implies(a, b).") == pytest.approx(0.24 / 0.94)
    assert correct_label_a("implies(b, a).") == pytest.approx(0.3 / 0.44)
    assert correct_label_a("0.5::implies(a, b).") == pytest.approx(0.27 / 0.97)
    assert correct_label_a("0.9::implies(a, b).") == pytest.approx(0.246 / 0.946)


@pytest.mark.parametrize(
    "corrupt", [lambda b: b"", lambda b: b[:-3], lambda b: b[:-4] + b"\xff\xff\xff\x7f"]
)
def test_a_corrupt_entry_is_replaced(cache_directory, corrupt):
    expected = correct_label_a("implies(a, b).")
    (entry,) = cache_directory.glob("*.circuit")
    content = entry.read_bytes()
    entry.write_bytes(corrupt(content))
    assert correct_label_a("implies(a, b).") == expected
    assert entry.read_bytes() == content


def test_rules_compile_with_an_unwritable_cache_directory(cache_directory):
    cache_directory.write_text("a file, not a directory")
    assert correct_label_a("implies(a, b).") == pytest.approx(0.24 / 0.94)


def test_rules_compile_without_a_cache_directory(cache_directory, monkeypatch):
    monkeypatch.setattr(driver, "get_cache_directory", lambda: None)
    assert correct_label_a("implies(a, b).") == pytest.approx(0.24 / 0.94)
    assert not list(cache_directory.glob("*.circuit"))


def test_the_oldest_entries_are_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_ENTRIES", 2)
    for rule_text in ("implies(a, b).", "implies(b, a).", "never([a, b])."):
        correct_label_a(rule_text)
    assert len(list(cache_directory.glob("*.circuit"))) == 2
