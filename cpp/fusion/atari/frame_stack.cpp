#include "fusion/atari/frame_stack.hpp"

#include <algorithm>

#include "fusion/atari/images.hpp"
#include "fusion/atari/objects.hpp"

namespace fastenv::atari {
namespace {

bool can_be_row_of(py::handle frame, py::handle stacked) {
  return is_plain_array(frame) &&
         PyArray_DESCR(as_array(frame)) == PyArray_DESCR(as_array(stacked)) &&
         same_shape(shape_of(frame), shape_of(stacked).subspan(1)) &&
         // A view of `stacked` could be overwritten before it is read.
         (data_of(frame) + PyArray_NBYTES(as_array(frame)) <= data_of(stacked) ||
          data_of(frame) >= data_of(stacked) + PyArray_NBYTES(as_array(stacked)));
}

// `np.stack(frames, out=stacked).copy()`, or null if that takes more than copying bytes.
py::object stack_frames(const py::tuple& frames, py::handle stacked) {
  // The types from NPY_OBJECT on may hold references.
  if (!is_plain_array(stacked) || PyArray_TYPE(as_array(stacked)) >= NPY_OBJECT ||
      PyArray_SIZE(as_array(stacked)) == 0 || shape_of(stacked).empty() ||
      shape_of(stacked)[0] != PyTuple_GET_SIZE(frames.ptr())) {
    return {};
  }
  for (const py::handle frame : frames) {
    if (!can_be_row_of(frame, stacked)) {
      return {};
    }
  }
  std::byte* row = data_of(stacked);
  for (const py::handle frame : frames) {
    row = std::copy_n(data_of(frame), PyArray_NBYTES(as_array(frame)), row);
  }
  return copied_array(PyArray_TYPE(as_array(stacked)), shape_of(stacked), data_of(stacked));
}

}  // namespace

py::object StackStep::call(py::handle arguments, py::handle /*keywords*/) {
  const py::handle action = PyTuple_GET_ITEM(arguments.ptr(), 0);
  StepResult result =
      StepResult::unpack(invoke(attribute(wrapper_, names_.env), names_.step, action));
  const py::object queue = attribute(wrapper_, names_.obs_queue);
  invoke(queue, names_.append, result.observation);

  const py::object space = attribute(attribute(wrapper_, names_.env), names_.observation_space);
  const py::object stacked = attribute(wrapper_, names_.stacked_obs);
  const bool is_box =
      py::type::handle_of(space).is(box_) && concatenate_boxes_.is(py::object(registry_[box_]));
  result.observation = is_box ? stack_frames(queue, stacked) : py::object();
  if (!result.observation) {
    const py::object deepcopy = py::module_::import("copy").attr("deepcopy");
    result.observation = deepcopy(concatenate_(space, queue, stacked));
  }
  return result.pack();
}

}  // namespace fastenv::atari
