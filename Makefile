PYTHON ?= python3
BIN := .venv/bin
SCENARIO ?= scenarios/student_teacher.yaml

.PHONY: run test test-cuda lint benchmark benchmark-gpu

run: .venv/has-dropsde
	$(BIN)/dropsde run $(SCENARIO)

test: .venv/has-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-cuda: .venv/has-dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(BIN)/pytest -m cuda

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: .venv/has-benchmark
	$(BIN)/python -m benchmarks.student_teacher $(FLAGS)
	$(BIN)/python -m benchmarks.completion $(FLAGS)
	$(BIN)/python -m benchmarks.cnn $(FLAGS)
	$(BIN)/python -m benchmarks.scaling $(FLAGS)
	$(BIN)/python -m benchmarks.memory $(FLAGS)
	$(BIN)/python -m benchmarks.prediction $(FLAGS)
	$(BIN)/python -m benchmarks.accuracy $(FLAGS)

benchmark-gpu: .venv/has-benchmark
	$(BIN)/python -c "import torch; assert not torch.cuda.is_available()" 2>/dev/null \
	  || $(BIN)/python -m pip install --quiet --constraint constraints.txt "jax[cuda13]"
	$(BIN)/python -m benchmarks.gpu $(FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# has-dropsde is the package alone; any other name is one of its extras.
.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable "$(if $(filter dropsde,$*),.,.[$*])"
	touch $@
