#pragma once

#include "bridge/python.hpp"

namespace fastenv::fusion {

void bind_atari(py::module_& module);
void bind_guard(py::module_& module);
void bind_shortcuts(py::module_& module);
void bind_thin_wrappers(py::module_& module);
void bind_mujoco(py::module_& module);

}  // namespace fastenv::fusion
