PYTHON ?= python3
# cpu or cuda. auto takes cuda where there is a GPU, or where CONDA_OVERRIDE_CUDA is set.
BUILD ?= auto
BIN := .venv/bin

.PHONY: setup demo test test-fast lint gpu-check

CREATED := .venv/.created$(if $(filter auto,$(BUILD)),,-$(BUILD))

setup: .venv/.installed

# Detectron2 is not on PyPI, so it and the PyTorch it was built against come from conda-forge.
$(CREATED):
	rm -rf .venv
	$(PYTHON) -m venv .venv/bootstrap
	.venv/bootstrap/bin/python -m pip install --quiet "py-rattler==0.30.*"
	.venv/bootstrap/bin/python .setup/create_env.py "$(CURDIR)/.venv" $(BUILD)
	rm -rf .venv/bootstrap
	touch .venv/.created $@

.venv/.installed: $(CREATED) setup.py
	$(BIN)/python -m pip install --quiet --root-user-action ignore --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/python -m afa_d2.tools.demo

test: setup
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-fast: setup
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m "not slow"

gpu-check: setup
	$(BIN)/python -m benchmarks.gpu_check

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
