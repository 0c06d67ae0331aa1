cmake_minimum_required(VERSION 3.21)

# Before project(), which would fail first, and less clearly, where there is no compiler.
set(system "${CMAKE_SYSTEM_NAME}")
if(NOT system)
  set(system "${CMAKE_HOST_SYSTEM_NAME}")
endif()
if(NOT system MATCHES "^(Linux|Darwin)$")
  message(FATAL_ERROR "fastenv does not support ${system}: it needs Linux or macOS. "
    "On Windows, install it inside WSL 2.")
endif()

project(fastenv LANGUAGES CXX)

if(NOT CMAKE_SIZEOF_VOID_P EQUAL 8 OR CMAKE_CXX_BYTE_ORDER STREQUAL "BIG_ENDIAN")
  message(FATAL_ERROR "fastenv does not support this processor: "
    "it needs a 64-bit, little-endian one, such as x86-64 or aarch64.")
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "fastenv does not support GCC ${CMAKE_CXX_COMPILER_VERSION}: set CXX to "
    "GCC 11 or later, or install a wheel that `make wheels` built. See docs/install.md.")
endif()

option(FASTENV_PORTABLE "Use plain POSIX in place of what is particular to Linux" OFF)
option(FASTENV_BRIDGE "Build the Python module" ON)
option(FASTENV_TESTS "Build the C++ tests" OFF)
option(FASTENV_SELF_CONTAINED "Link libstdc++ into the module, for manylinux wheels" OFF)
option(CMAKE_UNITY_BUILD "Compile each folder as one file, so that pybind11 is parsed once" ON)
set(FASTENV_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF) # pybind11 would turn it on, but one file needs none.

add_compile_options(-Wall -Wextra -Wshadow)
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-Wno-subobject-linkage) # It takes an included source for a header.
endif()
if(FASTENV_SANITIZE)
  add_compile_options(-fsanitize=${FASTENV_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${FASTENV_SANITIZE})
endif()

find_package(Threads REQUIRED)
file(GLOB core_sources CONFIGURE_DEPENDS cpp/ipc/*.cpp cpp/batch/*.cpp)
add_library(fastenv_core STATIC ${core_sources})
target_include_directories(fastenv_core PUBLIC cpp)
target_link_libraries(fastenv_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
if(FASTENV_PORTABLE)
  target_compile_definitions(fastenv_core PUBLIC FASTENV_PORTABLE)
endif()

# A fused multiply-add would make results depend on the instruction set. Traps, which nothing
# enables, would keep the compiler from vectorising a choice between two values.
file(GLOB kernel_sources CONFIGURE_DEPENDS cpp/kernels/*.cpp)
add_library(fastenv_kernels STATIC ${kernel_sources})
target_compile_options(fastenv_kernels PRIVATE -ffp-contract=off -fno-trapping-math)
target_link_libraries(fastenv_kernels PUBLIC fastenv_core)

if(FASTENV_BRIDGE)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
  find_package(pybind11 3 CONFIG REQUIRED)
  file(GLOB_RECURSE bridge_sources CONFIGURE_DEPENDS cpp/bridge/*.cpp)
  pybind11_add_module(_core ${bridge_sources})
  # A target of its own, so that it and the bridge are compiled apart.
  file(GLOB_RECURSE fusion_sources CONFIGURE_DEPENDS cpp/fusion/*.cpp)
  add_library(fastenv_fusion STATIC ${fusion_sources})
  target_include_directories(fastenv_fusion PRIVATE cpp)
  target_compile_options(fastenv_fusion PRIVATE -ffp-contract=off)
  target_link_libraries(fastenv_fusion PRIVATE pybind11::module Python::NumPy)
  target_link_libraries(_core PRIVATE fastenv_kernels fastenv_fusion Python::NumPy)
  # In one file, the first source decides whether NumPy's table of functions is defined.
  set_target_properties(_core PROPERTIES
    UNITY_BUILD_CODE_BEFORE_INCLUDE "#define FASTENV_IMPORTS_NUMPY")
  if(FASTENV_SELF_CONTAINED)
    # This copy of libstdc++ must not meet another module's: no symbol of it is exported, and the
    # name keeps pybind11 from sharing its registry of types and exceptions.
    target_compile_definitions(fastenv_fusion PUBLIC PYBIND11_COMPILER_TYPE="_fastenv")
    file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__core; local: *; };")
    target_link_options(_core PRIVATE
      -static-libstdc++ LINKER:--gc-sections LINKER:--version-script=${CMAKE_BINARY_DIR}/exports.map)
  endif()
  install(TARGETS _core DESTINATION fastenv)
endif()

if(FASTENV_TESTS)
  enable_testing()
  add_subdirectory(cpp/tests)
endif()
