// Gymnasium's FrameStackObservation.step.
#pragma once

#include <utility>

#include "bridge/python.hpp"
#include "fusion/callable.hpp"

namespace fastenv::atari {

class StackStep : public fusion::Callable {
 public:
  // `concatenate` is Gymnasium's function, and `box` its class. `concatenate_boxes` is what the
  // first is known to call for the second.
  StackStep(py::object wrapper, py::object concatenate, py::object box,
            py::object concatenate_boxes)
      : wrapper_(std::move(wrapper)),
        concatenate_(std::move(concatenate)),
        registry_(concatenate_.attr("registry")),
        box_(std::move(box)),
        concatenate_boxes_(std::move(concatenate_boxes)) {}

  py::object call(py::handle arguments, py::handle keywords) override;

 private:
  py::object wrapper_;
  py::object concatenate_;
  py::object registry_;
  py::object box_;
  py::object concatenate_boxes_;

  struct {
    py::object append = interned("append");
    py::object env = interned("env");
    py::object obs_queue = interned("obs_queue");
    py::object observation_space = interned("observation_space");
    py::object stacked_obs = interned("stacked_obs");
    py::object step = interned("step");
  } names_;
};

}  // namespace fastenv::atari
