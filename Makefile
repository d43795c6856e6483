# Each target sets up its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOLDERS := ir frontends targets partitioner quantizer deploy exporters tasks analysis
TYPED ?= build/typed

.PHONY: demo test lint types

demo: $(VENV)/.product
	$(BIN)/offramp demo

test: $(VENV)/.tests $(VENV)/.tflite-runtimes
	$(BIN)/pytest -n auto --dist worksteal $(PYTEST_ARGS)

lint: types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(shell git ls-files '*.c' '*.h' '*.inc')

# mypy needs the package in its installed shape.
types: $(VENV)/.tests
	rm -rf $(TYPED)/offramp && mkdir -p $(TYPED)
	cp -rs $(CURDIR)/driver $(TYPED)/offramp
	cp -rs $(addprefix $(CURDIR)/,$(FOLDERS)) $(TYPED)/offramp/
	cd $(TYPED) && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml offramp

$(VENV)/.product: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.tests: $(VENV)/.product
	$(BIN)/pip install --quiet --editable ".[test,lint]"
	touch $@

# The runtimes that boards have. The first needs NumPy 1, so they get an environment of their own.
$(VENV)/.tflite-runtimes: $(VENV)/.product
	$(PYTHON) -m venv $(VENV)/tflite-runtimes
	-$(VENV)/tflite-runtimes/bin/pip install --quiet tflite-runtime==2.14.0 "numpy<2" tflite-micro && touch $@
