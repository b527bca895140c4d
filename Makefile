# Each target makes the virtual environment and installs what it needs, at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TEST_EXTRAS := dev,torch,rtx,openvino,fil,llm,s3,postgres,bench

.PHONY: demo test test-integration lint constraints

demo: $(VENV)/.has-demo
	@$(BIN)/python -m sample_repos.demo

# The tests start hundreds of processes, and where PYTHONDONTWRITEBYTECODE is set each would compile the source anew.
test: $(VENV)/.has-tests
	@$(BIN)/python -m compileall -q repotool embedded_server perf analyzer
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

test-integration: $(VENV)/.has-tests
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile -m "" -rs

lint: $(VENV)/.has-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m repotool.config.write_stubs build/stubs
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Pins what is installed now. To upgrade a package, install its new version first.
constraints: $(VENV)/.has-tests
	{ echo "# The versions that CI uses, on Python 3.11. Written by 'make constraints'."; \
	  $(BIN)/python -m pip list --format freeze --exclude repotool --exclude pip --exclude setuptools | sed 's/+.*//'; \
	} > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-demo: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	@touch $@

$(VENV)/.has-tests: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$(TEST_EXTRAS)]"
	@touch $@
