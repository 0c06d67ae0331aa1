// The steps of the wrappers that repeat an action and keep the last two frames.
#pragma once

#include <utility>

#include "bridge/python.hpp"
#include "fusion/atari/inner_layers.hpp"
#include "fusion/callable.hpp"

namespace fastenv::atari {

// Gymnasium's AtariPreprocessing.step. It calls the wrapper's `_get_obs`, which is fused apart.
class PreprocessingStep : public fusion::Callable {
 public:
  // The arguments are those of InnerLayers.
  PreprocessingStep(const py::object& wrapper, py::object env_step, const py::object& layers)
      : wrapper_(wrapper), inner_(wrapper, std::move(env_step), layers) {}

  py::object call(py::handle arguments, py::handle keywords) override;

 private:
  py::object ale();
  void end_on_lost_life(StepResult& result);
  void capture(long buffer_index);

  py::object wrapper_;
  InnerLayers inner_;

  struct {
    py::object ale = interned("ale");
    py::object frame_skip = interned("frame_skip");
    py::object game_over = interned("game_over");
    py::object get_obs = interned("_get_obs");
    py::object grayscale_obs = interned("grayscale_obs");
    py::object lives = interned("lives");
    py::object obs_buffer = interned("obs_buffer");
    py::object terminal_on_life_loss = interned("terminal_on_life_loss");
  } names_;
};

// The step of SB3's MaxAndSkipEnv, and of Gymnasium's MaxAndSkipObservation.
class MaxAndSkipStep : public fusion::Callable {
 public:
  // The arguments are those of InnerLayers.
  MaxAndSkipStep(const py::object& wrapper, py::object env_step, const py::object& layers)
      : wrapper_(wrapper), inner_(wrapper, std::move(env_step), layers) {}

  py::object call(py::handle arguments, py::handle keywords) override;

 private:
  void store(long buffer_index, py::handle observation);

  py::object wrapper_;
  InnerLayers inner_;

  struct {
    py::object obs_buffer = interned("_obs_buffer");
    py::object skip = interned("_skip");
  } names_;
};

}  // namespace fastenv::atari
