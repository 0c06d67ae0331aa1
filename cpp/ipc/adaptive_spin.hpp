// Waiting for a short time without sleeping. For use by one thread.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>

namespace fastenv {

using Clock = std::chrono::steady_clock;

// The same in every process of a machine.
inline double seconds_now() {
  return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
}

// Waking an idle CPU costs more than a fast batch step, so a waiter first polls. It yields between
// polls, as the process that it waits for may need this very CPU.
//
// Polling pays some microseconds when it works. It wastes a millisecond of CPU when nothing comes,
// and loses a whole time slice when the yield goes to a busy stranger. So misses build up a debt
// that hits pay off slowly, and a waiter in debt sleeps at once, for a growing number of waits.
class AdaptiveSpin {
 public:
  static constexpr auto kBudget = std::chrono::milliseconds(1);
  static constexpr unsigned kMissDebt = 16;
  static constexpr unsigned kMissesForgiven = 2;
  static constexpr unsigned kMaxDoublings = 10;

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
      // Lateness counts first: a yield to a stranger returns late, with the answer there.
      if (Clock::now() > give_up) {
        note_miss();
        return ready();
      }
      if (ready()) {
        debt_ -= std::min(debt_, 1U);
        return true;
      }
    }
  }

 private:
  void note_miss() {
    debt_ = std::min(debt_ + kMissDebt, (kMissesForgiven + kMaxDoublings) * kMissDebt);
    if (const unsigned misses = debt_ / kMissDebt; misses > kMissesForgiven) {
      waits_to_skip_ = 1U << (misses - kMissesForgiven);
    }
  }

  unsigned debt_ = 0;
  unsigned waits_to_skip_ = 0;
};

}  // namespace fastenv
