from pathlib import Path

import pytest

import entail_logic as el

TOY_PATH = Path(__file__).resolve().parents[2] / "rules" / "toy.pl"


@pytest.fixture
def toy_text():
    return TOY_PATH.read_text()


@pytest.fixture
def load_texts(tmp_path):
    """Return a function that writes texts to a.pl, b.pl and c.pl, and loads them together."""

    def write_and_load(*texts, **options):
        paths = [tmp_path / f"{name}.pl" for name in "abc"[: len(texts)]]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, encoding="utf-8", newline="")
        return el.load_rules(*paths, **options)

    return write_and_load
