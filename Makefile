BIN := .venv/bin
JOBS := 2
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(JOBS) --dist loadfile

# One fast file or two for each folder: real decoding, training and kernels, on tiny models.
QUICK_TESTS := \
	tests/test_layout.py \
	tests/kernels/fused/drafting/test_tree.py \
	tests/kernels/fused/test_verify.py \
	tests/models/native/test_model.py \
	tests/drafters/test_layers.py \
	tests/decoding/test_trees.py \
	tests/decoding/test_stream.py \
	tests/data/test_examples.py \
	tests/eval/test_metrics.py \
	tests/training/test_losses.py \
	tests/training/test_train_step.py \
	tests/formats/test_released.py

.PHONY: run demo check test test-gpu lint setup setup-dev llama.cpp

# Train a head on the default model, evaluate it and print the result table.
run: setup
	$(BIN)/python train.py drafter=redrafter
	$(BIN)/python eval.py

# The trained head that comes with the repository, on one short prompt of each kind.
demo: setup
	$(BIN)/python eval.py head=heads/smollm2-135m-instruct bench.limit=6 max_new_tokens=40 \
		bench.transformers_prompts=0

# Before each commit
check: lint
	$(PYTEST) -q $(QUICK_TESTS)

test: lint
	$(PYTEST) $(TESTS)

# The tests use a GPU wherever there is one. This refuses to fall back to the CPU.
test-gpu: setup-dev
	@$(BIN)/python -c 'import sys, torch; \
		torch.cuda.is_available() or sys.exit("Error: PyTorch in .venv sees no GPU.")'
	$(PYTEST) $(TESTS)

lint: setup-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy

# conda-forge's build of llama.cpp, against which the tests then check the GGUF export.
llama.cpp: setup
	@command -v micromamba >/dev/null || { echo "Error: install micromamba first." >&2; exit 1; }
	micromamba create -y -p "$(CURDIR)/.venv/llama.cpp" --override-channels -c conda-forge \
		"llama.cpp[version='>=9222',build='cpu*']"

# `make setup PYTHON=python3.12` chooses the interpreter of a new .venv.
setup:
	@bash scripts/setup.sh

setup-dev:
	@bash scripts/setup.sh dev
