PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
BOOTSTRAPPED_UV := .uv/bin/uv
UV := $(or $(shell command -v uv),$(BOOTSTRAPPED_UV))
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python \
    --constraints constraints.txt --editable

.PHONY: demo test lint benchmark

demo: .venv/.installed
	$(BIN)/fedmia run scenarios/quickstart.toml --out results/quickstart
	$(BIN)/fedmia run scenarios/shift-bound.toml --out results/shift-bound

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmark: .venv/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

# Outside the clone, where pyenv does not read .python-version, which may name a missing version.
$(BOOTSTRAPPED_UV):
	@(cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.uv") && \
	    .uv/bin/python -m pip install --quiet uv || { \
	    echo "error: cannot install uv with $(PYTHON). Install uv (https://docs.astral.sh/uv/)," \
	        "or any Python 3 with its venv module (Debian: python3-venv), and run make again." >&2; \
	    exit 1; }

.venv/.created: .python-version | $(UV)
	@$(UV) venv --quiet --clear --no-project --python $(PYTHON_VERSION) .venv || { \
	    echo "error: fedmia requires Python $(PYTHON_VERSION), and uv could not find or download it." \
	        "Install Python $(PYTHON_VERSION) (https://www.python.org/downloads/)," \
	        "put python$(PYTHON_VERSION) on PATH, and run make again." >&2; \
	    exit 1; }
	@touch $@

.venv/.installed: pyproject.toml constraints.txt .venv/.created | $(UV)
	$(INSTALL) .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt .venv/.created | $(UV)
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.installed
