# Each target sets up .venv by itself. Only that needs the network, and `make demo` for its model.

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
EXTRAS = $(shell $(PYTHON) -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"], sep=",")')

.PHONY: test lint demo lock

test: lint
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(INSTALLED)
	$(BIN)/tuner train quickstart --overwrite
	$(BIN)/tuner generate runs/quickstart recipes/data/pirate_questions.jsonl --compare

# Record what .venv holds as the tested set. A local version such as +cpu names one machine's build, so it is cut.
lock:
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip | sed 's/+.*//' > requirements.lock

# torch goes first and alone, so that no other package's range can pull in another build of it.
$(INSTALLED): pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11+: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install $$(grep '^torch==' requirements.lock)
	$(BIN)/pip install --constraint requirements.lock --editable '.[$(EXTRAS)]'
	touch $@
