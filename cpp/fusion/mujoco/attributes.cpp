#include "fusion/mujoco/attributes.hpp"

#include <cmath>
#include <optional>

namespace fastenv::fusion::mujoco {
namespace {

std::optional<double> exact_double(py::handle value) {
  PyObject* object = value.ptr();
  if (PyFloat_CheckExact(object) || Py_IS_TYPE(object, &PyDoubleArrType_Type)) {
    return PyFloat_AS_DOUBLE(object);
  }
  if (Py_IS_TYPE(object, &PyFloatArrType_Type)) {
    return PyArrayScalar_VAL(object, Float);
  }
  if (PyLong_CheckExact(object) || Py_IS_TYPE(object, &PyLongArrType_Type)) {
    constexpr long long kLargest = 1ULL << 53U;
    int has_overflowed = 0;
    const long long whole = PyLong_AsLongLongAndOverflow(object, &has_overflowed);
    if (has_overflowed == 0 && -kLargest < whole && whole < kLargest) {
      return static_cast<double>(whole);
    }
  }
  return std::nullopt;
}

}  // namespace

void Attributes::decline(py::handle name, const char* expected) {
  throw Declined("its " + name.cast<std::string>() + " is not " + expected);
}

py::object Attributes::any(py::handle name) const {
  py::object value = py::getattr(env_, name, py::handle());
  if (!value) {
    decline(name, "set");
  }
  return value;
}

bool Attributes::flag(py::handle name) const {
  const py::object value = any(name);
  if (!PyBool_Check(value.ptr())) {
    decline(name, "True or False");
  }
  return value.ptr() == Py_True;
}

Number Attributes::number(py::handle name) const {
  py::object value = any(name);
  PyObject* object = value.ptr();
  if (!PyFloat_CheckExact(object) && !PyLong_CheckExact(object) && !PyBool_Check(object) &&
      (PyArray_CheckAnyScalarExact(object) == 0 ||
       !(PyArray_IsScalar(object, Floating) || PyArray_IsScalar(object, Integer)))) {
    decline(name, "a plain number");
  }
  return {std::move(value)};
}

double Attributes::real(py::handle name) const {
  const std::optional<double> value = exact_double(any(name));
  if (!value || !are_moderate({&*value, 1})) {
    decline(name, "a plain number of moderate size");
  }
  return *value;
}

Range Attributes::range(py::handle name) const {
  py::object pair = any(name);
  if (PyArray_CheckExact(pair.ptr()) && PyArray_NDIM(as_array(pair)) == 1) {
    pair = py::tuple(pair);
  }
  if ((PyTuple_CheckExact(pair.ptr()) || PyList_CheckExact(pair.ptr())) &&
      PySequence_Fast_GET_SIZE(pair.ptr()) == 2) {
    const std::optional<double> low = exact_double(PySequence_Fast_GET_ITEM(pair.ptr(), 0));
    const std::optional<double> high = exact_double(PySequence_Fast_GET_ITEM(pair.ptr(), 1));
    if (low && high) {
      return {.low = *low, .high = *high};
    }
  }
  decline(name, "a pair of plain numbers");
}

py::object Attributes::vector(py::handle name, std::size_t size) const {
  py::object array = any(name);
  const std::optional<Values> values = values_of<double>(array);
  if (!values || values->size() != size || !are_moderate(*values)) {
    decline(name, "a float64 array that fits the model");
  }
  return array;
}

}  // namespace fastenv::fusion::mujoco
