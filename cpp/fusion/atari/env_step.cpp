#include "fusion/atari/env_step.hpp"

#include <array>
#include <utility>

namespace fastenv::atari {

py::object EnvStep::call(py::handle arguments, py::handle /*keywords*/) {
  if (const char* reason = prepare()) {
    return py::str(reason);
  }
  return result(act(PyTuple_GET_ITEM(arguments.ptr(), 0))).pack();
}

const char* EnvStep::prepare() {
  if (is_true(attribute(env_, names_.continuous))) {
    return "it takes continuous actions";
  }
  frameskip_ = attribute(env_, names_.frameskip);
  if (positive_int(frameskip_) == 0 && !PyTuple_CheckExact(frameskip_.ptr())) {
    return "its frameskip is neither a positive int nor a tuple";
  }
  colours_ = observed_colours();
  screen_.refresh();
  return nullptr;
}

std::optional<Colours> EnvStep::observed_colours() const {
  if (!is_true(attribute(env_, names_.sound_obs))) {
    const py::object kind = attribute(env_, names_.obs_type);
    if (are_equal(kind, names_.rgb)) {
      return Colours::kRgb;
    }
    if (are_equal(kind, names_.grayscale)) {
      return Colours::kGrey;
    }
  }
  return std::nullopt;
}

py::object EnvStep::act(py::handle action) {
  const long frames = PyTuple_CheckExact(frameskip_.ptr())
                          ? env_.attr("np_random").attr("integers")(*frameskip_).cast<long>()
                          : positive_int(frameskip_);
  const py::object buttons = attribute(env_, names_.action_set)[action];
  double reward = 0;
  for (long frame = 0; frame < frames; ++frame) {
    reward += PyLong_AsDouble(invoke(ale(), names_.act, buttons, full_strength_).ptr());
  }
  return py::float_(reward);
}

// Without its keyword, game_over counts truncation too.
bool EnvStep::has_ended() const { return is_true(invoke(ale(), names_.game_over)); }

StepResult EnvStep::result(py::object reward) {
  const std::array game_over = {ale().ptr(), Py_False};
  return {.observation = colours_ ? screen_.read(*colours_) : invoke(env_, names_.get_obs),
          .reward = std::move(reward),
          .terminated = owned(PyObject_VectorcallMethod(names_.game_over.ptr(), game_over.data(), 1,
                                                        with_truncation_.ptr())),
          .truncated = invoke(ale(), names_.game_truncated),
          .info = info()};
}

py::object EnvStep::info() const {
  py::dict info;
  set_item(info, names_.lives, invoke(ale(), names_.lives));
  set_item(info, names_.episode_frame_number, invoke(ale(), names_.get_episode_frame_number));
  set_item(info, names_.frame_number, invoke(ale(), names_.get_frame_number));
  return info;
}

}  // namespace fastenv::atari
