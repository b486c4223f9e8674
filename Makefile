# Needs only the Python in .python-version, the newest for which onnxruntime and LiteRT have builds.
# Everything else is installed into .venv.
PYTHON ?= python$(shell cat .python-version)
WORKERS ?= auto
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint

demo: .venv/has-demo
	$(BIN)/python benchmarks/demo.py

test: .venv/has-dev
	$(BIN)/pytest -q -rs -n $(WORKERS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-demo: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[hub,onnxruntime]"
	touch $@

# These peers come without their dependencies, which include telemetry and PyTorch.
.venv/has-dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[checks,hub,litert,onnxruntime]"
	$(INSTALL) --no-deps openvino mnn ncnn pnnx
	touch $@
