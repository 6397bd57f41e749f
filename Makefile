PYTHON ?= python3
BIN := .venv/bin
SCENARIO ?= scenarios/student_teacher.yaml

# What `make benchmark` runs. FLAGS=--quick only shows that each works.
BENCHMARKS ?= student_teacher small_models completion cnn own_module layer main_job \
  schedules measuring scaling memory tables prediction accuracy ranges false_alarms coverage

.PHONY: run test test-avx2 test-cuda lint benchmark benchmark-gpu

run: .venv/has-dropsde
	$(BIN)/dropsde run $(SCENARIO)

test: .venv/has-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The kernels as a processor without AVX-512 gets them.
test-avx2: .venv/has-dev
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma $(BIN)/pytest --numprocesses 2 --dist loadfile \
	  tests/engines/test_kernels.py tests/engines/test_parity.py tests/models/test_factorization.py

test-cuda: .venv/has-dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(BIN)/pytest -m cuda

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: .venv/has-benchmark
	set -e; for each in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$each $(FLAGS); done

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
