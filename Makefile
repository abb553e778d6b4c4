# Every dependency has a wheel for the version in .python-version. A later version works too, but may need compilers.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(shell python$(PYTHON_VERSION) -c '' 2>/dev/null && echo python$(PYTHON_VERSION) || echo python3)
BIN := .venv/bin

.PHONY: demo test test-unit test-lowest compile-checked lint pin

demo: .venv/demo-installed
	$(BIN)/streamer demo

# Compiled code gives no error for an index that is out of range, so the tests turn on Numba's bounds checks.
test test-unit test-lowest compile-checked: export NUMBA_BOUNDSCHECK = 1

test: lint compile-checked
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

test-unit: compile-checked
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m 'not (kafka or browser or slow)'

# Fills the cache first, so that the parallel test processes do not each compile the same kernels.
compile-checked: .venv/test-installed
	$(BIN)/python -m streamer.worker.precompile

# The same tests with the lowest versions that pyproject.toml allows. TESTS chooses some of them.
test-lowest: .venv-lowest/installed
	NUMBA_CACHE_DIR=$(CURDIR)/.cache/numba-lowest .venv-lowest/bin/pytest $(TESTS)

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

pin: .venv/test-installed
	$(BIN)/uv pip compile --quiet --universal --upgrade --python-version $(PYTHON_VERSION) --no-header --no-annotate \
		--all-extras --group dev --output-file constraints.txt pyproject.toml

$(BIN)/pip: .python-version
	@$(PYTHON) -c 'import sys; sys.version_info >= tuple(map(int, "$(PYTHON_VERSION)".split("."))) \
		or sys.exit("streamer needs Python $(PYTHON_VERSION) or later: run make with PYTHON=/path/to/python")'
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --upgrade pip

.venv/demo-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[demo]'
	touch $@

.venv/test-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[demo,registry]' --group dev
	touch $@

.venv-lowest/installed: pyproject.toml | .venv/test-installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip compile --quiet --resolution lowest-direct --all-extras --output-file .venv-lowest/lowest.txt pyproject.toml
	$(BIN)/uv pip install --quiet --python .venv-lowest --constraint .venv-lowest/lowest.txt \
		--all-extras --requirements pyproject.toml --editable . --group dev
	touch $@
