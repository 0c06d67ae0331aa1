// C++ objects that Python calls on every step, without the cost of pybind11's dispatch.
#pragma once

#include <utility>

#include "bridge/python.hpp"

namespace fastenv::fusion {

class Callable {
 public:
  Callable() = default;
  Callable(const Callable&) = delete;
  Callable& operator=(const Callable&) = delete;
  virtual ~Callable() = default;

  // `arguments` is a tuple. `keywords` is a dict or null.
  virtual py::object call(py::handle arguments, py::handle keywords) = 0;
};

inline py::object call_python(py::handle function, py::handle arguments, py::handle keywords = {}) {
  return owned(surviving_exit(
      [&] { return PyObject_Call(function.ptr(), arguments.ptr(), keywords.ptr()); }));
}

// Any Python callable. One that is a Callable is called directly.
class Function {
 public:
  explicit Function(py::object object)
      : object_(std::move(object)),
        compiled_(py::isinstance<Callable>(object_) ? object_.cast<Callable*>() : nullptr) {}

  py::object operator()(py::handle arguments, py::handle keywords) const {
    return compiled_ != nullptr ? compiled_->call(arguments, keywords)
                                : call_python(object_, arguments, keywords);
  }

 private:
  py::object object_;
  Callable* compiled_;
};

inline py::object dict_of(py::handle object) {
  return owned(PyObject_GenericGetDict(object.ptr(), nullptr));
}

// A borrowed reference, or null. The name must be a str.
inline PyObject* find_item(py::handle dict, py::handle name) {
  PyObject* item = PyDict_GetItemWithError(dict.ptr(), name.ptr());
  if (item == nullptr && PyErr_Occurred() != nullptr) {
    throw_python_error();
  }
  return item;
}

}  // namespace fastenv::fusion
