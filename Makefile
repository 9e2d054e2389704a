# BACKEND picks llama.cpp's build: auto, cpu, cuda, rocm, vulkan, metal, openvino or cann.
# For `make dist` it may name several, and CPUS some of ggml's CPU variants.
# ARGS goes to `foredraft serve`, to pytest or to the GPU check.
# FOR_PYTHON is the version of Python on the machine that the GPU kit is carried to.
PYTHON ?= python3
BIN := .venv/bin
INSTALL = $(PYTHON) scripts/install.py --backend "$(BACKEND)"

.PHONY: run test test-full test-agents install lint dist gpu-kit gpu-check

run:
	@$(INSTALL)
	exec $(BIN)/foredraft serve $(ARGS)

install:
	@$(INSTALL) --test-tools

dist:
	@$(PYTHON) scripts/dist.py --backend "$(BACKEND)" --cpus "$(CPUS)"

gpu-kit:
	@$(PYTHON) scripts/gpu_check.py --kit $(FOR_PYTHON)

gpu-check:
	@$(PYTHON) scripts/gpu_check.py --backend "$(BACKEND)" $(ARGS)

test: install
	@sh scripts/install_test_programs.sh
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow" $(ARGS)

# One process, since these tests give a real model every core.
test-full: install
	@sh scripts/install_test_programs.sh --slow
	-$(BIN)/pip install --quiet --disable-pip-version-check --only-binary :all: atheris
	agents=$$(PYTHON="$(PYTHON)" sh scripts/install_agents.sh) && \
		PATH="$$agents:$$PATH" $(BIN)/pytest -rs -m slow $(ARGS)

test-agents: install
	agents=$$(PYTHON="$(PYTHON)" sh scripts/install_agents.sh) && \
		PATH="$$agents:$$PATH" $(BIN)/pytest -rs tests/agents $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/lint-imports
