// Steps the layers between a wrapper that skips frames and its AtariEnv.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "bridge/python.hpp"
#include "fusion/atari/env_step.hpp"
#include "fusion/atari/objects.hpp"

namespace fastenv::atari {

// What a layer counts on each step.
enum class Counter : std::uint8_t { kNothing, kTimeLimit, kMonitor, kEpisodeStatistics };

// In the middle of an episode, the known layers at most count steps and rewards. Then they are
// bypassed: the emulator is stepped directly and their counters are raised. At any other time
// they run their own code, so no episode's end is written a second time here.
class InnerLayers {
 public:
  // `layers` is None if any of them is unknown. Otherwise it holds a (layer, flags, Counter) for
  // each, where the flags name attributes that are True while the layer has nothing else to do.
  InnerLayers(py::object wrapper, py::object env_step, const py::object& layers);

  // Decides whether the next `steps` steps, all with this action, can bypass the layers.
  void begin(py::handle action, long steps);

  // `wrapper.env.step(action)`. In a bypass the observation and the info are null: the first is
  // on the screen, and `EnvStep::info` gives the second.
  StepResult step(py::handle action);

  [[nodiscard]] bool are_bypassed() const { return are_bypassed_; }
  EnvStep& env_step() { return *env_step_; }

 private:
  [[nodiscard]] bool only_count(long steps) const;
  void count(py::handle reward) const;
  StepResult pass_outwards(py::handle action, const StepResult& result);

  py::object wrapper_;
  py::object env_step_object_;
  EnvStep* env_step_;
  bool are_known_;
  std::vector<std::pair<py::object, py::object>> flags_;  // A layer, and an attribute's name.
  std::vector<std::pair<py::object, Counter>> counters_;
  bool are_bypassed_ = false;
  py::object buttons_;

  py::object one_ = py::int_(1);

  struct {
    py::object append = interned("append");
    py::object elapsed_steps = interned("_elapsed_steps");
    py::object env = interned("env");
    py::object episode_lengths = interned("episode_lengths");
    py::object episode_returns = interned("episode_returns");
    py::object max_episode_steps = interned("_max_episode_steps");
    py::object needs_reset = interned("needs_reset");
    py::object rewards = interned("rewards");
    py::object step = interned("step");
    py::object total_steps = interned("total_steps");
  } names_;
};

}  // namespace fastenv::atari
