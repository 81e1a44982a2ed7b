# `make TARGET PY=3.13` runs a target on that Python, in an environment of its own.
PY :=
PYTHON ?= python3
VENV ?= .venv
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
ENV := $(VENV)$(if $(PY),/python$(PY))
BIN := $(ENV)/$(SCRIPTS)
UV := $(VENV)/$(SCRIPTS)/uv
OVERLAYS := $(abspath $(ENV))/overlays
LOCK := requirements/lock.txt
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal --disable-warnings
QUICK := -m "not slow"
# Python compiles the few modules that are imported, which is quicker than an installer compiling them all.
unexport PYTHONDONTWRITEBYTECODE
# uv links files from its cache, so the other Pythons share one copy of torch's CUDA libraries.
INSTALL := $(if $(PY),$(UV) pip install -q --python $(ENV),$(BIN)/python -m pip install -q --no-compile)
LOCKED := $(addprefix -c ,$(LOCK))
COMPILE := $(UV) pip compile -q --universal --python-version 3.10 --no-annotate --custom-compile-command "make lock"

.PHONY: demo test lint test-main test-notebooks test-package test-quick test-kaggle test-fastai1 test-oldest
.PHONY: test-s3 test-pythons try-newest lock refresh-lock export lessons benchmarks docs

demo: $(ENV)/installed
	$(BIN)/python -W ignore::FutureWarning -m fastai_memsafe.demo $(ARGS)

test: lint test-main test-fastai1 test-s3

# The oldest Python, Kaggle's, and the newest that the locked torch supports
test-pythons:
	$(MAKE) test-quick PY=3.10
	$(MAKE) test-kaggle PY=3.12
	$(MAKE) test-quick PY=3.14

lint: $(ENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-main: test-notebooks test-package

test-notebooks: $(ENV)/installed-dev
	OMP_NUM_THREADS=1 MPLBACKEND=Agg $(BIN)/nbdev-test --n-workers 2

test-package: $(ENV)/installed-dev
	$(PYTEST)

test-quick: $(ENV)/installed-dev
	$(PYTEST) $(QUICK)

test-kaggle test-oldest: test-%: $(OVERLAYS)/%/installed
	PYTHONPATH=$(OVERLAYS)/$* $(PYTEST) $(QUICK)

test-fastai1: $(OVERLAYS)/fastai1/installed
	PYTHONPATH=$(OVERLAYS)/fastai1 MPLBACKEND=Agg $(BIN)/nbdev-test nbs/v1 --ignore-fname none --n-workers 0
	PYTHONPATH=$(OVERLAYS)/fastai1 $(PYTEST) tests/v1

test-s3: $(OVERLAYS)/s3/installed
	PYTHONPATH=$(OVERLAYS)/s3 $(BIN)/python -m pytest -q -n 2 tests/core/checkpoint/test_checkpoint_s3.py tests/project/test_recipes_s3.py

# The newest releases, with no lock and nothing held back, in an environment of their own.
# Users have no nbdev, so the package is tested even where a release breaks that.
try-newest:
	rm -rf $(VENV)/newest
	$(MAKE) --keep-going test-main VENV=$(VENV)/newest LOCK=

# Follows a change in settings.ini or requirements/*.in, and keeps every locked version that still fits.
lock: | $(UV)
	$(COMPILE) $(ARGS) pyproject.toml --extra distributed --extra benchmark --extra dev -c requirements/held.in -o $(LOCK)
	for name in kaggle fastai1 oldest s3 peers; do \
		$(COMPILE) $(ARGS) --no-deps requirements/$$name.in -o requirements/$$name.txt || exit; \
	done

refresh-lock:
	$(MAKE) lock ARGS=--upgrade

export: $(OVERLAYS)/fastai1/installed
	$(BIN)/ruff format nbs
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
	$(BIN)/python docs/write_reference.py reference.md
	PYTHONPATH=$(OVERLAYS)/fastai1 $(BIN)/python docs/write_reference.py reference-fastai1.md

lessons: $(ENV)/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python docs/run_lessons.py $(ARGS)

benchmarks: $(ENV)/installed-benchmark $(OVERLAYS)/s3/installed $(OVERLAYS)/peers/installed
	PYTHONPATH=$(OVERLAYS)/s3:$(OVERLAYS)/peers $(BIN)/python -m benchmarks $(ARGS)

# Other counts spawn their workers, and then the stock loaders in the lessons cannot fork theirs.
docs: $(ENV)/installed-dev
	PYTHONPATH=$(CURDIR) OMP_NUM_THREADS=1 $(BIN)/nbdev-docs --n-workers 0

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(UV): | $(VENV)/pyvenv.cfg
	$(@D)/python -m pip install -q uv

# Another Python comes from conda-forge where micromamba is installed. Otherwise uv finds one, or downloads it.
$(VENV)/python%/pyvenv.cfg: | $(UV)
ifneq ($(shell command -v micromamba),)
	micromamba create -q -y -p $(abspath $(VENV))/interpreters/$* -c conda-forge python=$*
	$(UV) venv -q --seed --python $(VENV)/interpreters/$* $(@D)
else
	$(UV) venv -q --seed --python $* $(@D)
endif

$(ENV)/installed: settings.ini $(LOCK) | $(ENV)/pyvenv.cfg
	$(INSTALL) $(LOCKED) -e .
	touch $@

$(ENV)/installed-%: settings.ini $(LOCK) | $(ENV)/pyvenv.cfg
	$(INSTALL) $(LOCKED) -e ".[$*]"
	touch $@

$(OVERLAYS)/%/installed: requirements/%.txt | $(ENV)/installed-dev
	rm -rf $(@D)
	$(INSTALL) --no-deps --target $(@D) -r $<
	touch $@
