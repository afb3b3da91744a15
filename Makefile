# Short names for the tasks of tasks.py.
PYTHON ?= python3

.PHONY: setup demo test slow quick lint

setup demo test slow quick lint:
	$(PYTHON) tasks.py $@
