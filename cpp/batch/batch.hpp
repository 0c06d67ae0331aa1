// The rewards, flags and encoded values of one step or reset, and the rules of autoreset.
// Not thread safe.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <set>
#include <vector>

#include "batch/ledger.hpp"
#include "batch/rewards.hpp"
#include "ipc/protocol.hpp"
#include "ipc/wire.hpp"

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
            .warnings = field(flag::kWarnings)};
  }

  std::uint32_t row = 0;
  std::uint16_t flags = 0;
  Bytes reward, own_reward, step_info, final_observation, reset_info, objects, result, failure,
      warnings;
};

struct Rules {
  Autoreset autoreset = Autoreset::kNextStep;
  std::int64_t max_episode_steps = 0;  // 0 means no limit.
  bool defer_resets = false;           // The scheduler sends same-step resets itself.

  // 1 or 0, taken from the top bit of a difference, as the oldest vector instructions cannot
  // compare 64-bit numbers.
  [[nodiscard]] std::uint64_t out_of_time(std::int64_t length) const {
    const std::int64_t limit = max_episode_steps != 0 ? max_episode_steps : INT64_MAX;
    return static_cast<std::uint64_t>(limit - 1 - length) >> 63U;
  }
};

struct Plan {
  Command command;
  std::uint8_t modifiers;
};

struct EndedEpisode {
  std::uint32_t row;
  std::int64_t length;
  double seconds;
  std::size_t reward_at;  // In Batch::ended_rewards.
  std::size_t reward_width;
};

// Values stay encoded until they are collected in an API's form.
struct RowValues {
  Bytes step_info, final_observation, reset_info, objects;
};

// The rows that are handed out: all of a batch's, or some in a given order.
class Selection {
 public:
  explicit Selection(std::size_t all) : size_(all) {}
  explicit Selection(std::span<const std::int64_t> rows) : size_(rows.size()), rows_(rows) {}

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool is_whole() const { return rows_.empty(); }
  std::size_t operator[](std::size_t position) const {
    return is_whole() ? position : static_cast<std::size_t>(rows_[position]);
  }

 private:
  std::size_t size_;
  std::span<const std::int64_t> rows_;
};

class Batch {
 public:
  Batch(std::size_t rows, Rules batch_rules);

  // Env i owns the rows from `first_rows[i]` up to the next entry. Every env is then a game, or
  // every env a block: a game that resets its own rows, and so is only over if it is aborted.
  void assign_rows(std::vector<std::uint32_t> first_rows, bool are_blocks);

  [[nodiscard]] bool has_games() const { return games_.has_value(); }
  [[nodiscard]] bool has_blocks() const { return !block_values.empty(); }
  [[nodiscard]] std::size_t first_row(std::size_t env) const {
    return games_ ? first_rows_[env] : env;
  }
  [[nodiscard]] std::size_t rows_of(std::size_t env) const {
    return first_row(env + 1) - first_row(env);
  }
  // The accounts that decide on resets and time limits. A game's has no rewards.
  [[nodiscard]] const Ledger& env_ledger() const { return games_ ? *games_ : ledger; }

  // What a batch step means for this env.
  [[nodiscard]] Plan plan_step(std::size_t env) const {
    const Ledger& accounts = env_ledger();
    if (accounts.finished[env] != 0) {
      return {.command = rules.autoreset == Autoreset::kDisabled ? Command::kKeep : Command::kReset,
              .modifiers = 0};
    }
    unsigned modifiers = end_modifiers();
    if (rules.out_of_time(accounts.lengths[env] + 1) != 0) {
      modifiers |= modifier::kTruncate;
    }
    return {.command = Command::kStep, .modifiers = static_cast<std::uint8_t>(modifiers)};
  }

  // What follows a step that ends an episode.
  [[nodiscard]] unsigned end_modifiers() const {
    if (rules.autoreset != Autoreset::kSameStep) {
      return 0;
    }
    return modifier::kSendFinal | (rules.defer_resets ? 0U : modifier::kThenReset);
  }

  void clear();
  void clear_rows_of(std::size_t env);

  // Copies a shard's reply into the batch and the ledger. A later reply may add to the same rows.
  void absorb(Bytes reply, double now);
  // Likewise, for bytes that outlive the rows' use. Returns whether any env failed.
  bool absorb_in_place(Bytes records, double now);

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
  std::vector<RowValues> block_values;
  bool has_block_values = false;
  std::set<int> reward_types;  // NumPy's numbers for those that blocks have ever given.
  std::vector<EndedEpisode> ended;
  std::vector<double> ended_rewards;
  std::vector<Record> errors;  // Records with a failure or warnings.

 private:
  void apply(const Record& record, double now);
  void apply_to_game(const Record& record, double now);
  void apply_to_block(Reader unread, double now);
  void note_error(Reader unread);
  Bytes kept(Bytes bytes);  // A copy that lasts until clear().
  void end_episode(std::uint32_t row, double now);

  std::vector<std::uint32_t> first_rows_;
  std::optional<Ledger> games_;
  std::deque<Writer> replies_;  // What `values` and `errors` point into.
  std::size_t replies_used_ = 0;
};

}  // namespace fastenv
