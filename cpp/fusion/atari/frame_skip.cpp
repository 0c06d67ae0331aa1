#include "fusion/atari/frame_skip.hpp"

#include <utility>

#include "fusion/atari/images.hpp"
#include "fusion/atari/objects.hpp"

namespace fastenv::atari {
namespace {

constexpr const char* kOddSkip = "its number of frames to skip is not a positive int";

// `frames.max(axis=0)`
py::object maximum_of_frames(py::handle frames) {
  if (!is_byte_array(frames) || shape_of(frames).size() < 2 || shape_of(frames)[0] != 2) {
    return frames.attr("max")(py::arg("axis") = 0);
  }
  py::object result = new_array(NPY_UINT8, shape_of(frames).subspan(1));
  const auto size = static_cast<std::size_t>(PyArray_NBYTES(as_array(result)));
  maximum(pixels_of(frames), pixels_of(frames) + size, size, pixels_of(result));
  return result;
}

}  // namespace

py::object PreprocessingStep::call(py::handle arguments, py::handle /*keywords*/) {
  const long frames = positive_int(attribute(wrapper_, names_.frame_skip));
  if (frames == 0) {
    return py::str(kOddSkip);
  }
  const py::handle action = PyTuple_GET_ITEM(arguments.ptr(), 0);
  inner_.begin(action, frames);
  py::object total_reward = py::float_(0.0);
  StepResult last;
  long frame_skip = frames;
  bool ends_on_lost_life = false;
  for (long frame = 1; frame <= frames; ++frame) {
    last = inner_.step(action);
    total_reward += last.reward;
    // Within a bypass, no code runs that could read or change these.
    if (frame == 1 || !inner_.are_bypassed()) {
      py::setattr(wrapper_, names_.game_over, last.terminated);
      ends_on_lost_life = is_true(attribute(wrapper_, names_.terminal_on_life_loss));
      frame_skip = positive_int(attribute(wrapper_, names_.frame_skip));
    }
    if (ends_on_lost_life) {
      end_on_lost_life(last);
    }
    if (last.has_ended()) {
      break;
    }
    const long left = frame_skip - frame;
    if (left == 0 || left == 1) {
      capture(left);
    }
  }
  if (!last.info) {
    last.info = inner_.env_step().info();
  }
  last.observation = invoke(wrapper_, names_.get_obs);
  last.reward = std::move(total_reward);
  return last.pack();
}

py::object PreprocessingStep::ale() {
  return inner_.are_bypassed() ? inner_.env_step().screen().ale() : attribute(wrapper_, names_.ale);
}

void PreprocessingStep::end_on_lost_life(StepResult& result) {
  const py::object lives = invoke(ale(), names_.lives);
  if (!is_true(result.terminated)) {
    result.terminated =
        owned(PyObject_RichCompare(lives.ptr(), attribute(wrapper_, names_.lives).ptr(), Py_LT));
  }
  py::setattr(wrapper_, names_.game_over, result.terminated);
  py::setattr(wrapper_, names_.lives, lives);
}

void PreprocessingStep::capture(long buffer_index) {
  const Colours colours =
      is_true(attribute(wrapper_, names_.grayscale_obs)) ? Colours::kGrey : Colours::kRgb;
  const py::object emulator = ale();
  const py::object buffer = attribute(wrapper_, names_.obs_buffer)[py::int_(buffer_index)];
  Screen& screen = inner_.env_step().screen();
  if (!inner_.are_bypassed()) {
    screen.refresh();
  }
  if (!emulator.is(screen.ale()) || !screen.read_into(colours, buffer)) {
    invoke(emulator, screen.method(colours), buffer);
  }
}

py::object MaxAndSkipStep::call(py::handle arguments, py::handle /*keywords*/) {
  const long frames = positive_int(attribute(wrapper_, names_.skip));
  if (frames == 0) {
    return py::str(kOddSkip);
  }
  const py::handle action = PyTuple_GET_ITEM(arguments.ptr(), 0);
  inner_.begin(action, frames);
  double total_reward = 0;
  StepResult last;
  for (long frame = 1; frame <= frames; ++frame) {
    last = inner_.step(action);
    // An inner layer that ran may have changed it.
    const long left =
        (inner_.are_bypassed() ? frames : positive_int(attribute(wrapper_, names_.skip))) - frame;
    if (left == 0 || left == 1) {
      store(1 - left, last.observation);
    }
    total_reward += PyFloat_AS_DOUBLE(owned(PyNumber_Float(last.reward.ptr())).ptr());
    if (last.has_ended()) {
      break;
    }
  }
  if (!last.info) {
    last.info = inner_.env_step().info();
  }
  last.observation = maximum_of_frames(attribute(wrapper_, names_.obs_buffer));
  last.reward = py::float_(total_reward);
  return last.pack();
}

void MaxAndSkipStep::store(long buffer_index, py::handle observation) {
  const py::object buffer = attribute(wrapper_, names_.obs_buffer);
  const py::int_ index(buffer_index);
  if (observation) {
    buffer[index] = observation;
    return;
  }
  Screen& screen = inner_.env_step().screen();
  const Colours colours = inner_.env_step().colours().value_or(Colours::kRgb);
  if (!is_plain_array(buffer) || !screen.read_into(colours, py::object(buffer[index]))) {
    buffer[index] = screen.read(colours);
  }
}

}  // namespace fastenv::atari
