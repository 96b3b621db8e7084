PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: demo test test-slow lint check-wheel

demo: $(VENV)/installed
	$(BIN)/foveate demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow'

test-slow: $(VENV)/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the sdist, and the wheel from that. Give it a new VENV, so that nothing else is installed.
check-wheel: | $(BIN)/pip$(PYTHON_VERSION)
	rm -rf dist $(VENV)/installed*
	$(BIN)/pip install build
	$(BIN)/python -m build
	$(BIN)/pip install dist/*.whl
	cd $(VENV) && bin/foveate demo classify && bin/foveate predict everyday foveate-demo/classify/data/test/cat
	test -f $(VENV)/lib/python*/site-packages/foveate/py.typed

# Named by version, so that an environment of another Python is rebuilt.
$(BIN)/pip$(PYTHON_VERSION):
	@$(PYTHON) -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2>/dev/null || { \
	  echo "Foveate needs Python $(PYTHON_VERSION), because ONNX Runtime has no build for 3.15. Install it with 'uv python install $(PYTHON_VERSION)' or from python.org, or run: make PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; \
	  exit 1; }
	$(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip$(PYTHON_VERSION)
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/pip$(PYTHON_VERSION)
	$(BIN)/pip install --editable '.[dev]'
	touch $@ $(VENV)/installed
