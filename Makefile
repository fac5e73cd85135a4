# make train          set up, then train the quickstart (ARGS="configs/x.yaml key=value" for something else)
# make test           set up, then run the tests
# make test-slow      the tests that take long: forks and fit, kills and restarts, recipes, presets, and some of Slurm's
# make test-builds    installs from nothing, the Docker image and the CUDA build; slow, and needs the network
# make test-gpu-path  the GPU's code on a stand-in for CUDA, which `make gpu-path` builds; needs the network once
# make test-gpus      the tests that need two GPUs
# make lint           ruff, mypy and the import linter
# make setup          the set-up alone; CUDA=1 builds for GPUs on a machine that has none, such as a login node
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
IS_SUPPORTED := -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))'
READY := .venv/ready$(if $(CUDA),-cuda)
RUN := PATH="$$PWD/.venv/bin:$$PATH"

.PHONY: train test test-slow test-builds gpu-path test-gpu-path test-gpus lint setup

train: $(READY)
	$(RUN); launch/local.sh $(ARGS)

test: $(READY)
	$(RUN); python -m pytest --numprocesses 2 --dist loadgroup -m 'not slow' $(ARGS)

test-slow: $(READY)
	$(RUN); python -m pytest --numprocesses 2 --dist loadgroup -m slow $(ARGS)

test-builds: $(READY)
	$(RUN); python -m pytest tests/builds $(ARGS)

gpu-path: $(READY)
	$(RUN); tests/support/null_gpu/build.sh build/gpu

test-gpu-path: gpu-path
	. build/gpu/activate; python -m pytest tests/gpu $(ARGS)

test-gpus: $(READY)
	$(RUN); horovodrun -np 2 python -m pytest -x -m gpu tests/step/ranks/test_gpus.py $(ARGS)

lint: $(READY)
	$(RUN); ruff check . && ruff format --check . && mypy && lint-imports --no-cache

setup: $(READY)

$(READY): .python-version pyproject.toml requirements.lock distamp/internals/horovod_edits.py
	@$(PYTHON) $(IS_SUPPORTED) || { echo "distamp needs Python $(VERSION): make PYTHON=/path/to/python$(VERSION)"; exit 1; }
	@.venv/bin/python $(IS_SUPPORTED) 2>/dev/null && test -x .venv/bin/pip || $(PYTHON) -m venv --clear .venv
	.venv/bin/python -m pip install --quiet --constraint requirements.lock --editable '.[dev]'
	PIP_CONSTRAINT=requirements.lock .venv/bin/distamp setup $(if $(CUDA),--cuda)
	touch .venv/ready $@
