# `make serve ARGS="--port 8080"` passes flags; `make serve CUDA=cuda12` installs for a GPU.
PYTHON ?= python3
CUDA ?= $(if $(filter gpu-check,$(MAKECMDGOALS)),$(if $(shell command -v nvidia-smi),cuda12))
ARGS ?=

# Tests get their own environment: without a card, the GPU compiler that they install would make
# JAX print a plugin error at every start of the server.
SERVE_ENV := .venv
TEST_ENV := .venv-test
COMMA := ,
STAMP := installed-$(or $(CUDA),cpu)

.PHONY: serve test lint gpu-check

serve: $(SERVE_ENV)/$(STAMP)
	$(SERVE_ENV)/bin/python serve.py $(ARGS)

test: $(TEST_ENV)/$(STAMP)
	$(TEST_ENV)/bin/python -m pytest -n 2 --dist loadfile $(ARGS)

gpu-check: $(SERVE_ENV)/$(STAMP)
	$(SERVE_ENV)/bin/python -m jaxserve bench --mode check $(ARGS)

lint: $(TEST_ENV)/$(STAMP)
	$(TEST_ENV)/bin/ruff check .
	$(TEST_ENV)/bin/ruff format --check .
	$(TEST_ENV)/bin/mypy
	$(TEST_ENV)/bin/lint-imports

$(SERVE_ENV)/$(STAMP): TARGET := .[video$(if $(CUDA),$(COMMA)$(CUDA))]
$(TEST_ENV)/$(STAMP): TARGET := .[test,video,$(or $(CUDA),gpu-compiler)]

%/$(STAMP): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxserve needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $*
	$*/bin/pip install --disable-pip-version-check -c constraints.txt -e "$(TARGET)"
	touch $@
