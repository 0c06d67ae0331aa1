// Reads an env's settings. They are read on every call, so a change takes effect at once.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "bridge/python.hpp"
#include "fusion/mujoco/number.hpp"
#include "fusion/mujoco/numerics.hpp"

namespace fastenv::fusion::mujoco {

// The call must run as Python. It may be thrown only before anything has been changed.
struct Declined : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Each method throws Declined for a value that is missing or of another type.
class Attributes {
 public:
  explicit Attributes(py::object env) : env_(std::move(env)) {}

  [[nodiscard]] const py::object& env() const { return env_; }

  [[nodiscard]] py::object any(py::handle name) const;
  [[nodiscard]] bool flag(py::handle name) const;
  // Any of Python's or NumPy's real scalars.
  [[nodiscard]] Number number(py::handle name) const;
  // A moderate number that a double holds exactly.
  [[nodiscard]] double real(py::handle name) const;
  [[nodiscard]] Range range(py::handle name) const;
  // A float64 array of this many moderate values.
  [[nodiscard]] py::object vector(py::handle name, std::size_t size) const;

  [[noreturn]] static void decline(py::handle name, const char* expected);

 private:
  py::object env_;
};

}  // namespace fastenv::fusion::mujoco
