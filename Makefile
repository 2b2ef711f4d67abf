PYTHON ?= python3
BIN := .venv/bin
INPUTS ?= 10000000

.PHONY: demo test test-model test-plain test-matrix fuzz lint bench gpu

demo: .venv/installed-demo
	$(BIN)/batchwell fit --config mnist-sample-conv --overwrite
	$(BIN)/batchwell test --config runs/mnist-sample-conv/config.yaml

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not matrix"

# The tests are offline, so the one that needs a real pretrained model finds it here.
test-model: .venv/installed-dev
	$(BIN)/python -c "from transformers import AutoModel; \
	AutoModel.from_pretrained('facebook/wav2vec2-base-960h').save_pretrained('.venv/wav2vec2-base-960h')"

# The tests of what the compiled kernels do, through protobuf and NumPy instead.
test-plain: .venv/installed-dev
	BATCHWELL_COMPILED=0 $(BIN)/pytest -n 2 --dist worksteal -m "not matrix" \
	tests/release tests/sequences tests/slots tests/timit tests/youtube8m

# With GCC on Linux. Python is not built with the sanitizer, so its runtime is loaded first.
fuzz: .venv/installed-dev
	mkdir -p build
	gcc -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all -shared -fPIC batchwell/kernels/*.c -o build/fuzz.so \
	-I$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))")
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" PYTHONMALLOC=malloc \
	ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 $(BIN)/python -m tests.kernels.fuzz build/fuzz.so --inputs $(INPUTS)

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
