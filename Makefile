PYTHON ?= python3
BIN := .venv/bin
EXTRAS := run,lsp,math,mcp,s3,tensorboard,verl,wandb,dev
INSTALLED := .venv/.installed

.PHONY: install demo demo-agent docs site gpu-check lint types quick test test-long test-vllm whole-runs parts

# Python compiles each module as it is first used, unless its environment forbids that.
unexport PYTHONDONTWRITEBYTECODE

# Compiles all of them ahead. Some packages hold files for newer Pythons, which fail harmlessly.
install: $(INSTALLED)
	$(BIN)/python -m compileall -qq -j0 -x '/tests?/' dsl compiler runtime cli .venv/lib || true

$(INSTALLED): pyproject.toml setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

# What tests need beside the environment: in it, each would change what the others import.
BESIDE := $(patsubst tests/%.txt,.venv/%,$(wildcard tests/*.txt))

$(BESIDE): .venv/%: tests/%.txt | $(INSTALLED)
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@ --requirement $<

demo: $(INSTALLED)
	$(BIN)/distrl run specs/sums.dsl

demo-agent: $(INSTALLED)
	$(BIN)/distrl run specs/agents/rooms.dsl

# Rewrites the parts of docs/ that come from the schemas and the checks.
docs: $(INSTALLED)
	$(BIN)/python -m distrl.cli.manual docs

site: $(INSTALLED)
	$(BIN)/mkdocs build --strict

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy and import-linter cannot follow setuptools' package-dir mapping, so they read the folders through links.
.typing/distrl:
	mkdir -p $@
	ln -s ../../dsl ../../compiler ../../runtime ../../cli $@

types: $(INSTALLED) .typing/distrl
	PYTHONPATH=.typing $(BIN)/lint-imports --no-cache --no-logo
	MYPYPATH=.typing $(BIN)/mypy -p distrl

quick: lint
	$(BIN)/pytest -q -m 'not slow and not long and not vllm'

# Two lanes share the cores, so their threads must not spin. Tests that judge a device's speed then run alone.
ALONE := tests/runtime/executor/test_health.py tests/test_learning.py
WHOLE_RUNS := tests/runtime/executor tests/runtime/health tests/test_install.py tests/test_two_nodes.py
WHOLE_RUNS += tests/cli/test_run.py tests/cli/test_rehearse.py tests/cli/test_secrets.py
LANE := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q --durations=10

test: lint $(BESIDE)
	$(MAKE) --no-print-directory -j2 --output-sync whole-runs parts
	$(BIN)/pytest -q $(ALONE)

whole-runs: types
	$(LANE) $(WHOLE_RUNS) $(ALONE:%=--ignore=%)

parts: $(INSTALLED)
	$(LANE) $(WHOLE_RUNS:%=--ignore=%) $(ALONE:%=--ignore=%)

test-long: $(INSTALLED) $(BESIDE)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[peers]'
	$(BIN)/pytest -q -m long

# Offline, on one GPU. `make test` runs the same on the simulated one.
gpu-check: $(INSTALLED)
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU on this machine")'
	GPU_REPORT=gpu-report.md HF_HUB_OFFLINE=1 $(BIN)/pytest -q --tb=short tests/gpu

# Against whichever vLLM is installed.
test-vllm:
	$(BIN)/pytest -q -m vllm tests/runtime/generation/vllm
