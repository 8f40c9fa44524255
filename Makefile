PYTHON ?= python3
BIN := .venv/bin
SOURCES := tfrfs tests benchmarks

.PHONY: demo test interop lint bench fuzz sweep

demo: .venv/.base
	$(BIN)/tfrfs pack --overwrite README.md docs build/demo.tfrecord.gz
	$(BIN)/tfrfs info build/demo.tfrecord.gz
	$(BIN)/tfrfs get build/demo.tfrecord.gz 0 | head -c 400 | tr -cd '[:print:]\n'; echo

test: .venv/.test
	$(BIN)/pytest -n auto --ignore tests/interop $(ARGS)

# SeaweedFS comes from conda-forge unless `weed` is on the PATH. Spark needs Java 17.
interop: .venv/.test .venv/.interop seaweedfs
	$(BIN)/pytest tests/interop $(ARGS)

lint: .venv/.test .venv/.interop .venv/.lint
	$(BIN)/ruff check $(SOURCES)
	$(BIN)/ruff format --check $(SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.test .venv/.interop .venv/.bench seaweedfs
	$(BIN)/python -m benchmarks $(ARGS)

# `make test` runs a seeded sample of this.
sweep: .venv/.test
	TFRFS_SWEEP=all $(BIN)/pytest -n auto --timeout 0 tests/storage/test_fault_sweep.py $(ARGS)

fuzz: .venv/.test .venv/.fuzz
	$(BIN)/python -m tests.fuzz $(or $(ARGS),-max_total_time=120)

.PHONY: seaweedfs
seaweedfs:
	@command -v weed >/dev/null || test -x .tools/bin/weed || micromamba create -y -q -p $(CURDIR)/.tools -c conda-forge seaweedfs

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "pip>=25.1"
	$(BIN)/pip install -q -e .
	@touch $@

.venv/.%: .venv/.base
	$(BIN)/pip install -q -e ".[all]" --group $*
	@touch $@
