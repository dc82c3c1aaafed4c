# Each target sets up what it needs in .venv, on the Python version in .python-version.
# To choose the interpreter, run make with PYTHON=/path/to/python.
ifeq ($(OS),Windows_NT)
BIN := .venv/Scripts
else
BIN := .venv/bin
endif

# Modules are compiled to bytecode when first imported, as most of the installed ones never are.
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench

demo: .venv/installed
	$(BIN)/entail-logic demo

test: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_reference.py --check

docs: .venv/installed-dev
	$(BIN)/python scripts/generate_reference.py

bench: .venv/installed-peers
	$(BIN)/python -m benchmarks

.venv/pyvenv.cfg: .python-version
	@sh scripts/create_venv.sh

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(PIP_INSTALL) --editable .
	touch $@

.venv/installed-%: pyproject.toml .venv/pyvenv.cfg
	$(PIP_INSTALL) --editable ".[$*]"
	touch $@
