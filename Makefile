# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := pyproject.toml setup.py $(wildcard qpool/*.pyx qpool/_native/*.* qpool/_native/vector/*)

.PHONY: demo test lint bench clean

demo: .venv/with-nothing
	$(BIN)/qpool demo

test: .venv/with-test
	$(BIN)/pytest -q -n auto

lint: .venv/with-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# oneDNN comes from conda-forge. Set QPOOL_BENCH_DNNL to use another OpenMP build.
export QPOOL_BENCH_DNNL ?= $(CURDIR)/.cache/onednn/lib/libdnnl.so.3
$(CURDIR)/.cache/onednn/lib/libdnnl.so.3:
	micromamba create -y -p .cache/onednn -c conda-forge onednn

bench: .venv/with-bench $(QPOOL_BENCH_DNNL)
	$(BIN)/pip uninstall -q -y openvino-telemetry
	$(BIN)/python benchmarks/speed.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-nothing: $(NATIVE) | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/with-%: $(NATIVE) | $(BIN)/python
	$(BIN)/pip install -q -e '.[$*]'
	touch $@ .venv/with-nothing

clean:
	rm -rf .venv .cache build dist *.egg-info qpool/*.so
