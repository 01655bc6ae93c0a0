# Each target sets up what it needs in a virtual environment under .venv/.
PYTHON ?= python3
TEST_ENV := .venv/test
NATIVE_SOURCES = $(shell find $(wildcard native third_party tests benchmarks) -name "*.cpp" -o -name "*.h" -o -name "*.c")

# Tests start thousands of processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo build test lint docs format clean

demo: .venv/demo/pyvenv.cfg
	.venv/demo/bin/pip install --quiet --config-settings=build-dir=build/demo .
	.venv/demo/bin/pyhccl-aiv run -n 4 examples/moe_dispatch.py

build: $(TEST_ENV)/.test
	PATH="$(abspath $(TEST_ENV))/bin:$$PATH" $(TEST_ENV)/bin/pip install --quiet --no-build-isolation --editable . \
	  --config-settings=build-dir=build/test --config-settings=cmake.define.AIV_WERROR=ON

test: build
	$(TEST_ENV)/bin/pytest $(ARGS)

lint: build $(TEST_ENV)/.lint
	$(TEST_ENV)/bin/ruff check .
	$(TEST_ENV)/bin/ruff format --check .
	$(TEST_ENV)/bin/mypy
	$(TEST_ENV)/bin/lint-imports --no-cache
	$(TEST_ENV)/bin/python mk/check_includes.py
	@$(TEST_ENV)/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES)

docs: build $(TEST_ENV)/.docs
	$(TEST_ENV)/bin/sphinx-build --quiet --fail-on-warning docs build/docs

format: $(TEST_ENV)/.lint
	$(TEST_ENV)/bin/ruff format .
	@$(TEST_ENV)/bin/clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf .venv build dist

# pip reads dependency groups from 25.1, which is newer than the one in Python 3.12.
.PRECIOUS: .venv/%/pyvenv.cfg
.venv/%/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "pip>=25.1"

$(addprefix $(TEST_ENV)/.,test lint docs): $(TEST_ENV)/.%: $(TEST_ENV)/pyvenv.cfg pyproject.toml
	$(TEST_ENV)/bin/pip install --quiet --group $*
	touch $@

-include mk/*.mk
