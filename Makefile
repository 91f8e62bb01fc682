# Each target does its own set-up. It needs only Python 3.11 or later.

PYTHON ?= python3
UV ?= $(or $(shell command -v uv 2>/dev/null),.tools/bin/uv)
BIN := .venv/bin
BIOME := cd tests/js && node_modules/.bin/biome check --error-on-warnings ../../runtime/viewer/scripts ../../runtime/viewer/*.css

export UV_PYTHON_DOWNLOADS := never
export UV_PROJECT_ENVIRONMENT := .venv
unexport VIRTUAL_ENV PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-slow test-postgres test-ray test-browser soak fuzz bench lint lint-js format format-js install install-dev install-all install-js

help:
	@echo "make demo     survey the standard library's source with a fan-out; needs no key"
	@echo "make test     run the tests; ARGS='-k name' goes to pytest"
	@echo "make test-slow   run the longer tests: every crash point, generated topologies, and real processes"
	@echo "make test-postgres, test-ray, test-browser   run the tests that need those; see CONTRIBUTING.md"
	@echo "make soak     run the property tests long: 100,000 schedules with faults"
	@echo "make fuzz     fuzz each parser for ten minutes; ARGS='table --minutes 1' selects"
	@echo "make bench    measure tellask beside its peers, and draw the chart; ARGS=--help lists the options"
	@echo "make lint     check the style, the types and the direction of imports"
	@echo "make format   fix the style"
	@echo "make lint-js, format-js   the same for the page's scripts alone; they need npm"
	@echo "make install  only install the tellask command into $(BIN)"

demo: install
	$(BIN)/tellask run examples/stdlib/topology.yaml
	@echo "To see every event of that run: $(BIN)/tellask log"

test: install-dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-slow: install-dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup -m 'slow and not postgres' $(ARGS)

test-postgres: install-all
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m postgres $(ARGS)

test-ray: install-all
	.ci/offline $(BIN)/pytest -m ray $(ARGS)

test-browser: install-all install-js
	$(BIN)/pytest -m browser $(ARGS)

soak: install-dev
	$(BIN)/python tests/properties/soak.py $(ARGS)

fuzz: install-dev
	$(UV) sync --quiet --frozen --inexact --group fuzz
	$(BIN)/python tests/fuzz/fuzz.py $(ARGS)

bench: | $(filter .tools/%,$(UV))
	$(UV) sync --quiet --frozen --inexact --no-dev --extra server
	UV=$(UV) $(BIN)/python benchmarks/peers/run.py $(ARGS)

lint: install-all lint-js
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/typed
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright
	$(BIN)/lint-imports --no-logo

lint-js: install-js
	$(BIOME)
	tests/js/node_modules/.bin/tsc --project tests/js

format: install-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

format-js: install-js
	$(BIOME) --write

install: | $(filter .tools/%,$(UV))
	$(UV) sync --quiet --frozen --inexact --no-dev

install-dev: | $(filter .tools/%,$(UV))
	$(UV) sync --quiet --frozen --inexact

install-all: | $(filter .tools/%,$(UV))
	$(UV) sync --quiet --frozen --inexact --all-extras --group browser --group pyright

install-js: tests/js/node_modules/.package-lock.json

tests/js/node_modules/.package-lock.json: tests/js/package-lock.json
	npm ci --prefix tests/js --no-audit --no-fund

.tools/bin/uv:
	$(PYTHON) .ci/get_uv.py
