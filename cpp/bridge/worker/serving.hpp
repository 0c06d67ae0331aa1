// The two places that a Stepper runs: in the main process, and in a worker behind a channel.
#pragma once

#include <deque>
#include <list>
#include <memory>
#include <unordered_map>
#include <utility>

#include "bridge/worker/stepper.hpp"
#include "ipc/channel.hpp"
#include "ipc/shard.hpp"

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
  Writer whole_;                 // It comes last, as the main process then waits for it.
  Writer serving_;
  Writer replies_;
  std::size_t read_at_ = 0;
  std::size_t unread_ = 0;
};

// Tells a channel about turns that overlap. Its progress is the oldest turn that waits, so that a
// hung env is not hidden by those that go on.
class TurnBoard {
 public:
  TurnBoard(std::shared_ptr<Stepper> stepper, std::shared_ptr<Channel> channel);
  TurnBoard(const TurnBoard&) = delete;
  TurnBoard& operator=(const TurnBoard&) = delete;
  TurnBoard(TurnBoard&&) = delete;
  TurnBoard& operator=(TurnBoard&&) = delete;
  ~TurnBoard() { stepper_->report_progress_to(nullptr); }

  // Around each stretch of an env's code. A turn is over if the stepper is idle at the pause.
  void resume(std::uint32_t env_id);
  void pause(std::uint32_t env_id);

 private:
  std::shared_ptr<Stepper> stepper_;
  std::shared_ptr<Channel> channel_;
  std::list<Progress> waiting_;  // Oldest first.
  std::unordered_map<std::uint32_t, std::list<Progress>::iterator> places_;
  std::uint32_t ticket_;
};

// Answers requests until the main process hangs up, and then returns true; or until the stepper
// turns concurrent. A negative `home_cpu` leaves placement to the kernel.
bool serve(Stepper& stepper, Channel& channel, int home_cpu);

}  // namespace fastenv
