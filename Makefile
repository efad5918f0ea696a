# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
CXX_SOURCES := $(wildcard qpool/_native/*.h qpool/_native/*.cpp qpool/_native/vector/* tests/native/*.cpp)
CYTHON_SOURCES := $(wildcard qpool/*.pyx qpool/_native/*.pyx qpool/_native/*.pxd qpool/_native/*.pxi qpool/_native/*/*.pxi)
NATIVE := pyproject.toml setup.py $(filter qpool/%,$(CXX_SOURCES)) $(CYTHON_SOURCES)

.PHONY: demo docs wheel test test-arm test-arm-quick record-arm record-acl test-clang test-arm-clang test-windows test-executorch test-threads sanitize release-check lint bench bench-arm clean

demo: .venv/with-nothing
	$(BIN)/qpool demo

test: .venv/with-test
	$(BIN)/pytest -q -n auto

docs: .venv/with-docs
	$(BIN)/sphinx-build -q --fail-on-warning --fresh-env docs build/site
	@echo "Open build/site/index.html."

wheel:
	PYTHON=$(PYTHON) tools/build_wheel.sh

test-arm: .venv/with-test
	tools/test_arm.sh tests/kernels tests/running/test_quantization.py tests/runtimes/test_rows.py tests/conformance/test_corpus.py

test-arm-quick: .venv/with-test
	tools/test_arm.sh tests/kernels tests/conformance/test_corpus.py -k '(within_its_arrays or nan_and) and neon or recorded and tflite'

test-clang: .venv/with-test
	tools/test_clang.sh tests/kernels tests/running/test_quantization.py tests/running/test_threads.py tests/conformance/test_corpus.py

test-arm-clang: .venv/with-test
	CLANG=1 tools/test_arm.sh tests/kernels tests/conformance/test_corpus.py

test-windows: | $(BIN)/python
	tools/test_windows.sh tests/kernels tests/running/test_threads.py tests/conformance/test_corpus.py tests/cli

# make record-arm SEED=7 FOLDER=build/arm NAMES="mnn-arm torch-arm"
record-arm: | $(BIN)/python
	tools/record_arm.sh "$(or $(FOLDER),build/arm)" "$(SEED)" $(NAMES)

# make record-acl SEED=7 FOLDER=build/acl NAMES="acl acl-25.02"
record-acl: .venv/with-nothing
	tools/record_acl.sh "$(or $(FOLDER),build/acl)" "$(or $(SEED),53)" $(NAMES)

# make test-executorch SEED=7 NETWORKS=100
EXECUTORCH := .cache/executorch
test-executorch: .venv/with-nothing $(EXECUTORCH)/installed
	mkdir -p build/executorch
	PATH="$(CURDIR)/$(EXECUTORCH)/bin:$$PATH" CORPUS_OUT="build/executorch=$(or $(SEED),7)" \
		$(EXECUTORCH)/bin/python tools/record/record_executorch_networks.py $(NETWORKS)
	$(BIN)/python tests/differential/executorch_networks.py build/executorch/executorch-networks.jsonl.gz

$(EXECUTORCH)/installed:
	$(PYTHON) -m venv $(EXECUTORCH)
	$(EXECUTORCH)/bin/pip install -q executorch==1.4.1 torchao==0.18.0 torch==2.13.0
	touch $@

test-threads:
	tools/test_threads.sh

sanitize: .venv/with-test test-threads
	tools/sanitize.sh tests/kernels tests/running tests/runtimes/test_rows.py tests/conformance/test_corpus.py -k 'not billion'

release-check:
	PYTHON=$(PYTHON) tools/release_check.sh

# cython-lint looks for pycodestyle on the PATH.
lint: .venv/with-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/cython-lint $(CYTHON_SOURCES)
	$(BIN)/mypy
	$(BIN)/mypy tests/running/typed_calls.py
	$(BIN)/lint-imports --no-cache

# oneDNN comes from conda-forge. Set QPOOL_BENCH_DNNL to use another OpenMP build.
export QPOOL_BENCH_DNNL ?= $(CURDIR)/.cache/onednn/lib/libdnnl.so.3
$(CURDIR)/.cache/onednn/lib/libdnnl.so.3:
	micromamba create -y -p .cache/onednn -c conda-forge onednn

bench: .venv/with-bench $(QPOOL_BENCH_DNNL)
	$(BIN)/pip uninstall -q -y openvino-telemetry
	mkdir -p build
	$(BIN)/python benchmarks/speed.py --published --chart build/speed.png
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/speed.py --second
	$(BIN)/python benchmarks/speed.py --published --avx2
	$(BIN)/python benchmarks/speed.py --avx2
	$(BIN)/python benchmarks/speed.py --implementation generic
	$(BIN)/python benchmarks/speed.py --threads 2 --least 3
	$(BIN)/python benchmarks/against_torch.py
	$(BIN)/python benchmarks/against_torch.py --second
	$(BIN)/python benchmarks/torch_modules.py
	$(BIN)/python benchmarks/adaptive.py
	$(BIN)/python benchmarks/runtimes.py
	$(BIN)/python benchmarks/proofs.py
	$(BIN)/python benchmarks/audit.py
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/effects.py
	$(BIN)/python benchmarks/waits.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/cliffs.py

bench-arm: .venv/with-native
	benchmarks/arm/run.sh $(LAYERS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The build runs in .venv. In an environment of pip's, Cython and NumPy's headers would be new each
# time, and all that uses them would be compiled again.
.venv/build-requirements.txt: pyproject.toml | $(BIN)/python
	$(BIN)/python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' <$< >$@.new
	$(BIN)/pip install -q -r $@.new
	mv $@.new $@

.venv/with-nothing: .venv/build-requirements.txt $(NATIVE)
	@echo "Installing, and compiling what has changed. The first time takes a minute or two."
	$(BIN)/pip install -q --no-build-isolation -e .
	touch $@

.venv/with-%: .venv/build-requirements.txt $(NATIVE)
	@echo "Installing, and compiling what has changed. The first time takes a few minutes."
	$(BIN)/pip install -q --no-build-isolation -e '.[$*]'
	touch $@ .venv/with-nothing

clean:
	rm -rf .venv .cache build dist docs/reference/api *.egg-info qpool/*.so qpool/_native/*.so
