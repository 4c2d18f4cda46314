PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
READY := $(VENV)/.installed

.PHONY: install demo test test-full gpu-check lint lock

install: $(READY)

$(READY): requirements-lock.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements-lock.txt
	touch $@

demo: $(READY)
	$(BIN)/python train.py --config psmnet_1gpu.yaml data.name=sample

test: $(READY)
	$(BIN)/python -m pytest -m "not full" -n 2

test-full: $(READY)
	$(BIN)/python -m pytest

gpu-check: $(READY)
	$(BIN)/python -m tools.gpu_check

# mypy reads the unpacked wheel, because only there do models/ and data/ lie inside the package.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build *.egg-info
	$(BIN)/python -m build --quiet --wheel --no-isolation --outdir build/wheel
	$(BIN)/python -m zipfile --extract build/wheel/*.whl build/unpacked
	cd build/unpacked && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache -p onecard

# Needs uv. Pins that are already in the lock stay, unless a range in pyproject.toml has left them behind.
lock:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --output-file requirements-lock.txt
