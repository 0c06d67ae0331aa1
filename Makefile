# Needs only Python 3.10+, make and a C++20 compiler. Everything else goes into $(VENV).
PYTHON ?= python3
VENV ?= .venv
ENV ?= CartPole-v1

export PATH := $(abspath $(VENV))/bin:$(PATH)
PY := $(abspath $(VENV))/bin/python
PIP := $(PY) -m pip install --quiet --disable-pip-version-check
CPP_FILES := $(wildcard cpp/*/*.cpp cpp/*/*.hpp)
CMAKE := cmake -S . -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Debug
FIND_PYTHON := -DPython_EXECUTABLE=$(PY) -Dpybind11_DIR=$$($(PY) -m pybind11 --cmakedir)
OLD_GYMS := 0.23.1 0.26.2

.PHONY: bench test quick test-cpp test-bridge lint format benchmarks install clean

bench: install
	fastenv bench $(ENV) --num-envs 64

test: test-cpp test-bridge install $(VENV)/.test-tools
	$(PY) -m pytest

quick: install $(VENV)/.test-tools
	$(PY) -m pytest -m "not slow"

benchmarks: install $(VENV)/.test-tools
	$(PIP) -r requirements/benchmarks.txt
	$(PY) -m pytest benchmarks

# Each build is a name and its switch. The last takes the plain POSIX path.
test-cpp: $(VENV)/.build-tools
	set -e; for build in thread:SANITIZE=thread address:SANITIZE=address,undefined portable:PORTABLE=ON; do \
	  folder=build/cpp-$${build%%:*}; \
	  $(CMAKE) -B $$folder -DFASTENV_BRIDGE=OFF -DFASTENV_TESTS=ON -DFASTENV_$${build#*:}; \
	  cmake --build $$folder; \
	  ctest --test-dir $$folder --output-on-failure; \
	done

# The whole module under AddressSanitizer, on the plain POSIX path.
test-bridge: install $(VENV)/.test-tools
	$(CMAKE) -B build/sanitized -DFASTENV_SANITIZE=address -DFASTENV_PORTABLE=ON $(FIND_PYTHON)
	cmake --build build/sanitized
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
	  $(PY) tests/run_sanitized.py build/sanitized

lint: install $(VENV)/.test-tools
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(CPP_FILES)
	$(CMAKE) -B build/tidy -DFASTENV_TESTS=ON $(FIND_PYTHON)
	printf '%s\n' $(filter %.cpp,$(CPP_FILES)) | \
	  xargs -n 1 -P $$(getconf _NPROCESSORS_ONLN) clang-tidy -p build/tidy --quiet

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

$(VENV)/.installed: $(VENV)/.build-tools pyproject.toml CMakeLists.txt $(CPP_FILES)
	$(PIP) --no-build-isolation --config-settings=build-dir=build/python --editable .
	touch $@

# Old releases of gym each get a folder, as one environment cannot hold them all.
$(VENV)/.test-tools: $(VENV)/.build-tools requirements/test.txt requirements/envs.txt
	$(PIP) -r requirements/test.txt -r requirements/envs.txt
	set -e; for version in $(OLD_GYMS); do \
	  $(PIP) --no-deps --upgrade --target $(VENV)/old/gym-$$version gym==$$version gym-notices; \
	done
	touch $@
