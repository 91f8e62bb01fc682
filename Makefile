# Each target does its own set-up. It needs only Python 3.11 or later.

PYTHON ?= python3
UV ?= $(or $(shell command -v uv 2>/dev/null),.tools/bin/uv)
BIN := .venv/bin

export UV_PYTHON_DOWNLOADS := never
export UV_PROJECT_ENVIRONMENT := .venv
unexport VIRTUAL_ENV

.PHONY: help demo test soak lint format install install-dev

help:
	@echo "make demo     survey the standard library's source with a fan-out; needs no key"
	@echo "make test     run the tests; ARGS='-k name' goes to pytest"
	@echo "make soak     run the property tests long: 100,000 schedules with faults"
	@echo "make lint     check the style, the types and the direction of imports"
	@echo "make format   mend the style"
	@echo "make install  only install the tellask command into $(BIN)"

demo: install
	$(BIN)/tellask run examples/stdlib/topology.yaml
	@echo "To see every event of that run: $(BIN)/tellask log"

test: install-dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

soak: install-dev
	$(BIN)/python tests/properties/soak.py $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

install: | $(filter .tools/%,$(UV))
	$(UV) sync --quiet --frozen --inexact --no-dev

install-dev: | $(filter .tools/%,$(UV))
	$(UV) sync --quiet --frozen --inexact

.tools/bin/uv:
	$(PYTHON) .ci/get_uv.py
