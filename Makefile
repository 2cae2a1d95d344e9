# The targets make their own environment. Only Python 3.11 or later, with pip, is needed.
# `validate` and `report` install nothing: they use that environment if it is there.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
AS_IT_IS = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
# Extra requirements, such as a version of torch.
PINS ?=
CARDS ?= sm_90 sm_80 sm_89
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup
# Installing compiles no bytecode, so without this every process would parse torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test emulate lint check bench validate report mutants versions installs

demo: $(VENV)/.runtime
	$(BIN)/python -m kdkernels demo

check: $(VENV)/.runtime
	$(BIN)/python -m kdkernels check

# Triton either interprets or compiles, so this takes two processes. ARGS may leave one empty.
QUICK ?= and not sweep
OR_NONE_CHOSEN = $(if $(ARGS),|| [ $$? = 5 ])
test: $(VENV)/.dev
	$(PYTEST) -m "not compiled and not emulator $(QUICK)" $(ARGS) $(OR_NONE_CHOSEN)
	KDKERNELS_EMULATE=sm_90 $(PYTEST) -m "(compiled or emulator) $(QUICK)" $(ARGS) $(OR_NONE_CHOSEN)

emulate: $(VENV)/.dev
	KDKERNELS_EMULATE=sm_90 $(PYTEST) tests/tools tests/kernels/test_machine_code.py
	set -e; for card in $(CARDS); do \
	  KDKERNELS_EMULATE=$$card $(PYTEST) tests/kernels/test_compiled_values.py tests/contract $(ARGS); \
	done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# With these, glibc keeps freed memory. Otherwise page faults decide many CPU times.
bench: export MALLOC_MMAP_MAX_ = 0
bench: export MALLOC_TRIM_THRESHOLD_ = 17179869184
bench: RESULTS := runs/speed-$(shell date +%Y%m%d-%H%M%S).jsonl
bench: $(VENV)/.dev
	$(BIN)/pytest -q benchmarks --benchmark-quiet --turns=10 --results=$(RESULTS) $(ARGS)
	$(BIN)/python -m benchmarks.report $(RESULTS)

validate:
	$(AS_IT_IS) -m benchmarks.validate $(ARGS)

report:
	$(AS_IT_IS) -m benchmarks.publish $(ARGS)

mutants: $(VENV)/.dev
	$(BIN)/python -m tests.mutants

versions:
	$(MAKE) test VENV=.venv-oldest PINS="'torch==2.11.*' 'triton==3.6.*'"
	$(MAKE) test VENV=.venv-newest PINS="'torch==2.16.*' 'triton==3.9.*'"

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
