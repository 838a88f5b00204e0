PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
PROMPT ?= Write a Python function that merges two sorted lists.

BIN := .venv/bin
INSTALLED := .venv/installed
SOURCES := pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/*/*)

.PHONY: run test lint emulated-check compilers-check gpu-check benchmarks

run: .venv/runnable
	$(BIN)/draftwood generate "$(MODEL)" "$(PROMPT)"

# Many tests start Python, and each would compile the source again where PYTHONDONTWRITEBYTECODE is set.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tests/support/check_cycles.py

emulated-check: $(INSTALLED)
	$(BIN)/python tests/support/check_builds.py arm avx512

compilers-check: $(INSTALLED)
	$(BIN)/python tests/support/check_builds.py clang windows

# Measures every published figure, or ONLY="NAME ...", and writes the docs' tables. It needs llama.cpp's programs.
benchmarks: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" benchmarks/models.sh
	$(BIN)/python benchmarks/measure.py $(ONLY)
	$(BIN)/python benchmarks/tables.py

# It installs nothing, so it needs no network: it takes .venv if there is one, else PYTHON.
gpu-check:
	HF_HUB_OFFLINE=1 PYTHONPATH=src $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(OPTIONS)

define install
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[$1]"
	touch .venv/runnable $@
endef

# Python edits need no reinstall; a change to the native code rebuilds it.
.venv/runnable: $(SOURCES)
	$(call install,serve)

$(INSTALLED): $(SOURCES)
	$(call install,dev)
