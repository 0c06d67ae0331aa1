// AtariEnv.step, whole and in the parts that the wrappers which skip frames need.
#pragma once

#include <optional>
#include <utility>

#include "bridge/python.hpp"
#include "fusion/atari/objects.hpp"
#include "fusion/atari/screen.hpp"
#include "fusion/callable.hpp"

namespace fastenv::atari {

class EnvStep : public fusion::Callable {
 public:
  EnvStep(py::object env, py::object ale) : env_(std::move(env)), screen_(std::move(ale)) {}

  py::object call(py::handle arguments, py::handle keywords) override;

  // Reads the env's attributes. Returns null, or the reason why it must step in Python. All that
  // follows requires null, and holds until code that might change the env has run.
  [[nodiscard]] const char* prepare();

  // The ale_py.Action that an index of the action space stands for.
  [[nodiscard]] py::object buttons_for(py::handle action) const;
  // Runs the emulator, and returns the reward.
  double act(py::handle buttons, long frames);
  [[nodiscard]] bool has_ended() const;
  // The rest of that step's result.
  StepResult result(double reward);
  [[nodiscard]] py::object info() const;

  // What the observation is, unless it holds RAM or sound.
  [[nodiscard]] std::optional<Colours> colours() const { return colours_; }
  // Zero if each step draws its own.
  [[nodiscard]] long fixed_frameskip() const { return fixed_frameskip_; }
  [[nodiscard]] py::handle env() const { return env_; }
  Screen& screen() { return screen_; }

 private:
  [[nodiscard]] std::optional<Colours> observed_colours() const;

  py::object env_;
  Screen screen_;

  py::object frameskip_;
  long fixed_frameskip_ = 0;
  std::optional<Colours> colours_;

  py::object full_strength_ = py::float_(1.0);
  py::object with_truncation_ = py::make_tuple(interned("with_truncation"));

  // Bound once: the emulator evicts from the caches all that a look-up by name would touch.
  struct Methods {
    py::object self;
    py::object act = self.attr("act");
    py::object game_over = self.attr("game_over");
    py::object game_truncated = self.attr("game_truncated");
    py::object lives = self.attr("lives");
    py::object episode_frame_number = self.attr("getEpisodeFrameNumber");
    py::object frame_number = self.attr("getFrameNumber");
  } ale_{screen_.ale()};

  struct {
    py::object action_set = interned("_action_set");
    py::object continuous = interned("continuous");
    py::object episode_frame_number = interned("episode_frame_number");
    py::object frame_number = interned("frame_number");
    py::object frameskip = interned("_frameskip");
    py::object get_obs = interned("_get_obs");
    py::object grayscale = interned("grayscale");
    py::object lives = interned("lives");
    py::object obs_type = interned("_obs_type");
    py::object rgb = interned("rgb");
    py::object sound_obs = interned("sound_obs");
  } names_;
};

}  // namespace fastenv::atari
