// Waiting for a short time without sleeping. For use by one thread.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <utility>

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
class Patience {
 public:
  static constexpr auto kBudget = std::chrono::milliseconds(1);
  static constexpr auto kSpin = std::chrono::microseconds(40);
  static constexpr unsigned kMissDebt = 16;
  static constexpr unsigned kMissesForgiven = 2;
  static constexpr unsigned kMaxDoublings = 10;

  // Returns whether `ready` came true. If not, the waiter should sleep.
  template <typename Ready>
  bool poll(const Ready& ready) {
    return poll(ready, [] { return false; });
  }

  // While `may_spin`, which is once in a wait and briefly, it does not even yield.
  template <typename Ready, typename MaySpin>
  bool poll(const Ready& ready, const MaySpin& may_spin) {
    if (ready()) {
      return true;
    }
    if (waits_to_skip_ > 0) {
      --waits_to_skip_;
      return false;
    }
    auto now = Clock::now();
    const auto give_up = now + kBudget;
    bool has_spun = false;
    for (;;) {
      if (!has_spun && may_spin()) {
        has_spun = true;
        for (const auto end = now + kSpin; Clock::now() < end && !ready();) {
        }
      } else {
        sched_yield();
      }
      const auto before = std::exchange(now, Clock::now());
      // Lateness counts first: a yield to a stranger returns late, with the answer there.
      if (now > give_up) {
        lost_cpu_ = 4 * (now - before) > kBudget;
        note_miss();
        return ready();
      }
      if (ready()) {
        debt_ -= std::min(debt_, 1U);
        return true;
      }
    }
  }

  // Whether polls keep missing because something else takes this CPU.
  [[nodiscard]] bool is_crowded() const { return lost_cpu_ && debt_ > kMissesForgiven * kMissDebt; }

 private:
  void note_miss() {
    debt_ = std::min(debt_ + kMissDebt, (kMissesForgiven + kMaxDoublings) * kMissDebt);
    if (const unsigned misses = debt_ / kMissDebt; misses > kMissesForgiven) {
      waits_to_skip_ = 1U << (misses - kMissesForgiven);
    }
  }

  bool lost_cpu_ = false;  // In the last miss.
  unsigned debt_ = 0;
  unsigned waits_to_skip_ = 0;
};

}  // namespace fastenv
