// MuJoCo's profiler (`data.timer`) reads a clock hundreds of times in an env step, which can take a
// quarter of it. Recent Python bindings always install that clock. A fused step samples instead:
// one step in kPeriod is timed and counts kPeriod times. The profiler's counts stay exact, and its
// durations stay right on average. A clock that the user has set is left alone.
#pragma once

#include <atomic>

namespace fastenv::fusion::mujoco {

using Clock = double (*)();

class SampledProfiler {
 public:
  static constexpr unsigned kPeriod = 31;

  // `variable` is MuJoCo's mjcb_time. The GIL must be held here, and when this is destroyed.
  SampledProfiler(Clock* variable, Clock built_in, unsigned step) {
    if (built_in != nullptr && *variable == built_in && built_in != stopped && built_in != scaled) {
      original.store(built_in, std::memory_order_relaxed);
      variable_ = variable;
      *variable = step % kPeriod == 0 ? scaled : stopped;
    }
  }

  SampledProfiler(const SampledProfiler&) = delete;
  SampledProfiler& operator=(const SampledProfiler&) = delete;

  ~SampledProfiler() {
    if (variable_ != nullptr && (*variable_ == stopped || *variable_ == scaled)) {
      *variable_ = original.load(std::memory_order_relaxed);
    }
  }

 private:
  // Not null, which a simulation on another thread might find after it has tested for a clock.
  static double stopped() { return 0; }
  static double scaled() { return kPeriod * original.load(std::memory_order_relaxed)(); }

  static inline std::atomic<Clock> original = nullptr;
  Clock* variable_ = nullptr;
};

}  // namespace fastenv::fusion::mujoco
