// The two places that a Stepper runs: in the caller, and in a worker behind a channel.
#pragma once

#include <memory>
#include <utility>

#include "bridge/stepper.hpp"
#include "core/channel.hpp"
#include "core/shard.hpp"

namespace fastenv {

class LocalShard final : public Shard {
 public:
  explicit LocalShard(std::shared_ptr<Stepper> stepper) : stepper_(std::move(stepper)) {}

  void send(Bytes message) override { message_ = message; }
  void work() override { message_ = stepper_->serve(message_); }
  [[nodiscard]] bool has_message() const override { return true; }
  Bytes receive() override { return message_; }
  int begin_sleep() override { return -1; }
  bool end_sleep(bool /*readable*/) override { return true; }

 private:
  std::shared_ptr<Stepper> stepper_;
  Bytes message_;
};

// Answers requests until the caller hangs up. Calls `on_waiting` once if several envs turn out to
// spend their steps waiting. A negative `home_cpu` leaves placement to the kernel.
void serve(Stepper& stepper, Channel& channel, int home_cpu, const py::object& on_waiting);

}  // namespace fastenv
