// The episode accounts of a batch, as contiguous arrays with one entry per row. Not thread safe.
#pragma once

#include <cstdint>
#include <vector>

#include "batch/rewards.hpp"

namespace fastenv {

// The ledger lives in the main process and is fed whole replies, so a worker's death cannot tear
// it.
struct Ledger {
  explicit Ledger(std::size_t rows)
      : returns(rows), lengths(rows), counts(rows), indices(rows), starts(rows), finished(rows) {}

  // An empty reward counts as zero.
  void step(std::size_t row, Bytes reward) {
    if (!reward.empty()) {
      returns.add(row, reward);
    }
    ++lengths[row];
    ++total_steps;
  }

  // As step(), for the unfinished rows from `first` on. The others are reset or earn nothing.
  void step_unfinished(std::size_t first, std::span<const double> rewards) {
    const std::span<double> totals = returns.scalars().subspan(first, rewards.size());
    const std::span<std::int64_t> steps = std::span(lengths).subspan(first);
    const std::span<const std::uint8_t> is_finished = std::span(finished).subspan(first);
    std::uint32_t skipped = 0;
    for (std::size_t row = 0; row < totals.size(); ++row) {
      totals[row] += rewards[row];
      steps[row] += is_finished[row] ^ 1U;
      skipped += is_finished[row];
    }
    total_steps += std::ssize(totals) - skipped;
  }

  void finish(std::size_t row) {
    finished[row] = 1;
    ++counts[row];
    ++total_episodes;
  }

  // A reset of an episode that had no step begins the same episode again.
  [[nodiscard]] std::int64_t next_index(std::size_t row) const {
    return indices[row] + (lengths[row] > 0 ? 1 : 0);
  }

  void restart(std::size_t row, double now) {
    indices[row] = next_index(row);
    returns.clear(row);
    lengths[row] = 0;
    starts[row] = now;
    finished[row] = 0;
  }

  Rewards returns;                     // Of the current episode, until its env is reset.
  std::vector<std::int64_t> lengths;   // Likewise.
  std::vector<std::int64_t> counts;    // Episodes finished.
  std::vector<std::int64_t> indices;   // Which of its env's episodes the current one is, from 0.
  std::vector<double> starts;          // When it began, in seconds.
  std::vector<std::uint8_t> finished;  // Whether it has ended and awaits a reset.
  std::int64_t total_steps = 0;
  std::int64_t total_episodes = 0;
};

}  // namespace fastenv
