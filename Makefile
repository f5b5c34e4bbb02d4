# Each target sets up what it needs in .venv.
PYTHON ?= python3
# The version that CI runs. For another: make test TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/.cli
	$(BIN)/ctckit demo

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks lstm models gru digits step loss transducer in_jax greedy mask opencl beam align data start

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.cli .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q "$(TORCH)" -e ".[$*]"
	touch $@
