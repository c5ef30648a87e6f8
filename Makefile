PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION) python3 python
PORT ?= 8000
BIN := .venv/bin
VENV := .venv/has-python$(PYTHON_VERSION)
CHECK_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2>/dev/null
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo install test lint constraints

demo: .venv/has-train
	$(BIN)/ctrserve demo --port $(PORT)

install: .venv/has-train

test: .venv/has-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what is installed now.
constraints: .venv/has-dev
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' | grep -viE '^(nvidia|cuda|triton==)' > constraints.txt

# Keeps a .venv that has the right Python, and replaces any other.
$(VENV):
	@$(BIN)/python $(CHECK_VERSION) && exit; \
	for python in $(PYTHON); do \
	    $$python $(CHECK_VERSION) && exec $$python -m venv --clear .venv; \
	done; \
	echo "ctrserve needs Python $(PYTHON_VERSION), and found it in none of: $(PYTHON)." >&2; \
	echo "Install it, as with 'uv python install $(PYTHON_VERSION)' or 'pyenv install $(PYTHON_VERSION)'," \
	    "or give its path with 'make PYTHON=/path/to/python'." >&2; \
	exit 1
	@touch $@

.venv/has-train: pyproject.toml constraints.txt $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[train]'
	touch $@

.venv/has-dev: pyproject.toml constraints.txt $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[train,dev]'
	touch .venv/has-train $@
