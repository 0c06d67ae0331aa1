#include "fusion/mujoco/numerics.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

namespace fastenv::fusion::mujoco {
namespace {

// Above this NumPy may sum in buffered pieces.
constexpr std::size_t kLongestSum = 4096;

py::object numpy(py::handle name) { return py::module_::import("numpy").attr(name); }

template <typename Value>
bool are_within(std::span<const Value> values, Value limit) {
  const Value least = 1 / limit;
  unsigned outliers = 0;
  for (const Value value : values) {
    const Value size = std::abs(value);
    // Without branches, so that it is vectorised.
    outliers |= static_cast<unsigned>(!(size < limit)) |
                (static_cast<unsigned>(size < least) & static_cast<unsigned>(size != 0));
  }
  return outliers == 0;
}

bool are_moderate(std::span<const float> values) { return are_within(values, 1e15F); }

// NumPy's order of summation: halves down to blocks of 128, each with eight running sums.
template <typename Value, typename Term>
Value pairwise_sum(std::span<const Value> values, const Term& term) {
  constexpr std::size_t kSums = 8;
  constexpr std::size_t kBlock = 128;
  if (values.size() > kBlock) {
    const std::size_t half = values.size() / 2 / kSums * kSums;
    return pairwise_sum(values.first(half), term) + pairwise_sum(values.subspan(half), term);
  }
  const std::size_t whole = values.size() / kSums * kSums;
  std::array<Value, kSums> sums{};
  for (std::size_t start = 0; start < whole; start += kSums) {
    for (std::size_t index = 0; index < kSums; ++index) {
      sums[index] += term(values[start + index]);
    }
  }
  Value total =
      ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
  for (const Value value : values.subspan(whole)) {
    total += term(value);
  }
  return total;
}

template <typename Value>
Number quick_sum_of_squares(std::span<const Value> values) {
  return numpy_float(pairwise_sum(values, [](Value value) { return value * value; }));
}

Number numpy_sum_of_squares(py::handle array) {
  return {numpy("sum"_name)(numpy("square"_name)(array))};
}

void copy_from(const py::object& array, std::span<double> target) {
  const std::optional<Values> values = values_of<double>(array);
  if (!values || values->size() != target.size()) {
    throw std::logic_error("NumPy returned an array of an unexpected type or shape");
  }
  std::ranges::copy(*values, target.begin());
}

}  // namespace

bool are_moderate(Values values) { return are_within(values, 1e70); }

bool are_finite(Values values) {
  return std::ranges::all_of(values, [](double value) { return std::isfinite(value); });
}

py::object array_of(Values values) { return copied_vector(NPY_DOUBLE, values); }

void assign(py::handle target, py::handle array) {
  if (const auto values = values_of<float>(array); values && are_moderate(*values)) {
    std::ranges::copy(*values, reinterpret_cast<double*>(data_of(target)));
  } else {
    checked(PyArray_CopyInto(as_array(target), as_array(array)));
  }
}

Number sum_of_squares(Values values) {
  return values.size() <= kLongestSum && are_moderate(values)
             ? quick_sum_of_squares(values)
             : numpy_sum_of_squares(array_of(values));
}

Number sum_of_squares(py::handle array) {
  if (const auto values = values_of<double>(array)) {
    return sum_of_squares(*values);
  }
  const auto values = values_of<float>(array);
  return values && values->size() <= kLongestSum && are_moderate(*values)
             ? quick_sum_of_squares(*values)
             : numpy_sum_of_squares(array);
}

Number norm(Values values) {
  if (!are_moderate(values)) {
    return {numpy("linalg"_name).attr("norm")(array_of(values))};
  }
  // NumPy's own dot product, because its BLAS may or may not fuse multiplies with adds.
  static PyArray_DotFunc* const dot =
      PyDataType_GetArrFuncs(PyArray_DescrFromType(NPY_DOUBLE))->dotfunc;
  auto* data = const_cast<double*>(values.data());
  double square = 0;
  dot(data, sizeof(double), data, sizeof(double), &square, static_cast<npy_intp>(values.size()),
      nullptr);
  return numpy_float(std::sqrt(square));
}

void subtract(Values left, Values right, std::span<double> result) {
  if (are_moderate(left) && are_moderate(right)) {
    std::ranges::transform(left, right, result.begin(), std::minus());
  } else {
    copy_from(array_of(left) - array_of(right), result);
  }
}

Point velocity_between(Point before, Point after, double seconds) {
  Point result{};
  subtract(after, before, result);
  if (are_moderate(result)) {
    return {result[0] / seconds, result[1] / seconds};
  }
  copy_from(array_of(result) / py::float_(seconds), result);
  return result;
}

std::optional<Point> centre_of_mass(Values masses, Values positions) {
  if (masses.size() > kLongestSum || !are_moderate(masses) || !are_moderate(positions)) {
    return std::nullopt;
  }
  const double total = pairwise_sum(masses, std::identity());
  if (total == 0) {
    return std::nullopt;
  }
  Point moment{};
  for (std::size_t body = 0; body < masses.size(); ++body) {
    moment[0] += masses[body] * positions[3 * body];
    moment[1] += masses[body] * positions[(3 * body) + 1];
  }
  return Point{moment[0] / total, moment[1] / total};
}

void clip(std::span<double> values, Range range) {
  // NumPy's releases differ on a zero of the other sign than a bound.
  if (range.low < range.high && range.low != 0 && range.high != 0) {
    for (double& value : values) {
      value = std::min(std::max(value, range.low), range.high);  // In this order a NaN stays.
    }
  } else {
    copy_from(numpy("clip"_name)(array_of(values), range.low, range.high), values);
  }
}

void apply(py::handle name, std::span<double> values) {
  static const py::handle module = py::module_::import("numpy").release();
  copy_from(owned(PyObject_CallMethodOneArg(module.ptr(), name.ptr(), array_of(values).ptr())),
            values);
}

Number times_numpy_bool(bool flag, const Number& number) {
  // NumPy takes its slow, general path for this product.
  if (PyFloat_CheckExact(number.object.ptr())) {
    if (const double value = PyFloat_AS_DOUBLE(number.object.ptr()); std::isfinite(value)) {
      return numpy_float((flag ? 1.0 : 0.0) * value);
    }
  }
  return Number{py::reinterpret_borrow<py::object>(PyArrayScalar_FromLong(flag))} * number;
}

}  // namespace fastenv::fusion::mujoco
