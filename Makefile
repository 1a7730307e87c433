PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The source folders, arranged as they are imported: mypy and import-linter need real packages.
TREE := build/lint

.PHONY: lint

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TREE) && mkdir -p $(TREE)
	cp -Rp api $(TREE)/pullback && cp -Rp backends compiler ir ops $(TREE)/pullback/
	cd $(TREE) && $(CURDIR)/$(BIN)/mypy --strict --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache -p pullback
