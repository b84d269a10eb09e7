BIN := .venv/bin

.PHONY: run test setup

# Train a head on the default model, evaluate it and print the result table.
run: setup
	$(BIN)/python train.py drafter=redrafter
	$(BIN)/python eval.py

test:
	@bash scripts/setup.sh dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/python -m pytest

# `make setup PYTHON=python3.12` chooses the interpreter of a new .venv.
setup:
	@bash scripts/setup.sh
