# Each target sets up the environment that it needs.
PYTHON ?= $(shell for name in python$$(cat .python-version) python3; do \
	$$name -c "" 2>/dev/null && echo $$name && break; done)
MAMBA ?= micromamba
VARIANT ?= $(if $(shell command -v nvidia-smi),cuda,cpu)

.PHONY: demo detectron2 bytecode test test-slow test-detectron2 test-rest gpu-wheels test-gpu \
	lint lint-docker

# Or each process that a test starts would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

demo: .venv/.installed
	.venv/bin/uniter demo runs/demo

# The environment of detectron2's child process, where uniter looks for it.
detectron2: .conda/detectron2/.installed-$(VARIANT)

# One thread for each of two workers, because some tests start two ranks of their own.
PYTEST = OMP_NUM_THREADS=1 .venv/bin/python -m pytest -n 2 --dist worksteal

test: .venv/.installed
	$(PYTEST) -m "not slow and not detectron2"

test-slow: .venv/.installed
	$(PYTEST) -m slow

test-detectron2: .venv/.installed detectron2
	$(PYTEST) -m detectron2

# All that `make test` leaves out, in one session.
test-rest: .venv/.installed detectron2
	$(PYTEST) -m "slow or detectron2"

# For a GPU image without a network. Carry .wheels there with the checkout, and run .ci/gpu.
gpu-wheels: .venv/.installed
	PATH="$(CURDIR)/.venv/bin:$$PATH" .ci/wheels

test-gpu: .venv/.installed
	PATH="$(CURDIR)/.venv/bin:$$PATH" .ci/gpu

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	shellcheck --external-sources --source-path=SCRIPTDIR $(wildcard .ci/* */*.sh)

lint-docker:
	npx --yes dockerfile-utils@0.16.3 lint docker/Dockerfile

# After an install with PIP_COMPILE=no. As pip does, this passes over files that do not compile.
bytecode: .venv/.installed
	.venv/bin/python -W ignore -m compileall -qq -j 0 .venv/lib || true

.venv/.installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	.venv/bin/python -m pip install --quiet --editable ".[test,lint]"
	touch $@

.conda/detectron2/.installed-%: docker/detectron2-%.yml
	rm -rf $(@D)
	MAMBA="$(MAMBA)" docker/detectron2.sh $* $(@D)
	touch $@
