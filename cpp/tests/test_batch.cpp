#include <cstdint>
#include <random>
#include <stdexcept>
#include <vector>

#include "batch/batch.hpp"
#include "tests/check.hpp"

using namespace fastenv;
using namespace fastenv::testing;

namespace {

Writer stepped(std::uint32_t row, const std::vector<double>& reward, unsigned flags = 0) {
  Writer reply;
  reply.put(row);
  reply.put(static_cast<std::uint16_t>(flags | flag::kStepped));
  reply.sized([&] { reply.append(reward.data(), reward.size() * sizeof(double)); });
  return reply;
}

void an_episode_is_summed_counted_and_timed() {
  Batch batch(2, {.autoreset = Autoreset::kSameStep});
  batch.ledger.restart(1, 10.0);
  batch.absorb(stepped(1, {0.5}).bytes(), 11.0);
  batch.clear();
  batch.absorb(stepped(1, {2.0}, flag::kTerminated | flag::kReset).bytes(), 13.0);
  check(batch.rewards.of(1)[0] == 2.0 && batch.rewards.of(0)[0] == 0.0);
  check(batch.terminated[1] == 1 && batch.truncated[1] == 0 && batch.was_reset[1] == 1);
  check(batch.ended.size() == 1 && batch.ended[0].length == 2 && batch.ended[0].seconds == 3.0);
  check(batch.ended_rewards == std::vector{2.5});
  const Ledger& ledger = batch.ledger;
  check(ledger.returns.of(1)[0] == 0.0 && ledger.lengths[1] == 0 && ledger.indices[1] == 1);
  check(ledger.counts == std::vector<std::int64_t>{0, 1} && ledger.total_steps == 2);
}

void each_mode_plans_its_own_autoreset() {
  const auto after_end = [](Autoreset mode) {
    Batch batch(1, {.autoreset = mode});
    batch.absorb(stepped(0, {1.0}, flag::kTruncated).bytes(), 0.0);
    return batch.plan_step(0).command;
  };
  check(after_end(Autoreset::kNextStep) == Command::kReset);
  check(after_end(Autoreset::kDisabled) == Command::kKeep);
  check(Batch(1, {.autoreset = Autoreset::kSameStep}).plan_step(0).modifiers ==
        (modifier::kSendFinal | modifier::kThenReset));
  check(
      Batch(1, {.autoreset = Autoreset::kSameStep, .defer_resets = true}).plan_step(0).modifiers ==
      modifier::kSendFinal);
}

void the_time_limit_falls_on_the_last_step() {
  Batch batch(1, {.max_episode_steps = 2});
  check(batch.plan_step(0).modifiers == 0);
  batch.absorb(stepped(0, {1.0}).bytes(), 0.0);
  check(batch.plan_step(0).modifiers == modifier::kTruncate);
}

void the_first_reward_fixes_the_width() {
  Batch batch(2, {});
  batch.absorb(stepped(1, {1.0, 2.0}).bytes(), 0.0);
  batch.absorb(stepped(1, {1.0, 2.0}).bytes(), 0.0);
  check(batch.ledger.returns.width() == 2 && batch.ledger.returns.of(1)[1] == 4.0);
  check(throws<std::invalid_argument>([&] { batch.absorb(stepped(0, {1.0}).bytes(), 0.0); }));
}

void damaged_replies_are_refused_or_stay_in_bounds() {
  std::mt19937 random(1);  // NOLINT(*-msc32-c,*-msc51-cpp,*-random-generator-seed): seeded.
  int refused = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    Writer reply = stepped(1, {1.0}, flag::kTerminated);
    reply.patch(random() % reply.size(), static_cast<std::uint8_t>(random()));
    Batch batch(2, {});
    refused += throws<MalformedMessage>([&] { batch.absorb(reply.bytes(), 0.0); }) ? 1 : 0;
  }
  check(refused > 0);
}

}  // namespace

int main() {
  return run({an_episode_is_summed_counted_and_timed, each_mode_plans_its_own_autoreset,
              the_time_limit_falls_on_the_last_step, the_first_reward_fixes_the_width,
              damaged_replies_are_refused_or_stay_in_bounds});
}
