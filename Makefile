PYTHON ?= python3
BIN := .venv/bin
SCENARIO ?= scenarios/student_teacher.yaml

.PHONY: run test lint benchmark

run: .venv/has-dev
	$(BIN)/dropsde run $(SCENARIO)

test: .venv/has-dev
	$(BIN)/pytest

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: .venv/has-benchmark
	$(BIN)/python -m benchmarks.student_teacher $(FLAGS)
	$(BIN)/python -m benchmarks.completion $(FLAGS)
	$(BIN)/python -m benchmarks.cnn $(FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
