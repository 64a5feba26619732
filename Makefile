PYTHON ?= python3
BIN := .venv/bin
PROTOC = $(BIN)/python -m grpc_tools.protoc -Idevice_plugin/wire=protos $(shell find protos -name '*.proto')

.PHONY: demo test lint e2e soak fuzz bench protos

demo: .venv/test
	$(BIN)/numa-device-plugin demo

test: .venv/test
	$(BIN)/pytest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d); trap 'rm -r $$fresh' EXIT; \
	$(PROTOC) --python_out=$$fresh --pyi_out=$$fresh --grpc_python_out=$$fresh && \
	diff -r -x __init__.py -x __pycache__ $$fresh/device_plugin/wire device_plugin/wire || \
	{ echo "The stubs are stale: run make protos"; exit 1; }

e2e: .venv/dev
	$(BIN)/python -m tests.e2e.harness $(ARGS)

SEED ?= 1
FAULTS ?= 200
soak: .venv/dev
	SOAK_SEED=$(SEED) SOAK_FAULTS=$(FAULTS) SOAK_POLLER=$(POLLER) \
	$(BIN)/python -m tests.e2e.harness tests/e2e/test_soak.py $(ARGS)

SECONDS = 30
fuzz: .venv/fuzz
	$(BIN)/python -m tests.fuzz --seconds=$(SECONDS) $(ARGS)

bench: .venv/test
	$(BIN)/python -m benchmarks $(ARGS)

protos: .venv/dev
	$(PROTOC) --python_out=. --pyi_out=. --grpc_python_out=.

# These files record that the extra of that name is installed.
.venv/test .venv/dev .venv/fuzz: .venv/%: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@ .venv/test
