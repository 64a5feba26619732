PYTHON ?= python3
BIN := .venv/bin
PROTOC = $(BIN)/python -m grpc_tools.protoc -Idevice_plugin/wire=protos $(shell find protos -name '*.proto')

.PHONY: demo test lint installs e2e soak fuzz bench protos

demo: .venv/test
	$(BIN)/numa-device-plugin demo

# The tests mostly wait for the agent's timers, so they gain from more workers than CPUs.
test: .venv/test
	$(BIN)/pytest --numprocesses=4 $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d); trap 'rm -r $$fresh' EXIT; \
	$(PROTOC) --python_out=$$fresh --pyi_out=$$fresh --grpc_python_out=$$fresh && \
	diff -r -x __init__.py -x __pycache__ $$fresh/device_plugin/wire device_plugin/wire || \
	{ echo "The stubs are stale: run make protos"; exit 1; }

# Installs the last commit as users do, from a wheel and from a git URL, and runs the demo outside the checkout.
installs:
	set -e; work=$$(mktemp -d); trap 'rm -rf $$work' EXIT; cd $$work; $(PYTHON) -m venv venv; \
	pip="venv/bin/pip --quiet --disable-pip-version-check"; $$pip wheel --no-deps git+file://$(CURDIR); \
	for source in *.whl git+file://$(CURDIR); do \
		$$pip install $$source; \
		venv/bin/numa-device-plugin demo | grep HABANA_VISIBLE_DEVICES=0,2,4,5; \
		$$pip uninstall --yes numa-device-plugin; \
	done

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
