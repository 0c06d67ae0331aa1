// Python's and NumPy's C interfaces, and small helpers over them.
// Everything in the bridge needs the GIL unless it says otherwise.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL fastenv_numpy_api
#ifndef FASTENV_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>

namespace fastenv {

namespace py = pybind11;

using Shape = std::span<const npy_intp>;

// Out of line, so that its callers are small enough to inline.
[[noreturn, gnu::noinline]] inline void throw_python_error() { throw py::error_already_set(); }

// Takes over a new reference from the C interface, or throws the error that it set.
inline py::object owned(PyObject* object) {
  if (object == nullptr) {
    throw_python_error();
  }
  return py::reinterpret_steal<py::object>(object);
}

inline int checked(int status) {
  if (status < 0) {
    throw py::error_already_set();
  }
  return status;
}

inline py::object interned(const char* text) { return owned(PyUnicode_InternFromString(text)); }

inline void set_item(py::handle dict, py::handle key, py::handle value) {
  checked(PyDict_SetItem(dict.ptr(), key.ptr(), value.ptr()));
}

inline std::span<const std::byte> bytes_of(const py::bytes& data) {
  return std::as_bytes(std::span(std::string_view(data)));
}

inline py::bytes copied_bytes(std::span<const std::byte> data) {
  return {reinterpret_cast<const char*>(data.data()), data.size()};
}

inline PyArrayObject* as_array(py::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

inline std::byte* data_of(py::handle array) {
  return static_cast<std::byte*>(PyArray_DATA(as_array(array)));
}

inline Shape shape_of(py::handle array) {
  return {PyArray_DIMS(as_array(array)), static_cast<std::size_t>(PyArray_NDIM(as_array(array)))};
}

// With a predicate, which keeps so short a comparison from becoming a call to memcmp.
inline bool same_shape(Shape left, Shape right) {
  return std::ranges::equal(left, right, [](npy_intp one, npy_intp other) { return one == other; });
}

inline py::object new_array(int type, Shape shape) {
  return owned(PyArray_SimpleNew(static_cast<int>(shape.size()), shape.data(), type));
}

inline py::object copied_array(int type, Shape shape, const void* data) {
  py::object array = new_array(type, shape);
  const auto bytes = static_cast<std::size_t>(PyArray_NBYTES(as_array(array)));
  if (bytes != 0) {
    std::memcpy(data_of(array), data, bytes);
  }
  return array;
}

template <typename Values>
py::object copied_vector(int type, const Values& values) {
  const auto length = static_cast<npy_intp>(values.size());
  return copied_array(type, {&length, 1}, values.data());
}

inline py::object zeroed_array(int type, Shape shape) {
  py::object array = new_array(type, shape);
  std::memset(data_of(array), 0, static_cast<std::size_t>(PyArray_NBYTES(as_array(array))));
  return array;
}

// Runs a C call that may wait for the GIL. At exit Python ends a daemon thread there by unwinding
// it, which would run our destructors with no GIL; such a thread stops here instead.
template <typename Call>
auto surviving_exit(const Call& call) {
  struct Trap {
    bool is_set = true;
    ~Trap() {
      while (is_set) {
        pause();
      }
    }
  } trap;
  auto result = call();
  trap.is_set = false;
  return result;
}

// Runs `wait`, which returns a value and must not touch Python, with the GIL released.
template <typename Wait>
auto without_gil(const Wait& wait) {
  PyThreadState* thread = PyEval_SaveThread();
  const auto take_gil = [thread] {
    surviving_exit([thread] {
      PyEval_RestoreThread(thread);
      return true;
    });
  };
  try {
    auto result = wait();
    take_gil();
    return result;
  } catch (const std::exception&) {
    take_gil();
    throw;
  }
}

}  // namespace fastenv
