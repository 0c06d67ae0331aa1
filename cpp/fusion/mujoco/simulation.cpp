#include "fusion/mujoco/simulation.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "fusion/mujoco/attributes.hpp"

namespace fastenv::fusion::mujoco {

Library::Library(const py::object& module)
    : model_type(module.attr("MjModel")),
      data_type(module.attr("MjData")),
      step(module.attr("mj_step")),
      contact_forces(module.attr("mj_rnePostConstraint")),
      clear(module.attr("mj_resetData")),
      forward(module.attr("mj_forward")) {}

bool Library::has_callback() const {
  return std::ranges::any_of(callbacks, [](void* const* each) { return *each != nullptr; });
}

Simulation::Simulation(const Library& library, py::object model_object, py::object data_object)
    : model(std::move(model_object)), data(std::move(data_object)), library_(&library) {
  if (!py::type::of(model).is(library.model_type) || !py::type::of(data).is(library.data_type)) {
    throw Declined("its model and data are not a plain MjModel and MjData");
  }
  options_ = model.attr("opt");
  ctrl_array_ = data.attr("ctrl");
  qpos = view(data, "qpos");
  qvel = view(data, "qvel");
  ctrl = view(data, "ctrl");
  cfrc_ext = view(data, "cfrc_ext");
  cinert = view(data, "cinert");
  cvel = view(data, "cvel");
  qfrc_actuator = view(data, "qfrc_actuator");
  qfrc_constraint = view(data, "qfrc_constraint");
  site_xpos = view(data, "site_xpos");
  ten_length = view(data, "ten_length");
  ten_velocity = view(data, "ten_velocity");
  xipos = view(data, "xipos");
  body_mass = view(model, "body_mass");
  const auto size = [&](const char* name) { return model.attr(name).cast<std::size_t>(); };
  if (qpos.size() != size("nq") || qvel.size() != size("nv") || ctrl.size() != size("nu") ||
      xipos.size() != 3 * body_mass.size()) {
    throw Declined("its data was made for another model");
  }
}

std::span<double> Simulation::view(py::handle owner, const char* field) {
  const py::object array = py::getattr(owner, field, py::none());
  if (!PyArray_CheckExact(array.ptr()) || PyArray_TYPE(as_array(array)) != NPY_DOUBLE ||
      !is_dense(array, NPY_ARRAY_WRITEABLE)) {
    throw Declined(std::string("MuJoCo's ") + field + " is not a writable float64 array");
  }
  views_.push_back(array);
  return {reinterpret_cast<double*>(data_of(array)),
          static_cast<std::size_t>(PyArray_SIZE(as_array(array)))};
}

void Simulation::call(py::handle function, py::handle extra) const {
  const std::array<PyObject*, 3> arguments = {model.ptr(), data.ptr(), extra.ptr()};
  owned(surviving_exit([&] {
    return PyObject_Vectorcall(function.ptr(), arguments.data(), extra ? 3 : 2, nullptr);
  }));
}

void Simulation::advance(py::handle action, py::handle steps) {
  assign(ctrl_array_, action);
  const SampledProfiler profiler(library_->clock, library_->built_in_clock, ++steps_taken_);
  call(library_->step, steps);
  call(library_->contact_forces);
}

void Simulation::clear() const { call(library_->clear); }

void Simulation::forward() const { call(library_->forward); }

double Simulation::timestep() const { return options_.attr("timestep"_name).cast<double>(); }

Values Simulation::body_position(py::handle body) {
  for (const Body& known : bodies_) {
    if (known.key.is(body)) {
      return known.position;
    }
  }
  if (!PyUnicode_CheckExact(body.ptr()) && !PyLong_CheckExact(body.ptr())) {
    throw Declined("a body is given by neither a str nor an int");
  }
  py::object found;
  try {
    found = data.attr("body")(body);
  } catch (const py::error_already_set&) {
    throw Declined("its model has no body " + py::repr(body).cast<std::string>());
  }
  const Values position = view(found, "xpos");
  views_.pop_back();  // `data` keeps the memory.
  constexpr std::size_t kMostBodies = 8;
  if (bodies_.size() == kMostBodies) {
    bodies_.clear();
  }
  bodies_.push_back({.key = py::reinterpret_borrow<py::object>(body), .position = position});
  return position;
}

}  // namespace fastenv::fusion::mujoco
