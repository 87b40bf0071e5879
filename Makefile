# Every target first sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint

demo: $(VENV)/.installed
	$(BIN)/apexjit demo

test: $(VENV)/.tools
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

test-slow: $(VENV)/.tools
	$(BIN)/pip install -q -e '.[examples]'
	$(BIN)/pytest -m slow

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
