PYTHON ?= python3
BIN := .venv/bin
DEMO := examples/quickstart
IN_PARALLEL := --numprocesses 2 --dist loadfile

.PHONY: demo test test-slow test-convert test-lowest lint docs check-package

demo: .venv/installed
	@if $(BIN)/batchllm doctor | grep -q 'PROBLEM *GPU'; then \
	    echo "This llama.cpp cannot use the GPU (batchllm doctor has the fix), so the demo runs on the CPU."; \
	    device=cpu; \
	fi; \
	$(BIN)/batchllm run $(DEMO)/job.yaml --set resources.device=$${device:-auto}
	@$(BIN)/python $(DEMO)/show.py

test: .venv/installed-dev
	$(BIN)/pytest -m 'not convert and not slow' $(IN_PARALLEL)

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow $(IN_PARALLEL)

# PyTorch gets an environment of its own, so that `test` runs without the extra, as most users do.
test-convert: .venv-convert/installed
	.venv-convert/bin/pytest -m convert $(IN_PARALLEL)

test-lowest: .venv/installed
	.ci/check-lowest $(BIN)/python $(IN_PARALLEL)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/generate.py

check-package: .venv/installed
	.ci/check-package $(BIN)/python

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "batchllm needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# pip's wheel cache ignores CMAKE_ARGS, so a CUDA build must go around it.
.venv/installed: pyproject.toml | $(BIN)/python
	@echo "Installing into .venv. The first time, this compiles llama.cpp, which takes minutes."
	@if command -v nvcc >/dev/null && nvidia-smi -L 2>/dev/null | grep -q GPU; then \
	    echo "Found nvcc and an NVIDIA GPU: building with CUDA."; \
	    export CMAKE_ARGS="-DGGML_CUDA=ON $$CMAKE_ARGS"; \
	fi; \
	$(BIN)/pip install --quiet $${CMAKE_ARGS:+--no-cache-dir} -e .
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet -e '.[dev]'
	@touch $@

# PEFT and sentence-transformers make the tests' models, and give the answers to compare with.
.venv-convert/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m venv .venv-convert
	.venv-convert/bin/pip install --quiet -e '.[dev,convert]' torch==2.13.0 peft 'sentence-transformers>=6'
	@touch $@
