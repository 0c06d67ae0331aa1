#include <memory>
#include <string>
#include <utility>

#include "fusion/bindings.hpp"
#include "fusion/callable.hpp"
#include "fusion/mujoco/task.hpp"

namespace fastenv::fusion::mujoco {
namespace {

class Method : public Callable {
 public:
  Method(std::shared_ptr<Task> task, bool is_reset) : task_(std::move(task)), is_reset_(is_reset) {}

  py::object call(py::handle arguments, py::handle keywords) override {
    return is_reset_ ? task_->reset(keywords)
                     : task_->step(py::reinterpret_borrow<py::tuple>(arguments)[0]);
  }

 private:
  std::shared_ptr<Task> task_;
  bool is_reset_;
};

py::tuple make_methods(py::object env, const std::string& name, int version, bool shares_tendons,
                       const py::object& module, const py::iterable& callback_addresses,
                       const py::int_& clock_address, const py::int_& built_in_clock) {
  TaskConfig config{.env = std::move(env),
                    .library = Library(module),
                    .is_v5 = version == 5,
                    .shares_tendons = shares_tendons};
  config.library.clock = static_cast<Clock*>(PyLong_AsVoidPtr(clock_address.ptr()));
  config.library.built_in_clock = reinterpret_cast<Clock>(PyLong_AsVoidPtr(built_in_clock.ptr()));
  for (const py::handle address : callback_addresses) {
    config.library.callbacks.push_back(static_cast<void* const*>(PyLong_AsVoidPtr(address.ptr())));
  }
  for (const auto make : {make_walker, make_humanoid, make_pendulum, make_arm}) {
    if (const std::shared_ptr<Task> task = make(name, config)) {
      return py::make_tuple(std::make_unique<Method>(task, false),
                            std::make_unique<Method>(task, true));
    }
  }
  throw py::value_error("there is no compiled MuJoCo env named " + name);
}

Values checked_values(py::handle array) {
  if (const std::optional<Values> values = values_of<double>(array)) {
    return *values;
  }
  throw py::type_error("give a contiguous float64 vector");
}

}  // namespace
}  // namespace fastenv::fusion::mujoco

namespace fastenv::fusion {

void bind_mujoco(py::module_& module) {
  const py::class_<mujoco::Method, Callable> method(module, "MujocoMethod");
  module.def("mujoco_methods", &mujoco::make_methods);
  // For the check against NumPy at start-up.
  module.def("sum_of_squares",
             [](py::handle array) { return mujoco::sum_of_squares(array).object; });
  module.def("norm",
             [](py::handle array) { return mujoco::norm(mujoco::checked_values(array)).object; });
  module.def("centre_of_mass", [](py::handle masses, py::handle positions) -> py::object {
    const mujoco::Values weights = mujoco::checked_values(masses);
    const mujoco::Values places = mujoco::checked_values(positions);
    if (places.size() != 3 * weights.size()) {
      throw py::value_error("give three coordinates for each mass");
    }
    const std::optional<mujoco::Point> centre = mujoco::centre_of_mass(weights, places);
    return centre ? mujoco::array_of(*centre) : py::none();
  });
}

}  // namespace fastenv::fusion
