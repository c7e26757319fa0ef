PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Without cached bytecode, each of the tests' processes takes three times as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: coverage demo docs test test-slow test-lowest lint

demo: $(VENV)/installed
	$(BIN)/kacflow demo --overwrite

docs: $(VENV)/installed
	$(BIN)/mkdocs build --quiet

test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist worksteal

# The same tests, with the coverage of lines and branches.
coverage: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist worksteal --cov

# The checks that are too long for CI.
test-slow: $(VENV)/installed
	$(BIN)/pytest -n 2 -m slow

# With the lowest version of each dependency that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv $(VENV)-lowest
	$(VENV)-lowest/bin/pip install --quiet uv
	$(VENV)-lowest/bin/uv pip install --quiet --python $(VENV)-lowest --resolution lowest-direct --editable ".[test]"
	$(VENV)-lowest/bin/pytest -n 2 --dist worksteal

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable ".[all]"
	touch $@
