#include "core/batch.hpp"

#include <algorithm>

#include "core/flags.hpp"

namespace fastenv {

Batch::Batch(std::size_t rows, Rules batch_rules)
    : rules(batch_rules),
      ledger(rows),
      rewards(rows),
      terminated(rows),
      truncated(rows),
      was_reset(rows),
      values(rows) {}

void Batch::clear() {
  rewards.clear();
  std::ranges::fill(terminated, 0);
  std::ranges::fill(truncated, 0);
  std::ranges::fill(was_reset, 0);
  if (has_values) {
    std::ranges::fill(values, RowValues());
    has_values = false;
  }
  ended.clear();
  ended_rewards.clear();
  troubles.clear();
  replies_used_ = 0;
}

void Batch::absorb(Bytes reply, double now) {
  if (replies_used_ == replies_.size()) {
    replies_.emplace_back();
  }
  Writer& copy = replies_[replies_used_++];
  copy.rewind();
  copy.append(reply.data(), reply.size());
  for (Reader records(copy.bytes()); !records.done();) {
    apply(Record::read(records), now);
  }
}

void Batch::absorb_steps(double now) {
  ledger.step_unfinished(rewards.values());
  // Copies, since a store of a byte could change any member, and the loop would not be vectorised.
  const Rules limits = rules;
  const std::span<const std::int64_t> lengths = ledger.lengths;
  const std::span<const std::uint8_t> rests = ledger.finished;
  const std::span<std::uint8_t> is_cut = truncated;
  for (std::size_t row = 0; row < is_cut.size(); ++row) {
    is_cut[row] = static_cast<std::uint8_t>(limits.out_of_time(lengths[row]) & (rests[row] ^ 1U));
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
  }
  if (has(unsigned{flag::kStepInfo} | flag::kFinalObservation | flag::kResetInfo |
          flag::kObjects)) {
    const auto keep = [](Bytes& kept, Bytes sent) { kept = sent.empty() ? kept : sent; };
    keep(values[row].step_info, record.step_info);
    keep(values[row].final_observation, record.final_observation);
    keep(values[row].reset_info, record.reset_info);
    keep(values[row].objects, record.objects);
    has_values = true;
  }
  if (has(flag::kFailure | flag::kNotices)) {
    troubles.push_back(record);
  }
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
