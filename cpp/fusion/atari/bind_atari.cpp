#include "fusion/atari/area_resize.hpp"
#include "fusion/atari/env_step.hpp"
#include "fusion/atari/frame_skip.hpp"
#include "fusion/atari/frame_stack.hpp"
#include "fusion/atari/observations.hpp"
#include "fusion/bindings.hpp"

namespace fastenv::fusion {

void bind_atari(py::module_& module) {
  using py::object;
  py::enum_<atari::Counter>(module, "Counter")
      .value("NOTHING", atari::Counter::kNothing)
      .value("TIME_LIMIT", atari::Counter::kTimeLimit)
      .value("MONITOR", atari::Counter::kMonitor)
      .value("EPISODE_STATISTICS", atari::Counter::kEpisodeStatistics);

  py::class_<atari::EnvStep, Callable>(module, "AtariEnvStep").def(py::init<object, object>());
  py::class_<atari::PreprocessingStep, Callable>(module, "PreprocessingStep")
      .def(py::init<object, object, object>());
  py::class_<atari::MaxAndSkipStep, Callable>(module, "MaxAndSkipStep")
      .def(py::init<object, object, object>());
  py::class_<atari::StackStep, Callable>(module, "StackStep")
      .def(py::init<object, object, object, object>());
  py::class_<atari::PoolAndResize, Callable>(module, "PoolAndResize")
      .def(py::init<object, object>());
  py::class_<atari::Warp, Callable>(module, "Warp").def(py::init<object, object>());
  py::class_<atari::Shrink, Callable>(module, "Shrink").def(py::init<object, object, object>());
  py::class_<atari::Grey, Callable>(module, "Grey").def(py::init<bool>());

  py::class_<atari::AreaResize>(module, "AreaResize")
      .def(py::init([](std::size_t height, std::size_t width, std::size_t channels,
                       std::size_t new_height, std::size_t new_width) {
        return atari::AreaResize({.height = height, .width = width, .channels = channels},
                                 new_height, new_width);
      }))
      .def("apply", atari::resized);
  module.def("to_opencv_grey", atari::to_opencv_grey);
  module.def("to_gymnasium_grey", atari::to_gymnasium_grey);
}

}  // namespace fastenv::fusion
