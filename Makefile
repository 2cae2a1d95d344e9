# Every target makes its own environment. Only Python 3.11 or later, with pip, is needed.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Extra requirements, such as a version of torch.
PINS ?=

.PHONY: demo test lint check bench validate report mutants versions installs

demo: $(VENV)/.runtime
	$(BIN)/python -m kdkernels demo

check: $(VENV)/.runtime
	$(BIN)/python -m kdkernels check

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# With these, glibc keeps freed memory. Otherwise page faults decide many CPU times.
bench: export MALLOC_MMAP_MAX_ = 0
bench: export MALLOC_TRIM_THRESHOLD_ = 17179869184
bench: $(VENV)/.dev
	$(BIN)/pytest -q benchmarks --benchmark-quiet $(ARGS)
	$(BIN)/python -m benchmarks.report runs/speed.jsonl

validate: $(VENV)/.dev
	$(BIN)/python -m benchmarks.validate

report: $(VENV)/.dev
	$(BIN)/python -m benchmarks.publish

mutants: $(VENV)/.dev
	$(BIN)/python -m tests.mutants

versions:
	$(MAKE) test VENV=.venv-oldest PINS="'torch==2.11.*' 'triton==3.6.*'"
	$(MAKE) test VENV=.venv-newest PINS="'torch==2.14.*' 'triton==3.8.*'"

# The demo from a wheel, an sdist and a git URL, each in a fresh environment outside the checkout.
installs: $(VENV)/.dev
	rm -rf dist && $(BIN)/python -m build
	set -e; for source in $(CURDIR)/dist/*.whl $(CURDIR)/dist/*.tar.gz git+file://$(CURDIR); do \
	  place=$$(mktemp -d); $(PYTHON) -m venv $$place; \
	  (cd $$place && bin/pip install -q "$$source" $(PINS) && bin/python -m kdkernels demo $(ARGS)); \
	  rm -rf $$place; \
	done

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -e ".[interpreter]" $(PINS)
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -e ".[dev]" $(PINS)
	touch $@
