# Short names for the tasks of tasks.py.
PYTHON ?= python3

.PHONY: setup demo test quick lint

setup demo test quick lint:
	$(PYTHON) tasks.py $@
