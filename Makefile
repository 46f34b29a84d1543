PYTHON ?= python3
VENV ?= .venv
HIDDEN ?= 10 33 89 300
SWEEP ?= runs/sweep

BIN = $(VENV)/bin
MNIST_BP = $(BIN)/mnist-bp
NEW_ENOUGH = -c 'import sys; sys.exit(sys.version_info < (3, 11))'
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check >&2

# No run or data file is a target, so an interrupted make has none to delete.
.PHONY: help install demo download train evaluate gradcheck status sweep test test-windows soak bench clean

help: ## List these targets. Pass options on with ARGS="..."
	@sed -n 's/^\([a-z]*\):.*## /\1|/p' Makefile | awk -F '|' '{ printf "make %-10s %s\n", $$1, $$2 }'

install: $(VENV)/.extras ## Install mnist-bp and its extras in .venv

demo: $(VENV)/.core ## Train and evaluate on the bundled sample, with no download
	@$(MNIST_BP) train --data sample --run runs/demo $(ARGS)
	@$(MNIST_BP) evaluate --run runs/demo

download: ## Fetch MNIST
train: ## Train, or continue a stopped run
evaluate: ## Score the newest finished run
gradcheck: ## Check the gradients numerically
status: ## List the runs
download train evaluate gradcheck status: $(VENV)/.core
	@exec $(MNIST_BP) $@ $(ARGS)

sweep: $(VENV)/.core ## Train a run for each size in HIDDEN, and rank them
	@exec $(MNIST_BP) sweep --run $(SWEEP) --vary 'hidden=$(HIDDEN)' --validation 15% $(ARGS)

test: $(VENV)/.dev ## Lint, check types and run the tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --quiet --numprocesses auto $(ARGS)

test-windows: $(VENV)/.dev ## Run the tests on Windows Python, under Wine
	PYTHON=$(BIN)/python tests/under-wine.sh $(VENV)/windows $(ARGS)

soak: $(VENV)/.dev ## Stop runs at 1,000 random moments, and compare their final weights
	$(BIN)/python -m tests.soak $(ARGS)

bench: $(VENV)/.peers ## Time us beside PyTorch and JAX
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

clean: ## Remove the environment and caches, but no runs or data
	rm -rf $(VENV) dist .mypy_cache .pytest_cache .ruff_cache
	find . -name __pycache__ -prune -exec rm -rf {} +

$(VENV)/.core: pyproject.toml
	@echo "Setting up $(VENV)" >&2
	@$(PYTHON) $(NEW_ENOUGH) || { echo "mnist-bp needs Python 3.11 or later, \
	and $(PYTHON) is not. Name a newer one, as in: PYTHON=python3.12 make $(MAKECMDGOALS)" >&2; exit 1; }
	@# An environment that an old Python left would go on using it.
	@$(PYTHON) -m venv $$([ ! -x $(BIN)/python ] || $(BIN)/python $(NEW_ENOUGH) || echo --clear) $(VENV)
	@$(INSTALL) --upgrade 'pip>=25.1'
	@$(INSTALL) --editable .
	@touch $@

$(VENV)/.extras: $(VENV)/.core
	@$(INSTALL) --editable '.[all]'
	@touch $@

$(VENV)/.dev $(VENV)/.references $(VENV)/.peers: $(VENV)/.%: $(VENV)/.extras
	@$(INSTALL) --group $*
	@touch $@
