#include "bridge/driver/native.hpp"

#include <pybind11/stl.h>

#include <memory>
#include <string>
#include <vector>

#include "bridge/bindings.hpp"
#include "bridge/codec/value_format.hpp"

namespace fastenv {
namespace {

using envs::BulkStepper;
using envs::Generator;
using envs::Kernel;

py::object observation_of(const Kernel& kernel, std::size_t row) {
  const auto size = static_cast<npy_intp>(kernel.observation_size());
  py::object observation = new_array(NPY_FLOAT, {&size, 1});
  kernel.observe(row, reinterpret_cast<float*>(data_of(observation)));
  return observation;
}

std::shared_ptr<BulkStepper> make_stepper(const std::shared_ptr<Kernel>& kernel) {
  const std::vector<float> zeros(kernel->observation_size());
  const npy_intp size = std::ssize(zeros);
  Writer sample;
  Numbers::write(sample, Tag::kArray, NPY_FLOAT, {&size, 1}, zeros.data());
  const Bytes header = sample.bytes().first(sample.size() - std::span(zeros).size_bytes());
  return std::make_shared<BulkStepper>(kernel, header);
}

}  // namespace

void take_actions(BulkStepper& stepper, py::handle actions, const Batch& batch) {
  const bool is_discrete = stepper.kernel().choices() != 0;
  py::object array = PyArray_CheckExact(actions.ptr()) ? py::reinterpret_borrow<py::object>(actions)
                                                       : owned(PyArray_FROM_O(actions.ptr()));
  const int given = PyArray_TYPE(as_array(array));
  const bool fits = PyTypeNum_ISINTEGER(given) || (!is_discrete && PyTypeNum_ISFLOAT(given));
  if (!fits) {
    throw py::type_error("the actions have dtype " + std::string(py::str(array.attr("dtype"))) +
                         ", which the native kernel cannot take; give " +
                         (is_discrete ? "integers" : "real numbers"));
  }
  if (!std::cmp_equal(PyArray_SIZE(as_array(array)), batch.rows())) {
    throw py::value_error("the actions are not one number per env");
  }
  const int wanted = is_discrete ? NPY_INT64 : NPY_DOUBLE;
  const bool is_ready = given == wanted && PyArray_ISCARRAY_RO(as_array(array));
  if (!is_ready) {
    array = owned(PyArray_Cast(as_array(array), wanted));
  }
  if (is_discrete) {
    stepper.take_choices(reinterpret_cast<const std::int64_t*>(data_of(array)), batch);
  } else {
    stepper.take_reals(reinterpret_cast<const double*>(data_of(array)), batch);
  }
}

void bind_native(py::module_& module) {
  module.def("instruction_sets", &envs::instruction_sets);
  py::class_<Kernel, std::shared_ptr<Kernel>>(module, "Kernel")
      .def(py::init<std::string_view, double, std::size_t, std::string_view, std::size_t>())
      .def("reset", &Kernel::reset)
      .def("observe", &observation_of)
      .def("state", &Kernel::state)
      .def("set_state", [](Kernel& kernel, std::size_t row,
                           const std::vector<double>& state) { kernel.set_state(row, state); })
      .def("generator",
           [](Kernel& kernel, std::size_t row) { return kernel.generator(row).words(); })
      .def("set_generator",
           [](Kernel& kernel, std::size_t row, const Generator::Words& words) {
             kernel.generator(row) = Generator(words);
           })
      .def("stop_threads", &Kernel::stop_threads);
  py::class_<BulkStepper, std::shared_ptr<BulkStepper>>(module, "BulkStepper")
      .def(py::init(&make_stepper));
}

}  // namespace fastenv
