#pragma once

#include "bridge/python.hpp"

namespace fastenv {

void bind_shards(py::module_& module);
void bind_native(py::module_& module);
void bind_driver(py::module_& module);
// In cpp/fusion. It fills the module that Python knows as fastenv._fusion.compiled.
void bind_fusion(py::module_ module);

}  // namespace fastenv
