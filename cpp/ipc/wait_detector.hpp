// Notices envs that spend their steps waiting, and so would gain from a worker each.
// For use by one thread.
#pragma once

#include <chrono>
#include <cstdint>

#include "ipc/adaptive_spin.hpp"
#include "ipc/platform.hpp"

namespace fastenv {

class WaitDetector {
 public:
  static constexpr int kStepsWatched = 1000;
  static constexpr auto kEvidence = std::chrono::seconds(1);

  [[nodiscard]] bool is_watching() const { return steps_left_ > 0; }

  void begin_step() {
    usage_before_ = platform::thread_usage();
    began_ = Clock::now();
  }

  // Returns true at most once.
  bool end_step(std::int64_t envs_stepped) {
    const platform::ThreadUsage usage = platform::thread_usage();
    wall_time_ += Clock::now() - began_;
    cpu_time_ += usage.cpu_time - usage_before_.cpu_time;
    waits_ += usage.waits - usage_before_.waits;
    env_steps_ += envs_stepped;
    --steps_left_;
    if (wall_time_ < kEvidence || kStepsWatched - steps_left_ < kFewestSteps) {
      return false;
    }
    steps_left_ = 0;
    // On a crowded machine a thread is off the CPU too, but not by its own choice.
    return 2 * cpu_time_ < wall_time_ && 2 * waits_ >= env_steps_;
  }

 private:
  static constexpr int kFewestSteps = 10;

  int steps_left_ = kStepsWatched;
  Clock::time_point began_;
  platform::ThreadUsage usage_before_;
  Clock::duration wall_time_{};
  Clock::duration cpu_time_{};
  std::int64_t waits_ = 0;
  std::int64_t env_steps_ = 0;
};

}  // namespace fastenv
