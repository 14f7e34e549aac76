PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.installed-onnx
	$(BIN)/python -m detfit train +experiment=coco_seg

test: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

# Compiling every module of the many development packages would take longer than installing them. Python compiles
# those that it imports, and has to keep the result: the tests start many processes.
.venv/.installed-dev: PIP_FLAGS := --no-compile
unexport PYTHONDONTWRITEBYTECODE

# Installs detfit with the extra that the target is named after.
.venv/.installed-%: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) -c constraints.txt -e ".[$*]"
	touch $@
