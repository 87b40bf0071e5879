# Each target first sets up the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
BIN := $(VENV)/bin
PYTEST_ARGS ?= -n auto --maxprocesses 8 --dist worksteal
OLDEST_VENV ?= .venvs/oldest

.PHONY: demo test test-slow test-oldest lint docs conda

demo: $(VENV)/.installed
	$(BIN)/apexjit demo

test: $(VENV)/.tools
	$(BIN)/pytest $(PYTEST_ARGS)

test-slow: $(VENV)/.tools
	$(BIN)/pip install -q -e '.[examples]'
	$(BIN)/pytest -m slow

# Needs uv. Triton 3.0's interpreter loads wrong values under NumPy 2.
test-oldest:
	uv venv -q --allow-existing --python 3.10 $(OLDEST_VENV)
	uv pip install -q --upgrade --python $(OLDEST_VENV) torch==2.4.0 'numpy<2' -e '.[test]'
	$(OLDEST_VENV)/bin/pytest $(PYTEST_ARGS)

lint: $(VENV)/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site has the repository's layout, so that the same links work in both.
docs: $(VENV)/.installed
	$(BIN)/pip install -q -e '.[docs]'
	rm -rf build/manual && mkdir -p build/manual
	cp -R README.md CHANGELOG.md LICENSE docs examples build/manual
	$(BIN)/zensical build --clean --strict

# Needs rattler-build, which also installs the package and runs the demo.
conda:
	rattler-build build --recipe packaging/conda -c conda-forge --output-dir build/conda

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q '$(TORCH)' -e .
	touch $@

# A CPU build of torch brings no Triton, whose interpreter and compiler test the kernels.
$(VENV)/.tools: $(VENV)/.installed
	$(BIN)/pip install -q -e '.[test,lint]'
	$(BIN)/pip show -q triton || $(BIN)/pip install -q 'triton; sys_platform == "linux"'
	touch $@
