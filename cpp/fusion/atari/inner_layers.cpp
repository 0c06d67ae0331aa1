#include "fusion/atari/inner_layers.hpp"

#include <algorithm>
#include <tuple>

#include "fusion/shortcuts.hpp"

namespace fastenv::atari {

InnerLayers::InnerLayers(py::object wrapper, py::object env_step, const py::object& layers)
    : wrapper_(std::move(wrapper)),
      env_step_object_(std::move(env_step)),
      env_step_(&env_step_object_.cast<EnvStep&>()),
      are_known_(!layers.is_none()) {
  if (!are_known_) {
    return;
  }
  for (const py::handle each : layers) {
    const auto [layer, flags, counter] = each.cast<std::tuple<py::object, py::tuple, Counter>>();
    for (const py::handle flag : flags) {
      flags_.emplace_back(layer, py::reinterpret_borrow<py::object>(flag));
    }
    if (counter != Counter::kNothing) {
      counters_.emplace_back(layer, counter);
    }
  }
}

void InnerLayers::begin(py::handle action, long steps) {
  are_bypassed_ = are_known_ && only_count(steps) && env_step_->prepare() == nullptr &&
                  env_step_->colours() && env_step_->fixed_frameskip() != 0;
  if (are_bypassed_) {
    buttons_ = env_step_->buttons_for(action);
  }
}

bool InnerLayers::only_count(long steps) const {
  const auto is_set = [](const auto& flag) {
    return attribute(flag.first, flag.second).ptr() == Py_True;
  };
  const auto is_mid_episode = [&](const auto& counter) {
    const auto& [layer, kind] = counter;
    if (kind == Counter::kTimeLimit) {
      const long elapsed = positive_int(attribute(layer, names_.elapsed_steps));
      const long limit = positive_int(attribute(layer, names_.max_episode_steps));
      return elapsed > 0 && limit - elapsed > steps;
    }
    return kind != Counter::kMonitor || attribute(layer, names_.needs_reset).ptr() == Py_False;
  };
  return std::ranges::all_of(flags_, is_set) && std::ranges::all_of(counters_, is_mid_episode);
}

void InnerLayers::count(py::handle reward) const {
  for (const auto& [layer, kind] : counters_) {
    if (kind == Counter::kTimeLimit) {
      increase(layer, names_.elapsed_steps, one_);
    } else if (kind == Counter::kMonitor) {
      invoke(attribute(layer, names_.rewards), names_.append, reward);
      increase(layer, names_.total_steps, one_);
    } else {
      increase(layer, names_.episode_returns, reward);
      increase(layer, names_.episode_lengths, one_);
    }
  }
}

StepResult InnerLayers::step(py::handle action) {
  if (!are_bypassed_) {
    return StepResult::unpack(invoke(attribute(wrapper_, names_.env), names_.step, action));
  }
  const double score = env_step_->act(buttons_, env_step_->fixed_frameskip());
  if (env_step_->has_ended()) {
    are_bypassed_ = false;
    return pass_outwards(action, env_step_->result(score));
  }
  py::object reward = py::float_(score);
  count(reward);
  return {.observation = {},
          .reward = std::move(reward),
          .terminated = py::bool_(false),
          .truncated = py::bool_(false),
          .info = {}};
}

// Calls the layers' own steps, round an AtariEnv that only returns the result that it has already.
StepResult InnerLayers::pass_outwards(py::handle action, const StepResult& result) {
  const py::cpp_function stepped([packed = result.pack()](py::handle) { return packed; });
  fusion::Overlay overlay(py::make_tuple(py::make_tuple(env_step_->env(), names_.step, stepped)),
                          attribute(wrapper_, names_.env), "step");
  return StepResult::unpack(overlay.call(py::make_tuple(action), {}));
}

}  // namespace fastenv::atari
