PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find src tools -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
# Passed by hand, since make before 4.4 keeps the variables of its command line from $(shell).
SETTINGS := $(shell JAXGRAD_CUDA='$(JAXGRAD_CUDA)' JAXGRAD_CUDA_ARCHITECTURES='$(JAXGRAD_CUDA_ARCHITECTURES)' $(PYTHON) tools/toolchain.py settings)
# Named after the build's settings, so that changing one builds again.
INSTALLED := $(VENV)/installed-$(shell echo "$(SETTINGS) $(JAXGRAD_SANITIZE)" | cksum | cut -d' ' -f1)
# Machine code from Ampere to Blackwell, and PTX for what comes after.
EVERY_GPU := 80-real;90a-real;100-real;120

.PHONY: install demo test lint format benchmark dist sanitize tools

demo: $(INSTALLED)
	$(BIN)/python examples/language_model.py $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 16 --dist worksteal $(ARGS)

lint: $(VENV)/extra-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/extra-lint
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

benchmark: $(VENV)/extra-benchmarks
	$(BIN)/python -m benchmarks $(or $(ARGS),recurrent egru graph convolution dropout)

# The wheel is built from the sdist, which proves the sdist whole. auditwheel tags it with the oldest glibc that it runs on.
dist: $(BIN)/python
	$(BIN)/pip install -q build auditwheel patchelf
	rm -rf build/dist
	JAXGRAD_CUDA=$(or $(JAXGRAD_CUDA),on) JAXGRAD_CUDA_ARCHITECTURES='$(or $(JAXGRAD_CUDA_ARCHITECTURES),$(EVERY_GPU))' \
	  $(BIN)/python -m build --outdir build/dist
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

# The CPU handlers under AddressSanitizer and UndefinedBehaviorSanitizer. Python itself leaks by design.
sanitize:
	JAXGRAD_CUDA=off JAXGRAD_SANITIZE=1 $(MAKE) VENV=.venv-sanitize install
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
	  .venv-sanitize/bin/pytest -n auto --capture=sys $(or $(ARGS),tests/rnn tests/graph tests/conv tests/test_dropout.py tests/test_handlers.py)

# The CUDA programs in tools/, into build/tools.
tools: $(BIN)/python
	$(BIN)/pip install -q cmake nanobind jaxlib
	JAXGRAD_CUDA=on $(BIN)/cmake -S . -B build/tools -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE=$(abspath $(BIN))/python \
	  -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)
	$(BIN)/cmake --build build/tools --parallel $$(getconf _NPROCESSORS_ONLN) --target time_plans run_schedules

install: $(INSTALLED)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): $(NATIVE) CMakeLists.txt pyproject.toml $(wildcard tools/*.py) | $(BIN)/python
	$(SETTINGS) $(BIN)/pip install --config-settings build-dir=build/$(notdir $(VENV))-$(notdir $@) -e ".[test$$($(BIN)/python tools/toolchain.py gpu-extra)]"
	rm -f $(VENV)/installed-*
	touch $@

# An extra's requirements alone: naming the project would build it again.
$(VENV)/extra-%: $(INSTALLED)
	$(BIN)/python tools/toolchain.py extra $* | xargs -d '\n' $(BIN)/pip install -q
	touch $@
