# Needs only Python 3.10+ (3.11 to 3.13 for the tests), make and a C++20 compiler. Everything else goes into $(VENV).
PYTHON ?= python3
VENV ?= .venv
ENV ?= HalfCheetah-v5
# Many tests wait on processes, so pytest gets more workers than a small machine has CPUs.
TEST_WORKERS ?= 3
# The files of tests/ that `make quick` runs, less their slow tests.
TESTS ?= adapt bad_input conformance_corners docs layers make_vec native vec_env vector_env
# For `make wheels` and `make bundle`: see docs/install.md.
WHEELHOUSE ?= wheelhouse
PYTHONS ?=
GLIBC ?= 2.17
EXTRAS ?=
ALSO ?=

export PATH := $(abspath $(VENV))/bin:$(PATH)
PY := $(abspath $(VENV))/bin/python
# Most of what is installed is never imported. The rest is compiled once, when it first is.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile
PIP := $(PY) $(INSTALL)
CPP_FILES := $(wildcard cpp/*/*.?pp cpp/*/*/*.?pp)
CMAKE := cmake -S . -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None
# Under `make -j`, compilers give way to tests, some of which have deadlines.
# Ninja cannot use make's job server, and would say so.
BUILD := MAKEFLAGS= nice cmake --build
FIND_PYTHON := -DPython_EXECUTABLE=$(PY) -Dpybind11_DIR=$$($(PY) -m pybind11 --cmakedir)
OLD_GYMS := 0.23.1 0.26.2
PYTEST := $(PY) -m pytest --numprocesses=$(TEST_WORKERS) --dist=loadfile --no-loadscope-reorder
# These fork often, which costs far more once other files have imported torch. So they run apart.
FORKING := lifetime restarts failures starting pool run_episodes vector_env derived_seeds aio \
  aio_model outside_state fault_injection placement
FORKING_FILES := $(wildcard $(FORKING:%=tests/*/test_%.py))

# What only packaging needs is kept apart, and installed when first used.
TOOLS := $(abspath $(VENV))/packaging
WHEEL_PY := $(TOOLS)/python/bin/python
# Few systems have the newest Python, so the shipping tests bring their own.
export PATH := $(PATH):$(TOOLS)/python3.14/bin
MACHINE := $(shell uname -m)
# The kernels' speed depends on the compiler: run `make benchmark-wheel` after changing it.
GCC_x86_64 := gxx_impl_linux-64=12.4 sysroot_linux-64=2.17
GCC_aarch64 := gxx_impl_linux-aarch64=14.3 sysroot_linux-aarch64=2.17
# So that a requirement such as numpy<2 reaches the script as text.
quoted = '$(subst ','\'',$(value $(1)))'
compiler = $(TOOLS)/gcc-$(1)/bin/$(1)-conda-linux-gnu-g++
AARCH64_ROOT := $(TOOLS)/gcc-aarch64/aarch64-conda-linux-gnu/sysroot
BUILD_WHEELS := $(WHEEL_PY) scripts/wheels.py --compiler $(call compiler,$(MACHINE))
WHEEL_TOOLS := $(TOOLS)/.python $(TOOLS)/.gcc-$(MACHINE)

CPP_BUILDS := test-cpp-thread test-cpp-address test-cpp-portable test-cpp-aarch64
SWITCHES_thread := -DFASTENV_SANITIZE=thread
SWITCHES_address := -DFASTENV_SANITIZE=address,undefined
SWITCHES_portable := -DFASTENV_PORTABLE=ON
SWITCHES_aarch64 := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=$(call compiler,aarch64) -DCMAKE_CXX_FLAGS=-O1 \
  -DCMAKE_EXE_LINKER_FLAGS="-static-libstdc++ -static-libgcc" \
  -DCMAKE_CROSSCOMPILING_EMULATOR="qemu-aarch64-static;-L;$(AARCH64_ROOT)"

.PHONY: bench test quick test-python test-cpp $(CPP_BUILDS) test-bridge test-shipping test-wheels \
  wheels-to-test lint format benchmarks benchmark-wheel wheels bundle install test-tools \
  shipping-tools test-trainers test-oldest clean

# The race goes ahead without EnvPool where it has no wheel.
bench: install
	$(PIP) "gymnasium[mujoco]"
	-$(PIP) --only-binary=envpool envpool
	fastenv bench $(ENV) --num-envs 16

test: test-python test-cpp test-bridge

test-python: $(VENV)/.test-tools install
	scripts/need.sh ip iproute2
	$(PYTEST) $(FORKING_FILES); first=$$?; $(PYTEST) $(FORKING_FILES:%=--ignore=%) && exit $$first

# In a network namespace, so that neither Ray nor any trainer can reach another host.
test-trainers: $(VENV)/trainers/.installed $(VENV)/rllib/.installed
	scripts/need.sh ip iproute2
	FASTENV_VENVS=$(abspath $(VENV)) OMP_NUM_THREADS=1 $(VENV)/trainers/bin/python \
	  tests/support/ray_harness.py -m pytest tests/trainers

