PYTHON ?= python3
VENV ?= .venv
CONDA ?= micromamba
BIN = $(VENV)/bin
INSTALLED = $(VENV)/.installed
IN_PARALLEL = --numprocesses=2 --dist=loadfile

.PHONY: demo docs gpu-check gpu-packages test test-full test-slow test-long test-integration lint install install-ffcv install-turbojpeg constraints

demo: $(INSTALLED)
	$(BIN)/cbm demo

test: $(INSTALLED)
	$(BIN)/pytest $(IN_PARALLEL) -m "not full and not integration"

test-full: test test-integration test-slow test-long

test-slow: $(INSTALLED)
	$(BIN)/pytest $(IN_PARALLEL) -m "full and not long"

test-long: $(INSTALLED)
	$(BIN)/pytest -m long

test-integration: $(INSTALLED)
	$(BIN)/pytest -m integration

# With the environment's own Python if there is no $(VENV), as on a GPU machine that has PyTorch and no network.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_check.py $(if $(IMAGES),--images $(IMAGES)) $(if $(OUT),--out $(OUT)/gpu-check.md)

# What such a machine usually lacks, to be copied there with the checkout.
GPU_PYTHON_VERSION ?= 3.12
gpu-packages: $(INSTALLED)
	rm -rf .gpu-packages
	$(BIN)/pip install --quiet --constraint constraints.txt --target .gpu-packages --no-deps --no-compile \
		--only-binary :all: --python-version $(GPU_PYTHON_VERSION) annotated-types braceexpand chardet cloudpickle \
		docstring-parser et-xmlfile lazy-loader openpyxl pydantic pydantic-core pydicom safetensors simplejpeg typing-extensions typing-inspection webdataset
	$(if $(wildcard $(VENV)/lib/libturbojpeg.so.0),cp $(VENV)/lib/libturbojpeg.so.0 .gpu-packages/)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the generated references again, and builds the site in site/.
docs: $(INSTALLED)
	$(BIN)/python scripts/generate_reference.py
	$(BIN)/mkdocs build --strict

install: $(INSTALLED)

install-ffcv: $(INSTALLED)
	scripts/install-ffcv $(BIN)/python

install-turbojpeg: $(INSTALLED)
	$(CONDA) create --yes --quiet --prefix $(abspath $(VENV))/turbojpeg --override-channels --channel conda-forge 'libjpeg-turbo>=3'
	cp -L $(VENV)/turbojpeg/lib/libturbojpeg.so.0 $(VENV)/lib/
	rm -r $(VENV)/turbojpeg

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	@echo "Installing into $(VENV). The first time, PyTorch makes this a download of some gigabytes."
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

constraints:
	(head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable | grep == | grep -v ^ffcv=) > constraints.new
	mv constraints.new constraints.txt
