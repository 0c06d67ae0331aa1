#include "fusion/atari/inner_layers.hpp"

#include <algorithm>

#include "fusion/shortcuts.hpp"

namespace fastenv::atari {

InnerLayers::InnerLayers(py::object wrapper, py::object env_step, const py::object& layers)
    : wrapper_(std::move(wrapper)),
      env_step_object_(std::move(env_step)),
      env_step_(&env_step_object_.cast<EnvStep&>()),
      are_known_(!layers.is_none()) {
  if (are_known_) {
    for (const py::handle each : layers) {
      layers_.push_back(each.cast<std::pair<py::object, InnerKind>>());
    }
  }
}

void InnerLayers::begin(py::handle action, long steps) {
  const auto is_idle = [&](const auto& each) {
    return only_counts(each.first, each.second, steps);
  };
  are_bypassed_ = are_known_ && std::ranges::all_of(layers_, is_idle) &&
                  env_step_->prepare() == nullptr && env_step_->colours() &&
                  env_step_->fixed_frameskip() != 0;
  if (are_bypassed_) {
    buttons_ = env_step_->buttons_for(action);
  }
}

bool InnerLayers::only_counts(py::handle layer, InnerKind kind, long steps) const {
  switch (kind) {
    case InnerKind::kOrderEnforcing:
      return attribute(layer, names_.has_reset).ptr() == Py_True;
    case InnerKind::kPassiveEnvChecker:  // It checks the first step, and in some releases two.
      return attribute(layer, names_.checked_step).ptr() == Py_True &&
             py::getattr(layer, names_.checked_data_reuse, Py_True).ptr() == Py_True;
    case InnerKind::kTimeLimit: {
      const long elapsed = positive_int(attribute(layer, names_.elapsed_steps));
      const long limit = positive_int(attribute(layer, names_.max_episode_steps));
      return elapsed > 0 && limit - elapsed > steps;
    }
    case InnerKind::kMonitor:
      return attribute(layer, names_.needs_reset).ptr() == Py_False;
    default:
      return true;
  }
}

void InnerLayers::count(py::handle layer, InnerKind kind, py::handle reward) const {
  if (kind == InnerKind::kTimeLimit) {
    increase(layer, names_.elapsed_steps, one_);
  } else if (kind == InnerKind::kMonitor) {
    invoke(attribute(layer, names_.rewards), names_.append, reward);
    increase(layer, names_.total_steps, one_);
  } else if (kind == InnerKind::kRecordEpisodeStatistics) {
    increase(layer, names_.episode_returns, reward);
    increase(layer, names_.episode_lengths, one_);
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
  for (const auto& [layer, kind] : layers_) {
    count(layer, kind, reward);
  }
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
