"""Every example in the README, the docs, the docstrings and examples/ runs as it is shown."""

import doctest
import os
import pkgutil
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

import entail_logic

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [
    module.name
    for module in pkgutil.walk_packages(entail_logic.__path__, "entail_logic.")
    if ">>>" in Path(module.module_finder.find_spec(module.name).origin).read_text("utf-8")
]


def assert_printed(line, printed):
    """Assert that `printed` has a line with the same words, and numbers within a tolerance."""
    fraction = re.compile(r"[-+]?\d+(?:\.\d+|(?=%))")

    def mask_numbers(text):
        return " ".join(fraction.sub("#", text).split())

    def parse_numbers(text):
        return list(map(float, fraction.findall(text)))

    if line.strip() and not line.endswith("..."):
        candidates = [
            parse_numbers(actual)
            for actual in printed.splitlines()
            if mask_numbers(actual) == mask_numbers(line)
        ]
        expected = pytest.approx(parse_numbers(line), rel=0.02, abs=0.01)
        assert expected in candidates, f"{line}\n{printed}"


@pytest.fixture(autouse=True)
def use_temporary_checkout(tmp_path, monkeypatch):
    for directory in ("rules", "examples"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)  # its idle threads spin, and would starve the other test processes
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, cli):
    namespace = {"__name__": "__main__"}
    text = page.read_text("utf-8")
    for language, code in re.findall(r"^```(python|console)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
            continue
        for command, expected_output in re.findall(
            r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code.replace("\\\n", " "), re.M
        ):
            if command.startswith("entail-logic ") and not re.search("[|<>]", command):
                result = cli(*shlex.split(command, comments=True)[1:])
                assert result.code == 0, f"{command}\n{result.err}"
                printed = result.out + result.err
            else:
                printed = subprocess.check_output(command, shell=True, text=True)
            for line in expected_output.splitlines():
                assert_printed(line, printed)
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    result = doctest.testmod(import_module(name), optionflags=doctest.NORMALIZE_WHITESPACE)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(script, capsys):
    if model := re.search(r'^MODEL = "(.*)"', script.read_text("utf-8"), re.M):
        from transformers import AutoModel

        try:
            AutoModel.from_pretrained(model[1])
        except OSError:
            pytest.skip(f"{model[1]} cannot be downloaded from Hugging Face")
    runpy.run_path(f"examples/{script.name}", run_name="__main__")
    printed = capsys.readouterr().out
    for line in (ROOT / "tests" / "printed" / f"{script.stem}.txt").read_text("utf-8").splitlines():
        assert_printed(line, printed)


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in entail_logic.__all__:
        assert getattr(entail_logic, name).__doc__, name
        assert re.search(rf"\b{name}\b", text), name
