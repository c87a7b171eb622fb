PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/ready

.PHONY: install demo test

install: $(READY)

$(READY): .python-version pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[test]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/houston_fullscene.py
	$(BIN)/python examples/indian_pines.py

# With a thread pool each, the two workers would wait for each other's core at every operation.
test: export OMP_NUM_THREADS = 1
test: export OPENBLAS_NUM_THREADS = 1
test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist loadfile
