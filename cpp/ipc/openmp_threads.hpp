// Frees the CPUs that a learner's idle OpenMP threads hold. For use by one thread at a time.
//
// After each parallel region, such as a layer of a torch policy, GNU's threads spin for some
// milliseconds, and a worker on the same CPU gets half of it. Once ended, they start again at the
// next region, with the same count and so with the same results.
#pragma once

#include <vector>

#include "ipc/adaptive_spin.hpp"
#include "ipc/platform.hpp"

namespace fastenv {

class OpenMpThreads {
 public:
  // Ending and restarting them has a cost, which a shorter step would not win back.
  void end_before_step_of(double seconds) {
    if (seconds < cost_) {
      cost_ *= kDecay;  // Or one slow measurement would stand for ever.
      return;
    }
    if (calls_++ % kCallsBetweenSearches == 0) {
      enders_ = platform::openmp_enders();  // torch may be imported after the batch is made.
    }
    if (!enders_.empty()) {
      const double began = seconds_now();
      for (const platform::OpenMpEnder end : enders_) {
        end(platform::kOpenMpSoftPause);
      }
      cost_ = seconds_now() - began;
    }
  }

 private:
  static constexpr double kDecay = 0.99;
  static constexpr unsigned kCallsBetweenSearches = 1024;

  std::vector<platform::OpenMpEnder> enders_;
  unsigned calls_ = 0;
  double cost_ = 0;
};

}  // namespace fastenv
