PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OVERLAYS := $(CURDIR)/$(VENV)/overlays
LOCK := requirements/lock.txt
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal --disable-warnings
INSTALL := $(BIN)/python -m pip install -q $(addprefix -c ,$(LOCK))
COMPILE := $(BIN)/uv pip compile -q --universal --python-version 3.10 --no-annotate --custom-compile-command "make lock"

.PHONY: demo test lint test-main test-notebooks test-package test-kaggle test-fastai1 test-oldest try-newest lock refresh-lock export benchmarks docs

demo: $(VENV)/installed
	$(BIN)/python -W ignore::FutureWarning -m fastai_memsafe.demo $(ARGS)

test: lint test-main test-kaggle test-fastai1

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-main: test-notebooks test-package

test-notebooks: $(VENV)/installed-dev
	OMP_NUM_THREADS=1 MPLBACKEND=Agg $(BIN)/nbdev-test --n-workers 2

test-package: $(VENV)/installed-dev
	$(PYTEST)

test-kaggle test-oldest: test-%: $(OVERLAYS)/%/installed
	PYTHONPATH=$(OVERLAYS)/$* $(PYTEST) -m "not slow"

test-fastai1: $(OVERLAYS)/fastai1/installed
	PYTHONPATH=$(OVERLAYS)/fastai1 MPLBACKEND=Agg $(BIN)/nbdev-test nbs/v1 --ignore-fname none --n-workers 0
	PYTHONPATH=$(OVERLAYS)/fastai1 $(PYTEST) tests/v1

# The newest releases, with no lock and nothing held back, in an environment of their own.
# Users have no nbdev, so the package is tested even where a release breaks that.
try-newest:
	rm -rf $(VENV)/newest
	$(MAKE) --keep-going test-main VENV=$(VENV)/newest LOCK=

# Follows a change in settings.ini or requirements/*.in, and keeps every locked version that still fits.
lock: $(BIN)/uv
	$(COMPILE) $(ARGS) pyproject.toml --all-extras -c requirements/held.in -o $(LOCK)
	for name in kaggle fastai1 oldest; do \
		$(COMPILE) $(ARGS) --no-deps requirements/$$name.in -o requirements/$$name.txt || exit; \
	done

refresh-lock:
	$(MAKE) lock ARGS=--upgrade

export: $(OVERLAYS)/fastai1/installed
	$(BIN)/ruff format nbs
	$(BIN)/nbdev-clean --clear-all
	$(BIN)/nbdev-export
	$(BIN)/python docs/write_reference.py reference.md
	PYTHONPATH=$(OVERLAYS)/fastai1 $(BIN)/python docs/write_reference.py reference-fastai1.md

benchmarks: $(VENV)/installed-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

# Other counts spawn their workers, and then the stock loaders in the lessons cannot fork theirs.
docs: $(VENV)/installed-dev
	PYTHONPATH=$(CURDIR) OMP_NUM_THREADS=1 $(BIN)/nbdev-docs --n-workers 0

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install -q uv

$(VENV)/installed: settings.ini $(LOCK) | $(BIN)/python
	$(INSTALL) -e .
	touch $@

$(VENV)/installed-%: settings.ini $(LOCK) | $(BIN)/python
	$(INSTALL) -e ".[$*]"
	touch $@

$(OVERLAYS)/%/installed: requirements/%.txt | $(VENV)/installed-dev
	rm -rf $(@D)
	$(BIN)/python -m pip install -q --no-deps --target $(@D) -r $<
	touch $@
