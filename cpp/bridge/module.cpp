#define FASTENV_IMPORTS_NUMPY
#include "bridge/python.hpp"

#include "bridge/bindings.hpp"

PYBIND11_MODULE(_core, module) {
  fastenv::checked(PyArray_ImportNumPyAPI());
  module.doc() = "fastenv's C++ core. Private: any release may change it.";
  fastenv::bind_shards(module);
  fastenv::bind_native(module);
  fastenv::bind_driver(module);
  fastenv::bind_fusion(module.def_submodule("fusion"));
}
