// The step of consecutive TimeLimit, OrderEnforcing and PassiveEnvChecker wrappers.

#include <string>
#include <utility>
#include <vector>

#include "fusion/bindings.hpp"
#include "fusion/callable.hpp"

namespace fastenv::fusion {
namespace {

class ThinWrappers : public Callable {
 public:
  // Each of `conditions` is (layer, attribute, reason): the layer only passes the step on while
  // that attribute is True. `time_limits` are innermost first.
  ThinWrappers(const py::iterable& conditions, const py::iterable& time_limits, py::object inner)
      : inner_(std::move(inner)) {
    for (const py::handle each : conditions) {
      const auto parts = each.cast<py::tuple>();
      conditions_.push_back({parts[0], interned(parts[1].cast<std::string>().c_str()), parts[2]});
    }
    for (const py::handle layer : time_limits) {
      time_limits_.push_back(py::reinterpret_borrow<py::object>(layer));
    }
  }

  py::object call(py::handle arguments, py::handle /*keywords*/) override {
    for (const Condition& condition : conditions_) {
      if (py::getattr(condition.layer, condition.name, py::handle()).ptr() != Py_True) {
        return condition.reason;
      }
    }
    // An accessor would hold a second reference, which Shortcut takes for a sign of a copy.
    const py::object step = inner_.attr(step_);
    py::object result = call_python(step, arguments);
    for (const py::object& layer : time_limits_) {
      result = limited(layer, std::move(result));
    }
    if (PyUnicode_CheckExact(result.ptr())) {  // It would be taken for a reason to step again.
      PyErr_SetString(PyExc_TypeError, "the env's step() returned a str");
      throw_python_error();
    }
    return result;
  }

 private:
  struct Condition {
    py::object layer;
    py::object name;
    py::object reason;
  };

  [[nodiscard]] py::object limited(py::handle layer, py::object result) const {
    py::tuple values(std::move(result));
    if (values.size() != 5) {
      PyErr_Format(PyExc_ValueError, "%s values to unpack (expected 5, got %zu)",
                   values.size() < 5 ? "not enough" : "too many", values.size());
      throw_python_error();
    }
    const py::object before = layer.attr(elapsed_);
    const py::object elapsed = owned(PyNumber_InPlaceAdd(before.ptr(), one_.ptr()));
    py::setattr(layer, elapsed_, elapsed);
    if (elapsed >= py::object(layer.attr(limit_))) {
      return py::make_tuple(values[0], values[1], values[2], true, values[4]);
    }
    return values;
  }

  std::vector<Condition> conditions_;
  std::vector<py::object> time_limits_;
  py::object inner_;
  py::object step_ = interned("step");
  py::object elapsed_ = interned("_elapsed_steps");
  py::object limit_ = interned("_max_episode_steps");
  py::int_ one_{1};
};

}  // namespace

void bind_thin_wrappers(py::module_& module) {
  py::class_<ThinWrappers, Callable>(module, "ThinWrappers")
      .def(py::init<const py::iterable&, const py::iterable&, py::object>());
}

}  // namespace fastenv::fusion
