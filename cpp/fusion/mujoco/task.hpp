// What Gymnasium's MuJoCo envs have in common. A subclass gives one env's equations.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bridge/python.hpp"
#include "fusion/mujoco/attributes.hpp"
#include "fusion/mujoco/number.hpp"
#include "fusion/mujoco/numerics.hpp"
#include "fusion/mujoco/simulation.hpp"

namespace fastenv::fusion::mujoco {

struct TaskConfig {
  py::object env;
  Library library;
  bool is_v5;
  bool shares_tendons;  // Before Gymnasium 1.4, infos hold the live arrays.
};

class Task {
 public:
  explicit Task(TaskConfig config);
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  // Each returns the method's result, or a str that says why the call must run as Python.
  py::object step(py::handle action);
  py::object reset(py::handle keywords);

 protected:
  struct Noise {
    double scale;
    bool has_normal_velocity;  // Or else it is uniform, as that of the position is.
  };

  using Entry = std::pair<py::handle, Number>;

  // Reads the settings of `observe`, and checks the model.
  virtual void prepare() = 0;
  // Reads its other settings first, as it may not decline after `advance`.
  virtual py::object play(py::handle action) = 0;
  // Appends to the observation.
  virtual void observe() = 0;
  [[nodiscard]] virtual Noise noise() const = 0;
  [[nodiscard]] virtual py::object reset_info() const { return py::dict(); }

  [[nodiscard]] const Attributes& attributes() const { return attributes_; }
  [[nodiscard]] Simulation& simulation() const { return *simulation_; }
  [[nodiscard]] bool is_v5() const { return is_v5_; }
  // The simulated time of one env step, and of one physics step.
  [[nodiscard]] double seconds() const { return timestep_ * static_cast<double>(frame_skip_); }
  [[nodiscard]] double timestep() const { return timestep_; }
  [[nodiscard]] Number tendons(py::handle name, Values values) const;

  void require_coordinates(std::size_t count) const;
  void advance(py::handle action) const;
  // Returns the appended part, which is valid until the next call.
  std::span<double> append(Values values);

  static py::object info(std::initializer_list<Entry> entries);
  py::object result(const Number& reward, bool terminated, py::handle info);

 private:
  // Returns why no call can be fused now, or null.
  const char* connect();
  py::object observation();

  Attributes attributes_;
  Library library_;
  bool is_v5_;
  bool shares_tendons_;
  std::unique_ptr<Simulation> simulation_;
  long frame_skip_ = 0;
  double timestep_ = 0;
  std::vector<double> observation_;
};

// Each returns null for a name that is not of its group.
std::unique_ptr<Task> make_walker(const std::string& name, const TaskConfig& config);
std::unique_ptr<Task> make_humanoid(const std::string& name, const TaskConfig& config);
std::unique_ptr<Task> make_pendulum(const std::string& name, const TaskConfig& config);
std::unique_ptr<Task> make_arm(const std::string& name, const TaskConfig& config);

}  // namespace fastenv::fusion::mujoco
