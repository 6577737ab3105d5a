# Every target installs what it needs into .venv. PYTHON chooses the interpreter (3.10 or later).
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
export PATH := $(CURDIR)/.tools/programs/bin:$(PATH)

.PHONY: demo test quick lint stubs docs bench installs

demo: .venv/has-all
	$(BIN)/python examples/demo.py

# Tests start many processes, each of which would compile the code again where PYTHONDONTWRITEBYTECODE is set.
test: .venv/has-dev
	$(BIN)/python -m compileall -q client server tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile

quick: .venv/has-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	PYTHON=$(PYTHON) scripts/stubs.sh --check

stubs:
	PYTHON=$(PYTHON) scripts/stubs.sh

docs: .venv/has-dev
	$(BIN)/python scripts/reference.py

bench: .venv/has-bench
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --no-deps litdata megatron-core mosaicml-streaming
	$(BIN)/python -m benchmarks

installs: .venv/has-dev
	PYTHON=$(PYTHON) $(BIN)/pytest tests/installs/check_installs.py

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[$*]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
