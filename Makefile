# Each target first sets up .venv with the tested versions.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test quick lint

demo: .venv/requirements.txt
	.venv/bin/accelerate launch train_sdxl_lora.py --mixed_precision fp16

test: .venv/requirements-dev.txt
	.venv/bin/pytest -n 2 --dist worksteal

quick: .venv/requirements-dev.txt
	.venv/bin/pytest -n 2 -m quick

lint: .venv/requirements-dev.txt
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/requirements.txt: requirements.txt
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/pip install -r requirements.txt
	cp requirements.txt $@

.venv/requirements-dev.txt: requirements-dev.txt .venv/requirements.txt
	.venv/bin/pip install -r requirements-dev.txt
	cp requirements-dev.txt $@
