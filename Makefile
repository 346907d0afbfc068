PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# The tests share the cores among many processes, so idle threads must sleep rather than spin.
# They also start many, which would each compile the source again if bytecode were not kept.
PYTEST := OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-slow test-images lint gpu-wheels

demo: .venv/installed
	$(BIN)/normlab demo

test: lint
	$(PYTEST) -m "not slow"

test-slow: .venv/installed-dev
	$(PYTEST) -m slow

# Not a part of CI: it downloads gigabytes. CI=true makes a missing program a failure instead of a skip.
test-images: .venv/installed-dev
	CI=true BUILD_ARGS="$(BUILD_ARGS)" $(BIN)/pytest --capture no tests/cluster/built_images.py

# For `benchmarks.gpu_check` on an offline machine: make gpu-wheels GPU_PYTHON=3.12. It needs only pip.
gpu-wheels:
	$(PYTHON) -m benchmarks.gpu_wheels --python $(GPU_PYTHON) --without $(WITHOUT) $(WHEEL_ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit( \
		"The pinned packages need Python 3.11 to 3.14. Name another one: make PYTHON=python3.13 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing normlab into .venv. PyTorch is large, so the first time takes a few minutes."
	$(INSTALL) --editable ".[pretrained]"
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing normlab and its development tools into .venv."
	$(INSTALL) --editable ".[dev]"
	@touch $@ .venv/installed
