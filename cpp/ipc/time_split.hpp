// Where the main process's time goes, and what the shards did meanwhile. Not thread safe.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "ipc/adaptive_spin.hpp"
#include "ipc/protocol.hpp"

namespace fastenv {

class TimeSplit {
 public:
  enum class Phase : std::uint8_t { kUser, kOwn, kWaiting };

  // Sums over rounds, in seconds.
  struct Work {
    double total = 0;          // Of all shards.
    double mean = 0;           // Of the mean shard.
    double mean_resets = 0;    // The part of that spent in resets.
    double slowest = 0;        // Of the slowest shard.
    double slowest_steps = 0;  // Of the shard that would be slowest if resets took no time.
    std::uint64_t rounds = 0;
  };

  // Returns when the phase began. The first call starts the clock.
  double enter(Phase next) {
    if (next == phase_ && since_ != 0) {
      return since_;
    }
    const double now = seconds_now();
    spent_.at(static_cast<std::size_t>(phase_)) += since_ == 0 ? 0 : now - since_;
    phase_ = next;
    since_ = now;
    return now;
  }

  void add_to_round(Effort effort) {
    round_.total += effort.seconds;
    round_.mean_resets += effort.reset_seconds;
    round_.slowest = std::max<double>(round_.slowest, effort.seconds);
    round_.slowest_steps =
        std::max<double>(round_.slowest_steps, effort.seconds - effort.reset_seconds);
    ++round_.rounds;
  }

  // With `shards` 0, the mean is over those that were added.
  void end_round(std::size_t shards = 0) {
    if (round_.rounds == 0) {
      return;
    }
    const auto count = static_cast<double>(shards == 0 ? round_.rounds : shards);
    work_.total += round_.total;
    work_.mean += round_.total / count;
    work_.mean_resets += round_.mean_resets / count;
    work_.slowest += round_.slowest;
    work_.slowest_steps += round_.slowest_steps;
    ++work_.rounds;
    latest_slowest_ = round_.slowest;
    round_ = {};
  }

  [[nodiscard]] double seconds(Phase phase) const {
    return spent_.at(static_cast<std::size_t>(phase));
  }
  [[nodiscard]] const Work& work() const { return work_; }
  [[nodiscard]] double latest_slowest() const { return latest_slowest_; }

 private:
  Phase phase_ = Phase::kUser;
  double since_ = 0;
  std::array<double, 3> spent_{};
  Work round_;
  Work work_;
  double latest_slowest_ = 0;
};

}  // namespace fastenv
