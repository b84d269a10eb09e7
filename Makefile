BIN := .venv/bin

.PHONY: run demo test setup llama.cpp

# Train a head on the default model, evaluate it and print the result table.
run: setup
	$(BIN)/python train.py drafter=redrafter
	$(BIN)/python eval.py

# The trained head that comes with the repository, on one short prompt of each kind.
demo: setup
	$(BIN)/python eval.py head=heads/smollm2-135m-instruct bench.limit=6 max_new_tokens=40 \
		bench.transformers_prompts=0

test:
	@bash scripts/setup.sh dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

# conda-forge's build of llama.cpp, against which the tests then check the GGUF export.
llama.cpp: setup
	@command -v micromamba >/dev/null || { echo "Error: install micromamba first." >&2; exit 1; }
	micromamba create -y -p "$(CURDIR)/.venv/llama.cpp" --override-channels -c conda-forge \
		"llama.cpp[version='>=9222',build='cpu*']"

# `make setup PYTHON=python3.12` chooses the interpreter of a new .venv.
setup:
	@bash scripts/setup.sh
