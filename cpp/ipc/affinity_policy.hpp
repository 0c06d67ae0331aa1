// Decides whether a worker keeps to its home CPU. For use by one thread.
//
// Homes keep a batch's workers apart. But where another job wants the same CPUs, they make every
// step wait for both jobs, and the kernel places workers better. Such a rival shows as requests
// that lie unread. The worker then roams, for longer each time that its home is still taken.
#pragma once

#include <algorithm>
#include <chrono>

#include "ipc/adaptive_spin.hpp"

namespace fastenv {

class AffinityPolicy {
 public:
  static constexpr auto kPromptAwake = std::chrono::microseconds(30);
  static constexpr auto kPromptAsleep = std::chrono::microseconds(200);
  static constexpr unsigned kLateDebt = 4;
  static constexpr unsigned kMaxDebt = 8 * kLateDebt;
  static constexpr unsigned kFirstAbsence = 2048;  // In requests.
  static constexpr unsigned kLongestAbsence = 32 * kFirstAbsence;

  [[nodiscard]] bool wants_home() const { return requests_away_ == 0; }

  // `unread` is how long a request lay, and `work` how long the one before it took.
  void note_request(Clock::duration unread, Clock::duration work, bool was_asleep) {
    if (requests_away_ != 0) {
      --requests_away_;
    } else if (unread <= (was_asleep ? kPromptAsleep : kPromptAwake) || 4 * unread <= work) {
      debt_ -= std::min(debt_, 1U);
      next_absence_ = debt_ == 0 ? kFirstAbsence : next_absence_;
    } else if (debt_ += kLateDebt; debt_ >= kMaxDebt) {
      debt_ = kMaxDebt / 2;
      requests_away_ = next_absence_;
      next_absence_ = std::min(4 * next_absence_, kLongestAbsence);
    }
  }

 private:
  unsigned debt_ = 0;
  unsigned requests_away_ = 0;
  unsigned next_absence_ = kFirstAbsence;
};

}  // namespace fastenv
