PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-model test-matrix lint bench gpu

demo: .venv/installed-demo
	$(BIN)/batchwell fit --config mnist-sample-conv --overwrite
	$(BIN)/batchwell test --config runs/mnist-sample-conv/config.yaml

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not matrix"

# The tests are offline, so the one that needs a real pretrained model finds it here.
test-model: .venv/installed-dev
	$(BIN)/python -c "from transformers import AutoModel; \
	AutoModel.from_pretrained('facebook/wav2vec2-base-960h').save_pretrained('.venv/wav2vec2-base-960h')"

test-matrix: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m matrix

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p batchwell
	$(BIN)/lint-imports

bench: .venv/installed-bench .venv-tensorflow/installed
	$(BIN)/python -m benchmarks $(ONLY)

gpu: .venv/installed-dev
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks cuda

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml $(wildcard batchwell/kernels/*.[ch]) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

# TensorFlow is only a peer in the benchmarks. Apart, its pins cannot touch batchwell's packages.
.venv-tensorflow/installed:
	$(PYTHON) -m venv .venv-tensorflow
	.venv-tensorflow/bin/python -m pip install tensorflow-cpu
	touch $@
