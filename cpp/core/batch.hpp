// The rewards, flags and encoded values of one step or reset, and the rules of autoreset.
// Not thread safe.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "core/ledger.hpp"
#include "core/protocol.hpp"
#include "core/rewards.hpp"
#include "core/wire.hpp"

namespace fastenv {

// One row's part of a reply. A field that was not sent is empty.
struct Record {
  static Record read(Reader& reply) {
    const auto row = reply.get<std::uint32_t>();
    const auto flags = reply.get<std::uint16_t>();
    const auto field = [&](std::uint16_t bit) {
      return (flags & bit) != 0 ? reply.sized() : Bytes();
    };
    // Braces evaluate in order, which is the order on the wire.
    return {.row = row,
            .flags = flags,
            .reward = field(flag::kStepped),
            .own_reward = field(flag::kOwnReward),
            .step_info = field(flag::kStepInfo),
            .final_observation = field(flag::kFinalObservation),
            .reset_info = field(flag::kResetInfo),
            .objects = field(flag::kObjects),
            .result = field(flag::kResult),
            .failure = field(flag::kFailure),
            .notices = field(flag::kNotices)};
  }

  std::uint32_t row = 0;
  std::uint16_t flags = 0;
  Bytes reward, own_reward, step_info, final_observation, reset_info, objects, result, failure,
      notices;
};

struct Rules {
  Autoreset autoreset = Autoreset::kNextStep;
  std::int64_t max_episode_steps = 0;  // 0 means no limit.
  bool defer_resets = false;           // The caller orders same-step resets itself.

  // 1 or 0. It is a sign bit, as the oldest vector instructions cannot compare 64-bit numbers.
  [[nodiscard]] std::uint64_t out_of_time(std::int64_t length) const {
    const std::int64_t limit = max_episode_steps != 0 ? max_episode_steps : INT64_MAX;
    return static_cast<std::uint64_t>(limit - 1 - length) >> 63U;
  }
};

struct Plan {
  Order order;
  std::uint8_t modifiers;
};

struct EndedEpisode {
  std::uint32_t row;
  std::int64_t length;
  double seconds;
  std::size_t reward_at;  // In Batch::ended_rewards.
  std::size_t reward_width;
};

// Values stay encoded until a face decodes them into its own form.
struct RowValues {
  Bytes step_info, final_observation, reset_info, objects;
};

class Batch {
 public:
  Batch(std::size_t rows, Rules batch_rules);

  // What a batch step means for this row.
  [[nodiscard]] Plan plan_step(std::size_t row) const {
    if (ledger.finished[row] != 0) {
      return {.order = rules.autoreset == Autoreset::kDisabled ? Order::kKeep : Order::kReset,
              .modifiers = 0};
    }
    unsigned modifiers = end_modifiers();
    if (rules.out_of_time(ledger.lengths[row] + 1) != 0) {
      modifiers |= modifier::kTruncate;
    }
    return {.order = Order::kStep, .modifiers = static_cast<std::uint8_t>(modifiers)};
  }

  // What follows a step that ends an episode.
  [[nodiscard]] unsigned end_modifiers() const {
    if (rules.autoreset != Autoreset::kSameStep) {
      return 0;
    }
    return modifier::kSendFinal | (rules.defer_resets ? 0U : modifier::kThenReset);
  }

  void clear();

  // Copies a shard's reply into the batch and the ledger. A later reply may add to the same rows.
  void absorb(Bytes reply, double now);

  // In place of a reply: every unfinished row has stepped, and `rewards` and `terminated` hold
  // the results.
  void absorb_steps(double now);

  void absorb_reset(std::size_t row, double now) {
    was_reset[row] = 1;
    ledger.restart(row, now);
  }

  [[nodiscard]] std::size_t rows() const { return values.size(); }

  Rules rules;
  Ledger ledger;
  Rewards rewards;
  std::vector<std::uint8_t> terminated;
  std::vector<std::uint8_t> truncated;
  std::vector<std::uint8_t> was_reset;
  std::vector<RowValues> values;
  bool has_values = false;  // Whether any row has one.
  std::vector<EndedEpisode> ended;
  std::vector<double> ended_rewards;
  std::vector<Record> troubles;  // Records with a failure or notices.

 private:
  void apply(const Record& record, double now);
  void end_episode(std::uint32_t row, double now);

  std::deque<Writer> replies_;  // What `values` and `troubles` point into.
  std::size_t replies_used_ = 0;
};

}  // namespace fastenv
