PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

.PHONY: install run lint bytecode test test-slow test-all test-oldest bench bench-gpu check-gpu

install: $(INSTALLED)

# torch goes first and alone, so that no other package's range chooses its build.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(shell grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The default experiment on 1 and on 3 nodes. It fails unless the fingerprints are equal.
run: install
	@set -e; runs=outputs/make-run-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/python -m runner hydra.run.dir=$$runs/1-node; echo; \
	$(BIN)/python -m runner hydra.run.dir=$$runs/3-nodes strategy=ddp trainer.nodes=3; echo; \
	one=$$(grep '"fingerprint"' $$runs/1-node/summary.json | cut -d'"' -f4); \
	three=$$(grep '"fingerprint"' $$runs/3-nodes/summary.json | cut -d'"' -f4); \
	echo "1 node:  $$one"; echo "3 nodes: $$three"; \
	test "$$one" = "$$three"; echo "The fingerprints are equal."

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Where PYTHONDONTWRITEBYTECODE is set, as in many containers, each test process would compile the source again.
bytecode: install
	$(BIN)/python -m compileall -q runner plugins conf tests/support benchmarks

test: lint bytecode
	$(PYTEST) -m 'not slow'

test-slow: bytecode
	$(PYTEST) -m slow

test-all: test test-slow

# Each of these leans on a library that the main job uses little or not at all.
LIBRARY_TESTS := tests/runner/internals tests/plugins/data/test_charsets.py tests/plugins/data/table \
	tests/plugins/data/test_image_folder.py tests/plugins/loggers/test_tensorboard.py \
	tests/plugins/data/test_conversations.py::test_every_answer_counts_with_the_end_of_its_turn \
	tests/plugins/data/test_shards.py::test_urls_globs_and_formats_give_one_fingerprint \
	tests/plugins/loggers/test_mlflow.py::test_two_replicas_make_one_run_that_matches_the_folder \
	tests/plugins/models/test_huggingface.py::test_padding_and_cutting_leave_a_row_its_own_logits \
	tests/plugins/models/test_lora.py::test_a_merged_export_keeps_the_logits_even_of_tied_layers \
	tests/plugins/strategies/fsdp/test_same_bits.py::test_hooks_that_change_weights_and_a_resume \
	tests/plugins/tasks/test_tasks.py::test_regression_is_scikit_learns \
	tests/runner/sweep/test_sweeps.py::test_optuna_finds_the_trial_with_the_lowest_validation_loss

# The main job and those tests, with every requirement at its lower bound.
test-oldest:
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python tests/support/oldest.py > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/constraints.txt --editable '.[dev]'
	$(MAKE) run VENV=$(OLDEST) --assume-old=$(OLDEST)/.installed
	$(OLDEST)/bin/pytest $(LIBRARY_TESTS)

# Us against stock Lightning and bare DDP. It wants an otherwise idle machine.
bench: bytecode
	$(BIN)/python -m benchmarks.speed

# Us against stock Lightning on one GPU, which nothing else should be using.
bench-gpu: bytecode
	$(BIN)/python -m benchmarks.gpu.timing

# What only a real GPU can settle, and a short bench-gpu, in under 9 minutes. It writes check-gpu.md.
check-gpu: install
	$(BIN)/python -m benchmarks.gpu.check
