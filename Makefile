PYTHON ?= python3
BIN := .venv/bin
SOURCES := tfrfs tests benchmarks

.PHONY: demo test interop lint bench fuzz sweep soak

demo: .venv/.base
	$(BIN)/tfrfs pack --overwrite README.md docs build/demo.tfrecord.gz
	$(BIN)/tfrfs info build/demo.tfrecord.gz
	$(BIN)/tfrfs get build/demo.tfrecord.gz 0 | head -c 400 | tr -cd '[:print:]\n'; echo

test: .venv/.test
	$(BIN)/pytest -n auto --ignore tests/interop $(ARGS)

# The servers are installed in .tools. Spark needs Java 17.
interop: .venv/.test .venv/.interop seaweedfs azurite openssh
	$(BIN)/pytest tests/interop $(ARGS)

lint: .venv/.test .venv/.interop .venv/.lint
	$(BIN)/ruff check $(SOURCES)
	$(BIN)/ruff format --check $(SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

# These peers pin versions of PyTorch, protobuf and Beam that the calls which are raced do not need.
bench: .venv/.test .venv/.interop .venv/.bench seaweedfs
	$(BIN)/pip install -q --no-deps litdata rustfrecord tensorflow-metadata tfx-bsl
	$(BIN)/python -m benchmarks $(ARGS)

# `make test` runs a seeded sample of this.
sweep: .venv/.test
	TFRFS_SWEEP=all $(BIN)/pytest -n auto --timeout 0 tests/storage/test_fault_sweep.py $(ARGS)

fuzz: .venv/.test .venv/.fuzz
	$(BIN)/python -m tests.fuzz $(or $(ARGS),-max_total_time=120)

.PHONY: seaweedfs azurite openssh
seaweedfs:
	@command -v weed >/dev/null || test -x .tools/bin/weed || micromamba create -y -q -p $(CURDIR)/.tools -c conda-forge seaweedfs

# Azurite 3.37 copies blocks on the server, and needs a newer Node.js than many systems have.
azurite: seaweedfs
	@command -v azurite-blob >/dev/null || test -x .tools/azurite/bin/azurite-blob || { \
	  micromamba create -y -q -p $(CURDIR)/.tools/azurite -c conda-forge "nodejs>=22" && \
	  PATH="$(CURDIR)/.tools/azurite/bin:$$PATH" npm install --global --prefix $(CURDIR)/.tools/azurite \
	    --ignore-scripts --no-audit --no-fund --loglevel error azurite@3.37.0; }

openssh: seaweedfs
	@test -x .tools/openssh/libexec/sftp-server || micromamba create -y -q -p $(CURDIR)/.tools/openssh -c conda-forge openssh

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "pip>=25.1"
	$(BIN)/pip install -q -e .
	@touch $@

.venv/.%: .venv/.base
	$(BIN)/pip install -q -e ".[all]" --group $*
	@touch $@

soak: .venv/.test .venv/.interop seaweedfs
	TFRFS_SOAK=all $(BIN)/pytest -s --timeout 0 tests/interop/test_dataset_service.py $(ARGS)
