PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export DVC_NO_ANALYTICS := 1
# Each stage is a new process, which would compile dplib again.
unexport PYTHONDONTWRITEBYTECODE
READY := .venv/.ready
PACK := build/gpu-pack.tar.xz
# A host that was given the pack and has no .venv uses its own Python, and installs nothing.
OFFLINE := $(if $(wildcard $(READY)),,$(wildcard $(PACK)))

.PHONY: run test lint faults gpu-check gpu-pack

# The report stage prints the summary, unless it has nothing to do.
run: $(READY) | data
	@test -e .git || git init --quiet
	@touch .venv/.began
	.venv/bin/dvc repro
	@test out/report/index.html -nt .venv/.began || .venv/bin/python -m tasks summary

# The models are too small to gain from a second thread, so two processes take one each.
test: $(READY)
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(READY)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Plants each known privacy fault in a copy of the code, and fails unless the tests catch it.
faults: $(READY)
	.venv/bin/python -m tests.planted_faults

# Tests and measures dplib on a GPU, and writes build/gpu-check.md. To rehearse: ARGS='--device cpu'
gpu-check: $(if $(OFFLINE),,$(READY))
	$(if $(OFFLINE),$(PYTHON),.venv/bin/python) -m benchmarks.gpu_check $(OFFLINE:%=--pack %) $(ARGS)

gpu-pack: $(READY)
	.venv/bin/python -m benchmarks.gpu_pack --output $(PACK) $(ARGS)

data: | $(READY)
	.venv/bin/python -m tasks samples

# pip would compile on one core, the libraries' own tests too. Like pip, pass over files that fail.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("dplib needs Python 3.11 or newer; name one: make PYTHON=python3.12")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@.venv/bin/python -W ignore -m compileall -qq -j0 -x '/tests/' .venv/lib || true
	@touch $@
