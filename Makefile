PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
READY := $(VENV)/.installed
ON_THE_STAND_IN := -m tests.card --or-skip --

.PHONY: install demo test test-full test-torch test-trainers gpu-check lint lock

install: $(READY)

$(READY): requirements-lock.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements-lock.txt
	touch $@

demo: $(READY)
	$(BIN)/python train.py --config psmnet_1gpu.yaml data.name=sample

test: $(READY)
	$(BIN)/python -m pytest -m "not full" -n 2
	$(BIN)/python $(ON_THE_STAND_IN) -m pytest -m "cuda and not full" -n 2

test-full: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal
	$(BIN)/python $(ON_THE_STAND_IN) -m pytest -m cuda -n 2 --dist worksteal

# The runtime's tests under another torch, in an environment of its own: make test-torch TORCH=2.11
test-torch: OTHER := $(VENV)-torch-$(TORCH)
test-torch: RUNTIME := tests/test_torch.py tests/capture tests/planner tests/runtime tests/wrap tests/cuda
test-torch:
	@test -n "$(TORCH)" || (echo "Name a version, as in: make test-torch TORCH=2.11"; exit 2)
	test -d $(OTHER) || $(PYTHON) -m venv $(OTHER)
	grep -v -E '^(torch|torchvision|triton|setuptools)==|^(nvidia|cuda)-' requirements-lock.txt > $(OTHER)/requirements.txt
	$(OTHER)/bin/python -m pip install --quiet "torch==$(TORCH).*" torchvision -r $(OTHER)/requirements.txt
	$(OTHER)/bin/python -m pytest -m "not full" -n 2 $(RUNTIME)
	$(OTHER)/bin/python $(ON_THE_STAND_IN) -m pytest -m "cuda and not full" -n 2 $(RUNTIME)

# The recipes of docs/trainers.md. Their packages stay out of our own environment.
test-trainers: OTHER := $(VENV)-trainers
test-trainers:
	test -d $(OTHER) || $(PYTHON) -m venv $(OTHER)
	$(OTHER)/bin/python -m pip install --quiet -r requirements-lock.txt
	$(OTHER)/bin/python -m pip install --quiet --no-deps -r tests/recipes/requirements.txt
	$(OTHER)/bin/python -m pytest tests/recipes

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
