#include <cmath>
#include <memory>
#include <stdexcept>
#include <vector>

#include "batch/flags.hpp"
#include "kernels/bulk_stepper.hpp"
#include "kernels/maths.hpp"
#include "tests/check.hpp"

using namespace fastenv;
using namespace fastenv::testing;

namespace {

using envs::BulkStepper;
using envs::Generator;
using envs::Kernel;

void direction_agrees_with_the_library() {
  Generator generator({1, 2, 3, 5});
  for (const double range : {1e-3, 1.0, 30.0, 1e4, 1e8}) {
    for (int draw = 0; draw < 20000; ++draw) {
      const double angle = generator.uniform(-range, range);
      const envs::Direction found = envs::direction(angle);
      check(std::fabs(found.sin - std::sin(angle)) < 2e-15);
      check(std::fabs(found.cos - std::cos(angle)) < 2e-15);
    }
  }
}

void flagged_rows_are_found_in_order() {
  Generator generator({1, 2, 3, 5});
  for (std::size_t rows = 0; rows < 200; ++rows) {
    std::vector<std::uint8_t> some(rows);
    std::vector<std::uint8_t> others(rows);
    std::vector<std::size_t> expected;
    for (std::size_t row = 0; row < rows; ++row) {
      some[row] = generator.uniform(0, 1) < 0.3 ? 1 : 0;
      others[row] = generator.uniform(0, 1) < 0.3 ? 1 : 0;
      if (some[row] + others[row] != 0) {
        expected.push_back(row);
      }
    }
    std::vector<std::size_t> found;
    for_each_flagged(some, others, [&](std::size_t row) { found.push_back(row); });
    check(found == expected);
  }
}

// The bytes of all that a few steps give, across an autoreset.
std::vector<std::byte> rollout(const std::shared_ptr<Kernel>& kernel, Autoreset autoreset) {
  const std::size_t rows = kernel->rows();
  Batch batch(rows, {.autoreset = autoreset, .max_episode_steps = 3});
  BulkStepper stepper(kernel, bytes_of("header"));
  for (std::size_t row = 0; row < rows; ++row) {
    kernel->generator(row) = Generator({row, 7, 0, 1});
    kernel->reset(row);
  }
  Generator generator({1, 2, 3, 5});
  std::vector<float> observations(rows * kernel->observation_size());
  std::vector<double> actions(rows);
  Writer seen;
  for (int step = 0; step < 6; ++step) {
    for (double& action : actions) {
      action = std::floor(generator.uniform(0, 2));
    }
    stepper.take_reals(actions.data(), batch);
    batch.clear();
    stepper.step(batch, observations.data(), false, 0);
    seen.append(observations.data(), std::span(observations).size_bytes());
    seen.append(batch.rewards.values().data(), batch.rewards.values().size_bytes());
    seen.append(batch.truncated.data(), rows);
  }
  const std::int64_t steps = autoreset == Autoreset::kSameStep ? 6 : 5;
  check(batch.ledger.total_steps == steps * static_cast<std::int64_t>(rows));
  for (std::size_t row = 0; row < rows; ++row) {
    const std::vector<double> state = kernel->state(row);
    seen.append(state.data(), std::span(state).size_bytes());
  }
  return {seen.bytes().begin(), seen.bytes().end()};
}

void instruction_sets_give_the_same_bits() {
  for (const char* model :
       {"CartPole", "Pendulum", "Acrobot", "MountainCar", "MountainCarContinuous"}) {
    const auto with = [&](std::string_view set) {
      return rollout(std::make_shared<Kernel>(model, 1, 101, set, 1), Autoreset::kSameStep);
    };
    for (const std::string_view set : envs::instruction_sets()) {
      check(with(set) == with("portable"));
    }
  }
}

void threads_change_nothing() {
  const auto make = [](std::size_t rows, std::size_t threads) {
    return std::make_shared<Kernel>("Acrobot", 0, rows, envs::instruction_sets().front(), threads);
  };
  const auto threaded = make(3077, 8);
  check(threaded->threads() == 3 && make(64, 8)->threads() == 1);
  check(rollout(threaded, Autoreset::kNextStep) == rollout(make(3077, 1), Autoreset::kNextStep));
}

void bad_arguments_are_refused() {
  check(throws<std::invalid_argument>([] { Kernel("Pong", 0, 1, "portable", 1); }));
  check(throws<std::invalid_argument>([] { Kernel("CartPole", 0, 1, "mmx", 1); }));
  Kernel kernel("CartPole", 0, 3, "portable", 1);
  check(throws<std::out_of_range>([&] { kernel.reset(3); }));
  check(throws<std::invalid_argument>([&] { kernel.set_state(0, std::vector<double>(5)); }));
}

}  // namespace

int main() {
  return run({direction_agrees_with_the_library, flagged_rows_are_found_in_order,
              instruction_sets_give_the_same_bits, threads_change_nothing,
              bad_arguments_are_refused});
}
