// An env's own MjModel and MjData. Fields are reached through their NumPy views, and functions
// through MuJoCo's Python module. So no struct layout is compiled in, and MuJoCo's errors and
// warnings take their usual path.
#pragma once

#include <span>
#include <vector>

#include "bridge/python.hpp"
#include "fusion/mujoco/numerics.hpp"
#include "fusion/mujoco/profiler.hpp"

namespace fastenv::fusion::mujoco {

// Read from the module when the env is recognised, as it may be patched at any other time.
struct Library {
  explicit Library(const py::object& module);

  py::object model_type;
  py::object data_type;
  py::object step;
  py::object contact_forces;
  py::object clear;
  py::object forward;
  std::vector<void* const*> callbacks;  // MuJoCo's variables for physics callbacks.
  Clock* clock = nullptr;               // Its variable for the profiler's clock.
  Clock built_in_clock = nullptr;       // What its Python bindings have put there, or null.

  [[nodiscard]] bool has_callback() const;
};

class Simulation {
 public:
  // Throws Declined unless they are MuJoCo's own classes, in double precision. The library
  // must outlive this.
  Simulation(const Library& library, py::object model_object, py::object data_object);

  // Sets the controls, takes this many physics steps, and computes the contact forces.
  void advance(py::handle action, py::handle steps);
  void clear() const;
  // Computes all that follows from `qpos` and `qvel`.
  void forward() const;

  [[nodiscard]] double timestep() const;
  // The position of a body, by name or number. Throws Declined if there is none.
  [[nodiscard]] Values body_position(py::handle body);

  py::object model;
  py::object data;
  std::span<double> qpos;
  std::span<double> qvel;
  Values ctrl;
  Values cfrc_ext;
  Values cinert;
  Values cvel;
  Values qfrc_actuator;
  Values qfrc_constraint;
  Values site_xpos;
  Values ten_length;
  Values ten_velocity;
  Values xipos;
  Values body_mass;

 private:
  struct Body {
    py::object key;
    Values position;
  };

  std::span<double> view(py::handle owner, const char* field);
  void call(py::handle function, py::handle extra = {}) const;

  const Library* library_;
  unsigned steps_taken_ = 0;
  py::object options_;
  py::object ctrl_array_;
  std::vector<py::object> views_;
  std::vector<Body> bodies_;
};

}  // namespace fastenv::fusion::mujoco
