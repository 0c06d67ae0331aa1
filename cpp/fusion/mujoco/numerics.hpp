// NumPy's array operations, with the same bits and without its overhead. Values that could raise a
// floating-point warning (infinite, NaN, huge or tiny) are handed to NumPy itself.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "bridge/python.hpp"
#include "fusion/mujoco/number.hpp"

namespace fastenv::fusion::mujoco {

using Values = std::span<const double>;
using Point = std::array<double, 2>;

struct Range {
  double low;
  double high;

  [[nodiscard]] bool surrounds(double value) const { return low < value && value < high; }
};

// Whether squares, products, quotients and sums of these can neither overflow nor underflow.
bool are_moderate(Values values);
bool are_finite(Values values);

// Whether it is contiguous, aligned and in native byte order, with these other flags too.
inline bool is_dense(py::handle array, int flags = 0) {
  return PyArray_CHKFLAGS(as_array(array), NPY_ARRAY_CARRAY_RO) != 0 &&
         PyArray_CHKFLAGS(as_array(array), flags) != 0 && PyArray_ISNOTSWAPPED(as_array(array));
}

// The values of a plain, contiguous, one-dimensional array of this type.
template <typename Value>
std::optional<std::span<const Value>> values_of(py::handle array) {
  constexpr int kType = sizeof(Value) == sizeof(double) ? NPY_DOUBLE : NPY_FLOAT;
  if (!PyArray_CheckExact(array.ptr()) || PyArray_NDIM(as_array(array)) != 1 ||
      PyArray_TYPE(as_array(array)) != kType || !is_dense(array)) {
    return std::nullopt;
  }
  return std::span(reinterpret_cast<const Value*>(data_of(array)),
                   static_cast<std::size_t>(PyArray_DIM(as_array(array), 0)));
}

py::object array_of(Values values);

// `target[:] = array`, for a float64 target of the same length.
void assign(py::handle target, py::handle array);

// np.sum(np.square(x)), in the array's own type.
Number sum_of_squares(Values values);
Number sum_of_squares(py::handle array);

// np.linalg.norm(x)
Number norm(Values values);

// left - right, into `result`.
void subtract(Values left, Values right, std::span<double> result);

// (after - before) / seconds
Point velocity_between(Point before, Point after, double seconds);

// The x and y of the centre of these masses, which have three coordinates each. Nothing if the
// values are not moderate.
std::optional<Point> centre_of_mass(Values masses, Values positions);

// np.clip, in place.
void clip(std::span<double> values, Range range);

// A NumPy function of one array, such as "sin", in place.
void apply(py::handle name, std::span<double> values);

// np.bool_(flag) * number
Number times_numpy_bool(bool flag, const Number& number);

}  // namespace fastenv::fusion::mujoco
