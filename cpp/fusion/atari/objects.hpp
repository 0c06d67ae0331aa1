// Short forms of the Python operations that the compiled steps make on every frame.
#pragma once

#include <array>

#include "bridge/python.hpp"

namespace fastenv::atari {

inline py::object attribute(py::handle object, py::handle name) {
  return owned(surviving_exit([&] { return PyObject_GetAttr(object.ptr(), name.ptr()); }));
}

inline bool is_true(py::handle value) {
  return value.ptr() != Py_False && checked(PyObject_IsTrue(value.ptr())) != 0;
}

inline bool are_equal(py::handle one, py::handle other) {
  return checked(PyObject_RichCompareBool(one.ptr(), other.ptr(), Py_EQ)) != 0;
}

template <typename... Arguments>
py::object invoke(py::handle object, py::handle method, const Arguments&... arguments) {
  const std::array all = {object.ptr(), arguments.ptr()...};
  return owned(surviving_exit(
      [&] { return PyObject_VectorcallMethod(method.ptr(), all.data(), all.size(), nullptr); }));
}

template <typename... Arguments>
py::object call_function(py::handle function, const Arguments&... arguments) {
  // The callee may use the slot before the arguments, which saves a bound method a copy.
  std::array<PyObject*, sizeof...(arguments) + 1> all = {nullptr, arguments.ptr()...};
  return owned(PyObject_Vectorcall(function.ptr(), all.data() + 1,
                                   sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr));
}

// The value of an int, not of a subclass, that is positive and fits. Otherwise zero.
inline long positive_int(py::handle value) {
  int overflow = 0;
  return PyLong_CheckExact(value.ptr())
             ? std::max(PyLong_AsLongAndOverflow(value.ptr(), &overflow), 0L)
             : 0;
}

// `object.name += amount`
inline void increase(py::handle object, py::handle name, py::handle amount) {
  py::object value = attribute(object, name);
  py::setattr(object, name, value += amount);
}

struct StepResult {
  py::object observation;
  py::object reward;
  py::object terminated;
  py::object truncated;
  py::object info;

  static StepResult unpack(const py::tuple& items) {
    if (items.size() != 5) {
      PyErr_Format(PyExc_ValueError, "step() returned %zu values, not 5", items.size());
      throw_python_error();
    }
    return {.observation = items[0],
            .reward = items[1],
            .terminated = items[2],
            .truncated = items[3],
            .info = items[4]};
  }

  [[nodiscard]] py::object pack() const {
    return owned(PyTuple_Pack(5, observation.ptr(), reward.ptr(), terminated.ptr(), truncated.ptr(),
                              info.ptr()));
  }

  [[nodiscard]] bool has_ended() const { return is_true(terminated) || is_true(truncated); }
};

}  // namespace fastenv::atari
