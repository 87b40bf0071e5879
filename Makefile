# Every target first sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PYTEST_ARGS ?= -n auto --maxprocesses 8 --dist worksteal
VERSION_VENVS ?= .venvs

.PHONY: demo test test-slow test-versions test-oldest test-newest lint

demo: $(VENV)/.installed
	$(BIN)/apexjit demo

test: $(VENV)/.tools
	$(BIN)/pytest $(PYTEST_ARGS)

test-slow: $(VENV)/.tools
	$(BIN)/pip install -q -e '.[examples]'
	$(BIN)/pytest -m slow

test-versions: test-oldest test-newest

# These need uv. They take the CUDA build of torch, and so its own Triton: some 5 GB each.
test-oldest: STACK_PYTHON := 3.10
test-oldest: STACK_TORCH := torch==2.4.0
test-newest: STACK_PYTHON := 3.15
test-newest: STACK_TORCH := torch
test-oldest test-newest: test-%:
	uv venv -q --clear --python $(STACK_PYTHON) $(VERSION_VENVS)/$*
	uv pip install -q --python $(VERSION_VENVS)/$* '$(STACK_TORCH)' -e '.[test]'
	$(VERSION_VENVS)/$*/bin/pytest $(PYTEST_ARGS)

lint: $(VENV)/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q '$(TORCH)' -e .
	touch $@

# A CPU build of torch brings no Triton, whose interpreter and compiler test the kernels.
$(VENV)/.tools: $(VENV)/.installed
	$(BIN)/pip install -q -e '.[test,lint]'
	$(BIN)/pip show -q triton || $(BIN)/pip install -q 'triton==3.6.0; sys_platform == "linux"'
	touch $@