quick: $(VENV)/.test-tools install
	$(PY) -m pytest --numprocesses=2 --dist=loadfile -m "not slow" $(TESTS:%=tests/*/test_%.py)

test-oldest: $(VENV)/.test-tools install
	scripts/need.sh ip iproute2
	$(PY) -m pytest tests/project/on_old_releases.py

benchmarks: $(VENV)/.test-tools install
	$(PIP) -r requirements/benchmarks.txt
	$(PY) -m pytest benchmarks --ignore=benchmarks/test_wheel.py

benchmark-wheel: $(VENV)/.test-tools install $(WHEEL_TOOLS)
	rm -rf build/benchmarked
	$(BUILD_WHEELS) --folder build/benchmarked $$($(PY) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
	$(PY) -m pytest benchmarks/test_wheel.py

wheels: $(WHEEL_TOOLS)
	$(BUILD_WHEELS) --folder $(call quoted,WHEELHOUSE) $(PYTHONS)

bundle: $(WHEEL_TOOLS)
	$(if $(PYTHONS),,$(error give the nodes' version of Python, as in: make bundle PYTHONS=3.11))
	$(BUILD_WHEELS) --folder $(call quoted,WHEELHOUSE) $(PYTHONS)
	$(WHEEL_PY) scripts/bundle.py --folder $(call quoted,WHEELHOUSE) --glibc $(call quoted,GLIBC) \
	  --extras $(call quoted,EXTRAS) --also $(call quoted,ALSO) $(PYTHONS)

test-shipping: test-wheels test-cpp-aarch64

test-wheels: wheels-to-test shipping-tools $(VENV)/.test-tools install
	FASTENV_TOOLS=$(TOOLS) $(PY) -m pytest tests/project/shipping

wheels-to-test: $(WHEEL_TOOLS) $(TOOLS)/.python3.14
	rm -rf build/wheelhouse
	nice $(BUILD_WHEELS) --folder build/wheelhouse 3.10 3.14

test-cpp: test-cpp-thread test-cpp-address test-cpp-portable

test-cpp-aarch64: shipping-tools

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
	  $(PY) tests/support/run_sanitized.py build/sanitized

lint: $(VENV)/.test-tools install
	ruff check .
	ruff format --check .
	nice mypy
	lint-imports --no-cache --no-logo
	clang-format --dry-run --Werror $(CPP_FILES)
	$(CMAKE) -B build/tidy -DFASTENV_TESTS=ON -DCMAKE_UNITY_BUILD=OFF $(FIND_PYTHON)
	nice $(PY) scripts/tidy.py build/tidy

format: $(VENV)/.test-tools
	ruff check --fix-only .
	ruff format .
	clang-format -i $(CPP_FILES)

install: $(VENV)/.installed

test-tools: $(VENV)/.test-tools

shipping-tools: $(TOOLS)/.checkers $(TOOLS)/.gcc-aarch64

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

# Old releases each get a folder, as one environment cannot hold them all.
$(VENV)/.test-tools: $(VENV)/.build-tools requirements/test.txt requirements/envs.txt \
  requirements/oldest.txt
	$(PIP) -r requirements/test.txt -r requirements/envs.txt
	set -e; for version in $(OLD_GYMS); do \
	  $(PIP) --no-deps --upgrade --target $(VENV)/old/gym-$$version gym==$$version gym-notices; \
	done
	rm -rf $(VENV)/old/oldest
	$(PIP) --no-deps --target $(VENV)/old/oldest -r requirements/oldest.txt
	touch $@

# These see the packages of $(VENV), and hold only what they add or need in another version.
$(VENV)/%/.installed: requirements/%.txt $(VENV)/.test-tools | install
	$(PY) -m venv --clear --without-pip $(@D)
	$(PY) -c 'import site; print("import site; site.addsitedir(%r)" % site.getsitepackages()[0])' \
	  > $$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/tests.pth
	$(@D)/bin/python $(INSTALL) --no-warn-conflicts -r $<
	touch $@

$(TOOLS)/.python: requirements/wheels.txt
	$(PYTHON) -m venv $(TOOLS)/python
	$(WHEEL_PY) $(INSTALL) -r $<
	touch $@

# The second name rules out the free-threaded build.
$(TOOLS)/.python3.14:
	scripts/conda_forge.sh $(TOOLS)/python3.14 python=3.14 'python_abi=3.14=*_cp314'
	touch $@

# Without its specs file, the compiler does not write its own folder into what it links.
$(TOOLS)/.gcc-%:
	$(if $(GCC_$*),,$(error wheels are built on Linux x86-64 or aarch64; here, run: pip install .))
	scripts/conda_forge.sh $(TOOLS)/gcc-$* ccache $(GCC_$*)
	rm -f $(TOOLS)/gcc-$*/lib/gcc/*/*/specs
	touch $@

# The other builds of qemu-user abort when a forked child starts a thread, as one C++ test does.
$(TOOLS)/.checkers:
	scripts/need.sh qemu-aarch64-static qemu-user-static
	scripts/conda_forge.sh $(TOOLS)/checkers actionlint shellcheck
	touch $@
