# Needs only Python 3.10+, make and a C++20 compiler. Everything else goes into $(VENV).
PYTHON ?= python3
VENV ?= .venv
ENV ?= CartPole-v1
# Many tests wait on processes, so pytest gets more workers than a small machine has CPUs.
TEST_WORKERS ?= 3

export PATH := $(abspath $(VENV))/bin:$(PATH)
PY := $(abspath $(VENV))/bin/python
# Most of what is installed is never imported. The rest is compiled once, when it first is.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile
PIP := $(PY) $(INSTALL)
PYTEST := $(PY) -m pytest --numprocesses=$(TEST_WORKERS) --dist=loadfile
CPP_FILES := $(wildcard cpp/*/*.cpp cpp/*/*.hpp)
CMAKE := cmake -S . -G Ninja --log-level=WARNING
# Under `make -j`, compilers give way to tests, some of which have deadlines.
BUILD := nice cmake --build
FIND_PYTHON := -DPython_EXECUTABLE=$(PY) -Dpybind11_DIR=$$($(PY) -m pybind11 --cmakedir)
OLD_GYMS := 0.23.1 0.26.2

CPP_BUILDS := test-cpp-thread test-cpp-address test-cpp-portable
SWITCHES_thread := -DFASTENV_SANITIZE=thread
SWITCHES_address := -DFASTENV_SANITIZE=address,undefined
SWITCHES_portable := -DFASTENV_PORTABLE=ON

.PHONY: bench test quick test-python test-cpp $(CPP_BUILDS) test-bridge lint format benchmarks \
  install clean

bench: install
	fastenv bench $(ENV) --num-envs 64

test: test-python test-cpp test-bridge

test-python: $(VENV)/.test-tools install
	scripts/need.sh ip iproute2
	$(PYTEST)

quick: $(VENV)/.test-tools install
	$(PYTEST) -m "not slow"

benchmarks: $(VENV)/.test-tools install
	$(PIP) -r requirements/benchmarks.txt
	$(PY) -m pytest benchmarks

test-cpp: $(CPP_BUILDS)

$(CPP_BUILDS): test-cpp-%: $(VENV)/.build-tools
	$(CMAKE) -B build/cpp-$* -DFASTENV_BRIDGE=OFF -DFASTENV_TESTS=ON $(SWITCHES_$*)
	$(BUILD) build/cpp-$*
	ctest --test-dir build/cpp-$* --output-on-failure

# The whole module under AddressSanitizer, on the plain POSIX path.
test-bridge: $(VENV)/.test-tools install
	$(CMAKE) -B build/sanitized -DFASTENV_SANITIZE=address -DFASTENV_PORTABLE=ON $(FIND_PYTHON)
	$(BUILD) build/sanitized
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
	  $(PY) tests/run_sanitized.py build/sanitized

lint: $(VENV)/.test-tools install
	ruff check .
	ruff format --check .
	nice mypy
	clang-format --dry-run --Werror $(CPP_FILES)
	$(CMAKE) -B build/tidy -DFASTENV_TESTS=ON -DCMAKE_UNITY_BUILD=OFF $(FIND_PYTHON)
	nice $(PY) scripts/tidy.py build/tidy

format: $(VENV)/.test-tools
	ruff check --fix-only .
	ruff format .
	clang-format -i $(CPP_FILES)

install: $(VENV)/.installed

clean:
	rm -rf build $(VENV)

$(VENV)/.build-tools: requirements/build.txt
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	$(PIP) -r $<
	touch $@

# Under `make -j`, two installers must not write to the venv at once.
$(VENV)/.installed: $(VENV)/.build-tools pyproject.toml CMakeLists.txt $(CPP_FILES) \
  | $(if $(filter-out bench install,$(MAKECMDGOALS)),$(VENV)/.test-tools)
	$(PIP) --no-build-isolation --config-settings=build-dir=build/python --editable .
	touch $@

# Old releases of gym each get a folder, as one environment cannot hold them all.
$(VENV)/.test-tools: $(VENV)/.build-tools requirements/test.txt requirements/envs.txt
	$(PIP) -r requirements/test.txt -r requirements/envs.txt
	set -e; for version in $(OLD_GYMS); do \
	  $(PIP) --no-deps --upgrade --target $(VENV)/old/gym-$$version gym==$$version gym-notices; \
	done
	touch $@
