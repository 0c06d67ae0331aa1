// The two places that a Stepper runs: in the caller, and in a worker behind a channel.
#pragma once

#include <deque>
#include <memory>
#include <utility>

#include "bridge/stepper.hpp"
#include "core/channel.hpp"
#include "core/shard.hpp"

namespace fastenv {

class LocalShard final : public Shard {
 public:
  explicit LocalShard(std::shared_ptr<Stepper> stepper) : stepper_(std::move(stepper)) {}

  void send(Bytes message) override;
  void work() override;
  [[nodiscard]] std::size_t messages() const override { return unread_; }
  Bytes receive() override;
  int begin_sleep(std::size_t /*count*/) override { return -1; }
  bool end_sleep(bool /*readable*/) override { return true; }

 private:
  void serve(Bytes request);
  void add_reply(Bytes reply);

  std::shared_ptr<Stepper> stepper_;
  std::deque<Writer> streamed_;  // One for each env, so that Ctrl-C costs one env its turn.
  Writer whole_;                 // It comes last, as the caller then waits for it.
  Writer serving_;
  Writer replies_;
  std::size_t read_at_ = 0;
  std::size_t unread_ = 0;
};

// Answers requests until the caller hangs up, and then returns true; or until the stepper turns
// concurrent. Calls `on_waiting` once if several envs turn out to spend their steps waiting.
// A negative `home_cpu` leaves placement to the kernel.
bool serve(Stepper& stepper, Channel& channel, int home_cpu, const py::object& on_waiting);

}  // namespace fastenv
