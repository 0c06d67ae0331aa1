// Scalars whose arithmetic is Python's and NumPy's own. So the value, the type and any warning are
// right for every type of weight, and under the promotion rules of every NumPy.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

#include "bridge/python.hpp"

namespace fastenv::fusion::mujoco {

struct Number {
  py::object object;
};

inline Number numpy_float(double value) {
  py::object scalar = owned(PyArrayScalar_New(Double));
  PyArrayScalar_ASSIGN(scalar.ptr(), Double, value);
  return {std::move(scalar)};
}

inline Number numpy_float(float value) {
  py::object scalar = owned(PyArrayScalar_New(Float));
  PyArrayScalar_ASSIGN(scalar.ptr(), Float, value);
  return {std::move(scalar)};
}

inline Number python_float(double value) { return {owned(PyFloat_FromDouble(value))}; }
inline Number python_int(long value) { return {owned(PyLong_FromLong(value))}; }

inline Number operator+(const Number& left, const Number& right) {
  return {owned(PyNumber_Add(left.object.ptr(), right.object.ptr()))};
}

inline Number operator-(const Number& left, const Number& right) {
  return {owned(PyNumber_Subtract(left.object.ptr(), right.object.ptr()))};
}

inline Number operator*(const Number& left, const Number& right) {
  return {owned(PyNumber_Multiply(left.object.ptr(), right.object.ptr()))};
}

inline Number operator/(const Number& left, const Number& right) {
  return {owned(PyNumber_TrueDivide(left.object.ptr(), right.object.ptr()))};
}

inline Number operator-(const Number& number) {
  return {owned(PyNumber_Negative(number.object.ptr()))};
}

inline Number squared(const Number& number) {
  return {owned(PyNumber_Power(number.object.ptr(), python_int(2).object.ptr(), Py_None))};
}

template <std::size_t Size>
struct Text {
  // NOLINTNEXTLINE(misc-explicit-constructor): a literal operator needs the conversion.
  constexpr Text(const char (&text)[Size]) { std::copy_n(text, Size, characters.data()); }
  std::array<char, Size> characters{};
};

// "x"_name is an interned str that is made once.
template <Text Name>
py::handle operator""_name() {
  static const py::handle name = interned(Name.characters.data()).release();
  return name;
}

}  // namespace fastenv::fusion::mujoco
