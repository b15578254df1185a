# `make serve ARGS="--port 8080"` passes flags; `make serve CUDA=cuda12` installs for a GPU.
PYTHON ?= python3
CUDA ?= $(if $(filter gpu-check,$(MAKECMDGOALS)),$(if $(shell command -v nvidia-smi),cuda12))
ARGS ?=

# Tests get their own environment: without a card, the GPU compiler that they install would make
# JAX print a plugin error at every start of the server.
SERVE_ENV := .venv
TEST_ENV := .venv-test
NEWEST_ENV := .venv-newest
TUNIX_ENV := .venv-tunix
COMMA := ,
STAMP := installed-$(or $(CUDA),cpu)
# Each worker takes whole files, in the order that tests/conftest.py gives them.
WORKERS := -n 2 --dist loadfile --no-loadscope-reorder

# On the newest JAX run the Mosaic GPU kernels, and a broad part of the engine.
NEWEST_TESTS := tests/pallas_kernels tests/core/runtime tests/core/sampling \
	tests/core/engine/test_differential.py tests/core/engine/test_engine.py \
	tests/models/test_reference.py tests/offline/test_convert.py tests/offline/test_llm.py \
	tests/frontend/protocols/test_openai.py tests/text/test_history.py tests/text/test_markups.py \
	tests/cli/test_hosts.py::test_hosts_that_differ_refuse_to_start_and_say_how \
	tests/text/test_templates.py tests/text/test_text.py

.PHONY: serve test test-newest test-tunix lint gpu-check

serve: $(SERVE_ENV)/$(STAMP)
	$(SERVE_ENV)/bin/python serve.py $(ARGS)

test: $(TEST_ENV)/$(STAMP)
	$(TEST_ENV)/bin/python -m pytest $(WORKERS) --ignore tests/tunix $(ARGS)

test-newest: $(NEWEST_ENV)/installed
	$(NEWEST_ENV)/bin/python -m pytest $(WORKERS) $(NEWEST_TESTS) $(ARGS)

test-tunix: $(TUNIX_ENV)/installed
	$(TUNIX_ENV)/bin/python -m pytest $(WORKERS) --disable-warnings tests/tunix $(ARGS)

gpu-check: $(SERVE_ENV)/$(STAMP)
	$(SERVE_ENV)/bin/python -m jaxserve bench --mode check $(ARGS)

lint: $(TEST_ENV)/$(STAMP)
	$(TEST_ENV)/bin/ruff check .
	$(TEST_ENV)/bin/ruff format --check .
	$(TEST_ENV)/bin/mypy
	$(TEST_ENV)/bin/lint-imports

$(SERVE_ENV)/$(STAMP): TARGET := .[video$(if $(CUDA),$(COMMA)$(CUDA))]
$(TEST_ENV)/$(STAMP): TARGET := .[test,video,$(or $(CUDA),gpu-compiler)]

# What `pip install jax transformers` gives a user today. The GPU compiler may be a release behind.
$(NEWEST_ENV)/installed: pyproject.toml constraints.txt
	micromamba create --yes --quiet --prefix $(abspath $(NEWEST_ENV)) --channel conda-forge python=3.13 pip
	$(NEWEST_ENV)/bin/python -m pip install --disable-pip-version-check -c constraints.txt \
		-e ".[test,video]" "tokenizers==0.22.*" jax-cuda12-plugin nvidia-cuda-nvcc-cu12
	$(NEWEST_ENV)/bin/python -m pip install --disable-pip-version-check --upgrade jax
	touch $@

# Tunix holds JAX at an older release, and its newest needs Python 3.12.
$(TUNIX_ENV)/installed: pyproject.toml constraints.txt
	micromamba create --yes --quiet --prefix $(abspath $(TUNIX_ENV)) --channel conda-forge python=3.13 pip
	$(TUNIX_ENV)/bin/python -m pip install --disable-pip-version-check -c constraints.txt \
		-e ".[tunix]" "google-tunix>=0.1.8" pytest pytest-xdist
	touch $@

%/$(STAMP): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxserve needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $*
	$*/bin/pip install --disable-pip-version-check -c constraints.txt -e "$(TARGET)"
	touch $@
