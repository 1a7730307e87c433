PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The source folders, arranged as they are imported: mypy and import-linter need real packages.
TREE := build/lint
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
GRAPHS ?= 10000
PROGRAMS ?= 1000
MUTATIONS ?= 10000

.PHONY: demo test test-slow test-zoo test-models fuzz supported-operators ops-reference lint bench gpu-pack

demo: $(VENV)/demo.stamp
	$(BIN)/pullback demo $(ARGS)

# For example: make test ARGS="tests/ops -k conv"
test: $(VENV)/dev.stamp
	$(PYTEST) $(ARGS)

test-slow: $(VENV)/dev.stamp
	$(PYTEST) -m "slow and not models and not emulated" $(ARGS)

# For example: make test-zoo ARGS="-k 'llama and train_step'". ARGS=--record writes docs/models.md.
test-zoo: $(VENV)/dev.stamp
	$(PYTEST) tests/zoo -m zoo $(ARGS)

# All of docs/architecture.md's fuzzers, with new seeds. It needs g++ and Node.
fuzz: $(VENV)/dev.stamp
	$(PYTEST) tests/fuzz -m "" --graphs $(GRAPHS) --programs $(PROGRAMS) --mutations $(MUTATIONS) $(ARGS)

# It downloads pretrained models.
test-models: $(VENV)/dev.stamp
	$(BIN)/python -m pytest -m models -rP $(ARGS)

# Writes docs/supported-operators.md.
supported-operators: $(VENV)/dev.stamp
	$(BIN)/python scripts/supported_operators.py $(ARGS)

# Writes docs/ops.md.
ops-reference: $(VENV)/dev.stamp
	$(BIN)/python scripts/ops_reference.py

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TREE) && mkdir -p $(TREE)
	cp -Rp api $(TREE)/pullback && cp -Rp backends compiler ir ops $(TREE)/pullback/
	cd $(TREE) && "$(CURDIR)/$(BIN)/mypy" --strict --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" -p pullback
	cd $(TREE) && "$(CURDIR)/$(BIN)/lint-imports" "$(CURDIR)/pyproject.toml" --no-cache

# Without arguments, it rewrites the figures in docs/performance.md.
# For example: make bench ARGS="conv step.mlp --eager-only", or ARGS="tt --draw 3 --against ../old"
bench: $(VENV)/dev.stamp
	$(BIN)/python -m benchmarks $(if $(TARGET),--target $(TARGET)) $(ARGS)

# Packs TVM into build/gpu, for scripts/gpu_report.py on a machine without network.
gpu-pack:
	$(PYTHON) scripts/gpu_pack.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra. It is older than pyproject.toml when the dependencies may have changed.
$(VENV)/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
