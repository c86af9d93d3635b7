PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-end-to-end test-ecosystem test-lowest test-slow lint docs package benchmarks

demo: $(VENV)/.core
	$(BIN)/python examples/rank_networks.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow and not end_to_end"

test-end-to-end: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "end_to_end and not slow"

# The tests that depend most on the releases of other libraries.
ECOSYSTEM := $(patsubst %,tests/test_%.py,api arviz cache columns deep flax input internals layout sklearn)

test-ecosystem: $(VENV)/.dev
	$(BIN)/python -m pip list 2> /dev/null | grep -E '^(arviz|flax|jax|pandas|scikit-learn) '
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ECOSYSTEM)

# The same and a few more, with every dependency at the lowest version that is declared.
test-lowest: .venv-lowest/.lowest
	.venv-lowest/bin/python -m pytest -n 2 --dist loadfile -m "not slow and not end_to_end" \
		$(ECOSYSTEM) $(patsubst %,tests/test_%.py,datasets plots storage)

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ruff lays out the signatures, so it must be on the path.
docs: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

# Build a wheel from the source distribution, and read the data from it outside the checkout.
package: $(VENV)/.dev
	set -e; python=$(abspath $(BIN))/python; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; \
	$$python -m build --outdir "$$folder" . > "$$folder/log" || { cat "$$folder/log"; exit 1; }; \
	$$python -m pip install --quiet --no-deps --target "$$folder/site" "$$folder"/*.whl; \
	cd "$$folder/site"; \
	$$python -c "import bnnz; print(bnnz.__file__, bnnz.datasets.boston(raw=True).x.shape)"

benchmarks: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable ".[benchmarks]"
	$(BIN)/python benchmarks/evidence.py
	$(BIN)/python benchmarks/mcmc.py
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/compilation.py
	$(BIN)/python benchmarks/engine.py
	$(BIN)/python benchmarks/predictions.py
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/microcanonical.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.core

.venv-lowest/.lowest: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	grep -oE '"[a-z-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' | grep -v setuptools \
		> .venv-lowest/lowest.txt
	.venv-lowest/bin/python -m pip install --quiet --constraint .venv-lowest/lowest.txt \
		--editable ".[anesthetic,arviz,deep,sklearn]" hypothesis polars pytest pytest-xdist
	touch $@
