#include "batch/batch.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "batch/flags.hpp"

namespace fastenv {
namespace {

template <typename Sent, typename Kept>
void read_column(Bytes sent, std::span<Kept> column) {
  if (sent.size() != column.size() * sizeof(Sent)) {
    throw MalformedMessage();
  }
  for (std::size_t row = 0; row < column.size(); ++row) {
    Sent value{};
    std::memcpy(&value, &sent[row * sizeof(Sent)], sizeof(Sent));
    column[row] = value;
  }
}

}  // namespace

Batch::Batch(std::size_t rows, Rules batch_rules)
    : rules(batch_rules),
      ledger(rows),
      rewards(rows),
      terminated(rows),
      truncated(rows),
      was_reset(rows),
      values(rows) {}

void Batch::assign_rows(std::vector<std::uint32_t> first_rows, bool are_blocks) {
  const bool rise =
      std::ranges::adjacent_find(first_rows, std::greater_equal()) == first_rows.end();
  if (first_rows.size() < 2 || first_rows.front() != 0 || !rise) {
    throw std::invalid_argument("every env needs at least one row");
  }
  *this = Batch(first_rows.back(), rules);
  games_.emplace(first_rows.size() - 1);
  block_values.resize(are_blocks ? first_rows.size() - 1 : 0);
  first_rows_ = std::move(first_rows);
}

void Batch::clear_rows_of(std::size_t env) {
  for (std::size_t row = first_row(env); row < first_row(env + 1); ++row) {
    rewards.clear(row);
    terminated[row] = truncated[row] = was_reset[row] = 0;
    values[row] = {};
  }
}

void Batch::clear() {
  if (!has_blocks()) {  // Each writes all of its own.
    rewards.clear();
  }
  std::ranges::fill(terminated, 0);
  std::ranges::fill(truncated, 0);
  std::ranges::fill(was_reset, 0);
  if (has_values) {
    std::ranges::fill(values, RowValues());
    has_values = false;
  }
  if (std::exchange(has_block_values, false)) {
    std::ranges::fill(block_values, RowValues());
  }
  ended.clear();
  ended_rewards.clear();
  errors.clear();
  replies_used_ = 0;
}

// Of a block's long reply, only what is needed later is copied.
void Batch::absorb(Bytes reply, double now) {
  absorb_in_place(has_blocks() ? reply : kept(reply), now);
}

Bytes Batch::kept(Bytes bytes) {
  if (replies_used_ == replies_.size()) {
    replies_.emplace_back();
  }
  Writer& copy = replies_[replies_used_++];
  copy.rewind();
  copy.append(bytes.data(), bytes.size());
  return copy.bytes();
}

// Flattened, so that a record's fields stay in registers.
[[gnu::flatten]] bool Batch::absorb_in_place(Bytes records, double now) {
  unsigned seen = 0;
  for (Reader rest(records); !rest.done();) {
    const Reader again = rest;
    const Record record = Record::read(rest);
    seen |= record.flags;
    if ((record.flags & flag::kGame) != 0) {
      apply_to_game(record, now);
      if (has_blocks()) {
        apply_to_block(again, now);
      }
    } else {
      apply(record, now);
    }
    if ((record.flags & (unsigned{flag::kFailure} | flag::kWarnings)) != 0) {
      note_error(again);
    }
  }
  return (seen & flag::kFailure) != 0;
}

[[gnu::noinline]] void Batch::note_error(Reader unread) {
  Reader record(has_blocks() ? kept(unread.rest()) : unread.rest());
  errors.push_back(Record::read(record));
}

void Batch::absorb_steps(double now) {
  ledger.step_unfinished(0, rewards.values());
  // Copies, since a store of a byte could change any member, and the loop would not be vectorised.
  const Rules limits = rules;
  const std::span<const std::int64_t> lengths = ledger.lengths;
  const std::span<const std::uint8_t> finished = ledger.finished;
  const std::span<std::uint8_t> is_cut = truncated;
  for (std::size_t row = 0; row < is_cut.size(); ++row) {
    is_cut[row] =
        static_cast<std::uint8_t>(limits.out_of_time(lengths[row]) & (finished[row] ^ 1U));
  }
  for_each_flagged(terminated, truncated,
                   [&](std::size_t row) { end_episode(static_cast<std::uint32_t>(row), now); });
}

void Batch::apply(const Record& record, double now) {
  const std::uint32_t row = record.row;
  if (row >= rows()) {
    throw MalformedMessage();
  }
  const auto has = [&](unsigned bits) { return (record.flags & bits) != 0; };
  if (has(flag::kStepped)) {
    if (!record.reward.empty()) {
      rewards.set(row, record.reward);
    }
    ledger.step(row, has(flag::kOwnReward) ? record.own_reward : record.reward);
    if (has(flag::kTerminated | flag::kTruncated)) {
      terminated[row] = has(flag::kTerminated) ? 1 : 0;
      truncated[row] = has(flag::kTruncated) ? 1 : 0;
      end_episode(row, now);
    }
  }
  if (has(flag::kReset)) {
    absorb_reset(row, now);
    ledger.finished[row] = has(flag::kAbsent) ? 1 : 0;
  }
  if (has(unsigned{flag::kStepInfo} | flag::kFinalObservation | flag::kResetInfo |
          flag::kObjects)) {
    const auto keep = [](Bytes& own, Bytes sent) { own = sent.empty() ? own : sent; };
    keep(values[row].step_info, record.step_info);
    keep(values[row].final_observation, record.final_observation);
    keep(values[row].reset_info, record.reset_info);
    keep(values[row].objects, record.objects);
    has_values = true;
  }
}

void Batch::apply_to_game(const Record& record, double now) {
  if (!games_ || record.row >= games_->lengths.size()) {
    throw MalformedMessage();
  }
  if ((record.flags & flag::kStepped) != 0) {
    games_->step(record.row, {});
  }
  if ((record.flags & flag::kTerminated) != 0) {
    games_->finish(record.row);
  }
  if ((record.flags & flag::kReset) != 0) {
    games_->restart(record.row, now);
  }
}

[[gnu::noinline]] void Batch::apply_to_block(Reader unread, double now) {
  const Record record = Record::read(unread);
  const std::size_t first = first_row(record.row);
  const std::size_t count = rows_of(record.row);
  const auto own_rewards = rewards.scalars().subspan(first, count);
  if ((record.flags & flag::kStepped) != 0) {
    Reader step(record.reward);
    if (const int type = step.get<std::uint8_t>(); (record.flags & flag::kTerminated) == 0) {
      reward_types.insert(type);
    }
    const Bytes reals = step.sized();
    if (reals.size() == count * sizeof(float)) {
      read_column<float>(reals, own_rewards);
    } else {
      read_column<double>(reals, own_rewards);
    }
    ledger.step_unfinished(first, own_rewards);
    const auto is_terminated = std::span(terminated).subspan(first, count);
    const auto is_truncated = std::span(truncated).subspan(first, count);
    read_column<std::uint8_t>(step.take(count), is_terminated);
    read_column<std::uint8_t>(step.take(count), is_truncated);
    // For a finished row this step was a reset, unless it is flagged again.
    const auto is_finished = std::span(ledger.finished).subspan(first, count);
    for_each_flagged(is_finished, is_finished, [&](std::size_t index) {
      if (is_terminated[index] == 0 && is_truncated[index] == 0) {
        absorb_reset(first + index, now);
      }
    });
    for_each_flagged(is_terminated, is_truncated, [&](std::size_t index) {
      if (is_finished[index] == 0) {
        end_episode(static_cast<std::uint32_t>(first + index), now);
      }
      if (rules.autoreset == Autoreset::kSameStep) {
        absorb_reset(first + index, now);
      }
    });
    block_values[record.row].step_info = kept(record.step_info);
  }
  if ((record.flags & flag::kReset) != 0) {
    std::ranges::fill(own_rewards, 0.0);
    Reader rest(record.result);
    rest.take(2 * sizeof(std::uint32_t));
    const std::span mask(reinterpret_cast<const std::uint8_t*>(rest.take(count).data()), count);
    for_each_flagged(mask, mask, [&](std::size_t index) { absorb_reset(first + index, now); });
    block_values[record.row].reset_info = kept(record.reset_info);
  }
  has_block_values = has_block_values || !record.step_info.empty() || !record.reset_info.empty();
}

void Batch::end_episode(std::uint32_t row, double now) {
  ledger.finish(row);
  ended.push_back({.row = row,
                   .length = ledger.lengths[row],
                   .seconds = now - ledger.starts[row],
                   .reward_at = ended_rewards.size(),
                   .reward_width = ledger.returns.width()});
  const auto total = ledger.returns.of(row);
  ended_rewards.insert(ended_rewards.end(), total.begin(), total.end());
}

}  // namespace fastenv
