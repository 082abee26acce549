PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadgroup

.PHONY: demo docs tutorials test test-full test-floors lint bench

demo: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/demo.py $(ARGS)

docs: $(VENV)/.docs
	$(BIN)/python docs/assemble_site.py
	PATH="$(abspath $(BIN)):$$PATH" zensical build --strict --clean

tutorials: $(VENV)/.tutorials
	$(BIN)/python docs/render_tutorials.py $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) $(ARGS)

test-full: $(VENV)/.dev
	$(PYTEST) -m "slow or not slow" $(ARGS)

# The library and its adapters, on the lowest versions that pyproject.toml allows.
FLOORS ?= build/floors
test-floors: PYTHON = python3.10
test-floors: $(FLOORS)/.installed
	$(FLOORS)/bin/python -m pytest -n 2 --dist loadgroup --ignore tests/benchmarks --ignore tests/test_install.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

BENCHMARKS := $(filter-out demo report,$(basename $(notdir $(wildcard benchmarks/*.py))))
ifneq ($(filter bench,$(MAKECMDGOALS)),)
ifeq ($(filter $(NAME),$(BENCHMARKS)),)
$(error Name a benchmark, as in `make bench NAME=zsda_digits ARGS="--scale smoke"`. There are: $(BENCHMARKS))
endif
endif

bench: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/$(NAME).py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp an extra. torchmeta caps torch below 1.10, so it comes without its dependencies.
$(VENV)/.benchmarks $(VENV)/.dev $(VENV)/.docs $(VENV)/.tutorials: $(VENV)/.%: pyproject.toml uniform_prior/_version.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(BIN)/python -m pip install --quiet --no-deps torchmeta==1.8.0
	touch $@

$(FLOORS)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(FLOORS)
	sed -n '/^dependencies/,/^benchmarks/p; /scikit-learn/p' $< | grep -oE '[a-z-]+>=[0-9.]+' | sed 's/>=/==/' \
		| sort -u > $(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install --quiet --constraint $(FLOORS)/floors.txt --editable ".[dev]"
	$(FLOORS)/bin/python -m pip install --quiet --no-deps torchmeta==1.8.0
	touch $@
