#include "fusion/atari/env_step.hpp"

#include <array>

namespace fastenv::atari {

py::object EnvStep::call(py::handle arguments, py::handle /*keywords*/) {
  if (const char* reason = prepare()) {
    return py::str(reason);
  }
  const long frames = fixed_frameskip_ != 0
                          ? fixed_frameskip_
                          : env_.attr("np_random").attr("integers")(*frameskip_).cast<long>();
  return result(act(buttons_for(PyTuple_GET_ITEM(arguments.ptr(), 0)), frames)).pack();
}

const char* EnvStep::prepare() {
  if (is_true(attribute(env_, names_.continuous))) {
    return "it takes continuous actions";
  }
  frameskip_ = attribute(env_, names_.frameskip);
  fixed_frameskip_ = positive_int(frameskip_);
  if (fixed_frameskip_ == 0 && !PyTuple_CheckExact(frameskip_.ptr())) {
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

py::object EnvStep::buttons_for(py::handle action) const {
  return attribute(env_, names_.action_set)[action];
}

double EnvStep::act(py::handle buttons, long frames) {
  double reward = 0;
  for (long frame = 0; frame < frames; ++frame) {
    reward += PyLong_AsDouble(call_function(ale_.act, buttons, full_strength_).ptr());
  }
  return reward;
}

// Without its keyword, game_over counts truncation too.
bool EnvStep::has_ended() const { return is_true(call_function(ale_.game_over)); }

StepResult EnvStep::result(double reward) {
  const std::array no = {Py_False};
  return {.observation = colours_ ? screen_.read(*colours_) : invoke(env_, names_.get_obs),
          .reward = py::float_(reward),
          .terminated = owned(
              PyObject_Vectorcall(ale_.game_over.ptr(), no.data(), 0, with_truncation_.ptr())),
          .truncated = call_function(ale_.game_truncated),
          .info = info()};
}

py::object EnvStep::info() const {
  py::dict info;
  set_item(info, names_.lives, call_function(ale_.lives));
  set_item(info, names_.episode_frame_number, call_function(ale_.episode_frame_number));
  set_item(info, names_.frame_number, call_function(ale_.frame_number));
  return info;
}

}  // namespace fastenv::atari
