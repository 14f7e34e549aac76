PYTHON ?= python3
# The newest that torch supports.
NEWEST_PYTHON ?= python3.14
MINUTES ?= 10
EXTRAS := transformers,smp,onnx,heif,video,s3,gcs,optuna,mlflow,wandb
BIN := .venv/bin

.PHONY: demo test test-all test-fast test-lowest test-newest test-strategy lint gpu-report

demo: .venv/.installed-onnx
	$(BIN)/python -m detfit train +experiment=coco_seg

# Once, or every test process would compile the same modules at the same time.
.venv/.compiled: .venv/.installed-dev
	PYTHONPATH=tools $(BIN)/python -c "import preload, pytest, hypothesis, pycocotools.cocoeval"
	touch $@

# Three workers keep two cores busy, because many tests wait.
test: .venv/.compiled
	$(BIN)/python -m pytest -n 3 --dist worksteal

# Adds the tests marked variant.
test-all: .venv/.installed-dev
	$(BIN)/python -m pytest -n 3 --dist worksteal --all

# Skips the tests that are slow or start a process.
test-fast: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal --fast

# With the lowest version that pyproject.toml allows of each dependency and extra. The large extras come last, because
# they may raise a dependency.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install -e . pytest pytest-timeout pytest-xdist hypothesis build 'setuptools>=77' \
		$$($(PYTHON) tools/lowest_versions.py) $$($(PYTHON) tools/lowest_versions.py onnx video s3 gcs)
	.venv-lowest/bin/python -m pytest -n 2 tests/datasets tests/images tests/loading tests/released tests/runs tests/guarantees tests/config tests/evaluation
	.venv-lowest/bin/pip install $$($(PYTHON) tools/lowest_versions.py transformers mlflow wandb)
	.venv-lowest/bin/python -m pytest -n 2 tests/models tests/commands

# The built wheel with all extras, and the commands of the README and the tutorial. The tests run from a copy, where
# they cannot import the sources.
test-newest:
	$(NEWEST_PYTHON) -m venv .venv-newest
	rm -rf .venv-newest/work
	.venv-newest/bin/pip install --quiet build pytest pytest-timeout pytest-xdist
	.venv-newest/bin/python -m build --outdir .venv-newest/work
	.venv-newest/bin/pip uninstall --quiet --yes detfit
	.venv-newest/bin/pip install --quiet -c constraints.txt "$$(ls .venv-newest/work/*.whl)[$(EXTRAS)]"
	cp -r README.md pyproject.toml docs tests tools .venv-newest/work
	cd .venv-newest/work && "$(CURDIR)/.venv-newest/bin/python" -m detfit train +experiment=coco_seg epochs=1
	cd .venv-newest/work && "$(CURDIR)/.venv-newest/bin/python" -m pytest \
		tests/test_docs.py::test_the_commands_run_as_typed tests/inference/test_video.py

# The CUDA tests, doctor, a resume across devices and the benchmark, in one Markdown file under runs/.
gpu-report: .venv/.compiled
	$(BIN)/python tools/gpu_report.py --minutes $(MINUTES)

# SafeDDP alone, beside the oldest torch that it supports and each older minor version of Lightning.
test-strategy:
	$(PYTHON) -m venv .venv-strategy
	.venv-strategy/bin/pip install torch==2.1.2 torchvision==0.16.2 torchmetrics==1.2.0 'numpy<2' 'setuptools<70' \
		pycocotools pyyaml ./strategy
	set -e; for release in pytorch_lightning==2.0.9 lightning==2.1.4 pytorch_lightning==2.2.5 lightning==2.3.3 \
			pytorch_lightning==2.4.0 lightning==2.5.6; do \
		.venv-strategy/bin/pip install --no-deps $$release; \
		LIGHTNING=$${release%==*} .venv-strategy/bin/python tools/compare_ddp.py; \
	done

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
	$(PYTHON) -m venv --upgrade-deps .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) -c constraints.txt -e ".[$*]"
	touch $@
