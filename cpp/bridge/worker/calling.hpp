// Calling envs, and looking at what they return.
#pragma once

#include <array>
#include <cstdint>

#include "bridge/python.hpp"

namespace fastenv {

inline py::object call_method(py::handle name, py::handle object, py::handle argument = {}) {
  const std::array<PyObject*, 2> arguments = {object.ptr(), argument.ptr()};
  return owned(surviving_exit([&] {
    return PyObject_VectorcallMethod(name.ptr(), arguments.data(), argument ? 2 : 1, nullptr);
  }));
}

inline py::object call_function(py::handle function, py::handle arguments,
                                py::handle keywords = {}) {
  return owned(surviving_exit(
      [&] { return PyObject_Call(function.ptr(), arguments.ptr(), keywords.ptr()); }));
}

// Whether this is a tuple of `size` items that ends in an info.
inline bool is_result(py::handle result, Py_ssize_t size) {
  return PyTuple_Check(result.ptr()) && PyTuple_GET_SIZE(result.ptr()) == size &&
         PyDict_Check(PyTuple_GET_ITEM(result.ptr(), size - 1));
}

inline py::handle item(py::handle tuple, Py_ssize_t index) {
  return PyTuple_GET_ITEM(tuple.ptr(), index);
}

inline py::object at(py::handle sequence, std::uint32_t index) { return sequence[py::int_(index)]; }

}  // namespace fastenv
