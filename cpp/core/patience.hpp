// Waiting for a short time without sleeping. For use by one thread.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>

namespace fastenv {

using Clock = std::chrono::steady_clock;

// Waking an idle CPU costs more than a fast batch step, so a waiter first polls. It yields between
// polls, as the process that it waits for may need this very CPU. After repeated misses it stops
// polling for a growing number of waits, which leaves the CPUs to the learner.
class Patience {
 public:
  static constexpr auto kBudget = std::chrono::milliseconds(1);
  static constexpr unsigned kMissesForgiven = 2;
  static constexpr unsigned kMaxDoublings = 9;

  // Returns whether `ready` came true. If not, the waiter should sleep.
  template <typename Ready>
  bool poll(const Ready& ready) {
    if (ready()) {
      return true;
    }
    if (waits_to_skip_ > 0) {
      --waits_to_skip_;
      return false;
    }
    const auto give_up = Clock::now() + kBudget;
    for (;;) {
      sched_yield();
      // Lateness counts first: a yield to a busy stranger returns late, with the answer there.
      if (Clock::now() > give_up) {
        note_miss();
        return ready();
      }
      if (ready()) {
        misses_ -= std::min(misses_, 1U);
        return true;
      }
    }
  }

 private:
  void note_miss() {
    misses_ = std::min(misses_ + 1, kMissesForgiven + kMaxDoublings);
    if (misses_ > kMissesForgiven) {
      waits_to_skip_ = 1U << (misses_ - kMissesForgiven);
    }
  }

  unsigned misses_ = 0;
  unsigned waits_to_skip_ = 0;
};

}  // namespace fastenv
