# Needs Python 3.10 or newer and Java 17 or newer. Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
# uv installs no bytecode. Unless Python may write it, every worker compiles torch anew, which takes seconds.
unexport PYTHONDONTWRITEBYTECODE
# Two processes, each with whole files and one Spark session. ARGS=-n0 runs the tests in one.
PYTEST := -m pytest -n 2 --dist loadfile --no-loadscope-reorder

# A stack is a file of versions in tests/stacks, and gets an environment of its own.
STACKS := $(basename $(notdir $(wildcard tests/stacks/databricks-*.txt)))
STACK ?= databricks-16.4
STACK_TESTS ?= $(shell cat tests/stacks/tests.list)
# conda-forge has each Python, and CPU builds of torch. Without it, uv finds the Python and takes the CUDA build.
CONDA ?= $(firstword $(shell command -v micromamba mamba conda))
pin = $(shell sed -n 's/^\(. \)*$(1)==//p' $<)

.PRECIOUS: .venv-%/.installed
.PHONY: zip demo test test-long test-all test-deploy test-stack test-stacks test-old lint docs bench bench-peers bench-endpoints bench-profiles peers gpu-check install java clean

demo: java $(VENV)/.core
	@$(BIN)/zoo-spark-serving demo

test: java install
	$(BIN)/python $(PYTEST) -m "not long and not slow and not deploy" $(ARGS)

test-long: java install
	$(BIN)/python $(PYTEST) -m "long and not slow and not deploy" $(ARGS)

test-deploy: java install
	$(BIN)/python $(PYTEST) -m "deploy and not slow" $(ARGS)

test-all: java install
	$(BIN)/python $(PYTEST) $(ARGS)

# conda-forge's torch needs its own C++ library, and a wheel that is imported first would load the system's.
# The compiled protobuf 4.24 crashes on the messages that the tests build.
test-stack test-old: java .venv-$(STACK)/.installed
	LD_PRELOAD=$(wildcard $(abspath .venv-$(STACK))/lib/libstdc++.so.6) PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION=python \
		.venv-$(STACK)/bin/python $(PYTEST) -m "not slow and not deploy" $(STACK_TESTS) $(ARGS)

# It also runs the tests that the list deselects to keep CI short.
test-stacks:
	for stack in $(STACKS); do \
		$(MAKE) test-stack STACK=$$stack STACK_TESTS="$(filter-out --deselect=%,$(STACK_TESTS))" || exit; \
	done

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# It writes docs/reference/ from the docstrings, and builds the site in build/site. A broken link fails it.
docs: install
	$(BIN)/python docs/make_reference.py
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: java install
	$(BIN)/python -m benchmarks $(ARGS)

# Ray and Daft want another pyarrow, so they go in a folder that only their own runs put first on the path.
peers: java install
	$(INSTALL) --target artifacts/peers-lib --no-deps ray==2.61.0 daft==0.7.26 pyarrow==25.0.1 msgpack

# These three benchmarks get a network with loopback alone.
bench-profiles: java install
	$(INSTALL) --target artifacts/evidently-lib evidently==0.7.23 'pandas<3'
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/python -m benchmarks.profiles $(ARGS)'

bench-endpoints: peers
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/python -m benchmarks.endpoints $(ARGS)'

bench-peers: peers
	$(BIN)/hf download --quiet microsoft/resnet-50 config.json preprocessor_config.json model.safetensors
	HF_HUB_OFFLINE=1 unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/python -m benchmarks.peers $(ARGS)'

# It installs nothing, so that it runs on a machine without a network.
gpu-check:
	$(if $(wildcard $(VENV)/.core),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu $(ARGS)

# The package alone, for spark-submit --py-files.
zip:
	mkdir -p dist
	$(PYTHON) -m zipfile -c dist/zoo_spark_serving.zip zoo_spark_serving

install: $(VENV)/.dev

# Before the long install, not after it.
java:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Python 3.10 or newer is needed: make PYTHON=python3.12")'
	@$(PYTHON) -I zoo_spark_serving/spark/java.py

clean:
	rm -rf $(VENV) $(VENV)-* build dist *.egg-info

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.core: setup.cfg | $(BIN)/uv
	@echo "Installing into $(VENV); torch and Spark make this take a few minutes, once."
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: setup.cfg | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/.core

# The install fails if setup.cfg would upgrade anything that the stack pins.
.venv-%/.installed: tests/stacks/%.txt setup.cfg | $(BIN)/uv
	rm -rf $(@D)
ifdef CONDA
	$(CONDA) create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		python=$(call pin,python) 'pytorch=$(call pin,torch)=cpu_*' numpy=$(call pin,numpy)
else
	$(BIN)/uv venv --quiet --python $(call pin,python) $(@D)
endif
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --requirement $< --editable '.[test]'
	@touch $@
