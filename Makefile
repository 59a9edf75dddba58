PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2
# Tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-newest test-oldest lint test-faults test-system test-released test-amqp test-cluster soak fuzz bench bench-tools proto

run: .venv/installed
	$(BIN)/hanmq serve

# Many tests wait for the broker, so two cores keep three busy.
test: .venv/installed-dev
	$(BIN)/pytest -n 3

test-newest: .tools/newest/installed
	.tools/newest/bin/pytest -n 2

test-oldest: .tools/oldest/installed
	.tools/oldest/bin/pytest -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-faults: .venv/installed-dev
	.ci/install faults
	$(PYTEST) -m faults

test-system: .venv/installed-dev .venv/installed-system-tests
	.ci/install system
	$(BIN)/pytest -m system

test-released: .venv/installed-dev .tools/released/installed
	.ci/install released
	$(PYTEST) -m released

test-amqp: .venv/installed-dev .tools/amqp/installed
	.ci/install amqp
	$(PYTEST) -m amqp

test-cluster: .venv/installed-dev .venv/installed-cluster-tests .tools/oldest/installed .tools/released/installed
	.ci/install cluster
	$(BIN)/pytest -m cluster -rP
	.tools/oldest/bin/pytest -m cluster tests/cluster/test_store.py

soak: .venv/installed-dev
	$(BIN)/python -m tests.faults.soak --kills 200

fuzz: .venv/installed-dev .venv/installed-fuzz
	for target in json binary websocket amqp http; do $(BIN)/python -m tests.fuzzing.run $$target -max_total_time=600 || exit; done

bench: bench-tools
	$(BIN)/python -m benchmarks.race --json .tools/race.json

bench-tools: .venv/installed-dev .venv/installed-bench .tools/released/installed .tools/amqp/installed
	.ci/install bench
	.ci/install amqp
	.ci/install system

proto: .venv/installed-dev
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. hanmq/protocol/hanmq.proto

.tools/newest/installed: pyproject.toml | .venv/installed-dev
	.ci/install python 3.15
	$(BIN)/uv venv -q --clear --python .tools/python3.15/bin/python $(@D)
	$(BIN)/uv pip install -q --python $(@D) -e '.[dev]'
	touch $@

# The floors are constraints, so that no test tool can raise one unnoticed.
.tools/oldest/installed: pyproject.toml | .venv/installed-dev
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip compile -q --python $(@D) --resolution lowest-direct --no-deps --extra postgres pyproject.toml >$(@D)/floors.txt
	$(BIN)/uv pip install -q --python $(@D) --constraint $(@D)/floors.txt -e '.[dev]'
	touch $@

# Other people's programs, and the source distributions that hold their tests.
.tools/amqp/installed: tests/amqp/programs/requirements.txt | .venv/installed-dev
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --python $(@D) -r $<
	$(BIN)/pip download -q --no-deps --no-binary amqp,kombu,aio-pika -d $(@D)/suites $$(grep -E '^(amqp|kombu|aio-pika)==' $<)
	for suite in $(@D)/suites/*.tar.gz; do tar -xf $$suite -C $(@D)/suites || exit; done
	touch $@

# Release 0.1.0, from this repository's history. Its broker does not start on Python 3.14.
.tools/released/installed: | .venv/installed-dev
	rm -rf $(@D) && mkdir -p $(@D)/source
	git archive --output $(@D)/source.tar e184982
	tar -xf $(@D)/source.tar -C $(@D)/source
	.ci/install python 3.11
	$(BIN)/uv venv -q --python .tools/python3.11/bin/python $(@D)/venv
	$(BIN)/uv pip install -q --python $(@D)/venv './$(@D)/source[postgres]'
	$(BIN)/uv pip install -q --python $(@D)/venv --no-deps --target $(@D)/packages ./$(@D)/source
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
