# Needs Python 3.10 or newer and Java 17 or newer. Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
# uv installs no bytecode. Unless Python may write it, every worker compiles torch anew, which takes seconds.
unexport PYTHONDONTWRITEBYTECODE
# Two processes, each with whole files and one Spark session. ARGS=-n0 runs the tests in one.
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

# The oldest versions that setup.cfg allows. They shadow .venv's, so both share one torch.
OLD := $(abspath .venv-old)
OLD_TESTS ?= $(addprefix tests/,batch/test_lake.py batch/test_keys.py batch/test_tables.py \
	runtime/test_bad_rows.py runtime/test_parts.py runtime/test_predict.py \
	contract/test_names.py contract/test_signature.py spark/test_bindings.py spark/test_shortcuts.py spark/test_transform.py spark/test_tables.py batch/test_text_files.py cli/test_score.py \
	isolation/test_on_spark.py)

.PHONY: zip demo test test-all test-old lint bench bench-peers gpu-check install java clean

demo: java $(VENV)/.core
	@$(BIN)/zoo-spark-serving demo

test: java install
	$(PYTEST) -m "not slow" $(ARGS)

test-all: java install
	$(PYTEST) $(ARGS)

test-old: java install $(OLD)/.installed
	PYTHONPATH=$(OLD) SPARK_HOME=$(OLD)/pyspark $(PYTEST) -m "not slow" $(OLD_TESTS) $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: java install
	$(BIN)/python -m benchmarks $(ARGS)

# Ray and Daft want another pyarrow, so they go in a folder that only their own runs put first on the path.
# The benchmark gets a network with loopback alone.
bench-peers: java install
	$(INSTALL) --target artifacts/peers-lib --no-deps ray==2.61.0 daft==0.7.26 pyarrow==25.0.1 msgpack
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
	rm -rf $(VENV) $(OLD) build dist *.egg-info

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

$(OLD)/.installed: tests/oldest.txt | $(BIN)/uv
	rm -rf $(OLD)
	$(INSTALL) --target $(OLD) --no-deps --requirement $<
	@touch $@
