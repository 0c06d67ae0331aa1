#include "kernels/bulk_stepper.hpp"

#include <bit>
#include <cmath>
#include <stdexcept>
#include <string>
#include <utility>

#include "batch/flags.hpp"

namespace fastenv::envs {
namespace {

// The action of an env that does not step is ignored, as a Python env's would be.
template <typename Action, typename IsValid>
void refuse_invalid(const Action* actions, const Batch& batch, const IsValid& is_valid,
                    const std::string& wanted) {
  for (std::size_t row = 0; row < batch.rows(); ++row) {
    if (!is_valid(actions[row]) && batch.plan_step(row).command == Command::kStep) {
      throw std::invalid_argument("the action for env " + std::to_string(row) + " is " +
                                  std::to_string(actions[row]) + "; give " + wanted);
    }
  }
}

}  // namespace

BulkStepper::BulkStepper(std::shared_ptr<Kernel> kernel, Bytes observation_header)
    : kernel_(std::move(kernel)),
      observation_header_(observation_header.begin(), observation_header.end()) {}

// In both, doubt gathers in a sign bit, which keeps the loop vectorised.
void BulkStepper::take_choices(const std::int64_t* actions, const Batch& batch) {
  const std::span<double> taken = kernel_->actions();
  const auto last = static_cast<std::uint64_t>(kernel_->choices() - 1);
  std::uint64_t doubt = 0;
  for (std::size_t row = 0; row < taken.size(); ++row) {
    const auto action = static_cast<std::uint64_t>(actions[row]);
    doubt |= action | (last - action);
    taken[row] = static_cast<std::int32_t>(action);
  }
  if (doubt >> 63U != 0) {
    refuse_invalid(
        actions, batch,
        [&](std::int64_t action) { return static_cast<std::uint64_t>(action) <= last; },
        "a whole number from 0 to " + std::to_string(last));
  }
}

void BulkStepper::take_reals(const double* actions, const Batch& batch) {
  constexpr std::uint64_t kExponentUnit = std::uint64_t{1} << 52U;
  const std::span<double> taken = kernel_->actions();
  std::uint64_t doubt = 0;
  for (std::size_t row = 0; row < taken.size(); ++row) {
    doubt |= std::bit_cast<std::uint64_t>(std::fabs(actions[row])) + kExponentUnit;
    taken[row] = actions[row];
  }
  if (doubt >> 63U != 0) {
    refuse_invalid(
        actions, batch, [](double action) { return std::isfinite(action); }, "a finite number");
  }
}

void BulkStepper::step(Batch& batch, float* observations, bool resets_are_ordered, double now) {
  const std::span<double> actions = kernel_->actions();
  reset_rows_.clear();
  for_each_flagged(batch.ledger.finished, batch.ledger.finished, [&](std::size_t row) {
    actions[row] = Kernel::kRest;
    if (!resets_are_ordered && batch.plan_step(row).command == Command::kReset) {
      __builtin_prefetch(&kernel_->generator(row));
      reset_rows_.push_back(row);
    }
  });
  for (const std::size_t row : reset_rows_) {
    kernel_->reset(row);
  }
  kernel_->step({.observations = observations,
                 .rewards = batch.rewards.scalars().data(),
                 .terminated = batch.terminated.data()});
  batch.absorb_steps(now);
  for (const std::size_t row : reset_rows_) {
    batch.absorb_reset(row, now);
  }
  conclude_episodes(batch, observations, now);
}

void BulkStepper::conclude_episodes(Batch& batch, float* observations, double now) {
  const unsigned modifiers = batch.end_modifiers();
  if ((modifiers & modifier::kSendFinal) == 0) {
    return;
  }
  const bool resets = (modifiers & modifier::kThenReset) != 0;
  const std::size_t size = kernel_->observation_size();
  reply_.rewind();
  for (const EndedEpisode& ended : batch.ended) {
    reply_.put(ended.row);
    reply_.put<std::uint16_t>(resets ? flag::kFinalObservation | flag::kReset
                                     : flag::kFinalObservation);
    reply_.sized([&] {
      reply_.append(observation_header_.data(), observation_header_.size());
      reply_.append(observations + (ended.row * size), size * sizeof(float));
    });
    if (resets) {
      kernel_->reset(ended.row);
      kernel_->observe(ended.row, observations + (ended.row * size));
    }
  }
  batch.absorb(reply_.bytes(), now);
}

}  // namespace fastenv::envs
