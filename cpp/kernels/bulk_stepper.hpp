// A batch step on a kernel's envs, with no request for each. For use by one thread at a time.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "batch/batch.hpp"
#include "ipc/wire.hpp"
#include "kernels/kernel.hpp"

namespace fastenv::envs {

// The batch decides what a step means for each row and keeps the accounts; this carries it out.
class BulkStepper {
 public:
  // An observation is encoded as `observation_header` and then its values.
  BulkStepper(std::shared_ptr<Kernel> kernel, Bytes observation_header);

  // Each takes one action per row for the next step, and changes no env. It throws
  // std::invalid_argument if an env that would step cannot take its action.
  void take_choices(const std::int64_t* actions, const Batch& batch);
  void take_reals(const double* actions, const Batch& batch);

  // Fills a cleared batch and its observations. With `resets_are_ordered`, finished envs are left
  // for a request to reset.
  void step(Batch& batch, float* observations, bool resets_are_ordered, double now);

  [[nodiscard]] const Kernel& kernel() const { return *kernel_; }

 private:
  void conclude_episodes(Batch& batch, float* observations, double now);

  std::shared_ptr<Kernel> kernel_;
  std::vector<std::byte> observation_header_;
  std::vector<std::size_t> reset_rows_;
  Writer reply_;
};

}  // namespace fastenv::envs
