// One round of requests and replies with any number of shards. For use by one thread at a time.
#pragma once

#include <poll.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "core/patience.hpp"
#include "core/shard.hpp"

namespace fastenv {

class Exchange {
 public:
  enum class State : std::uint8_t { kIdle, kQueued, kBusy, kAnswered, kLost };

  struct Lane {
    std::shared_ptr<Shard> shard;
    State state = State::kLost;
    Writer request;
    Bytes reply;
  };

  // At most `max_busy` shards work at once; 0 means all.
  explicit Exchange(std::size_t max_busy = 0) : max_busy_(max_busy) {}

  // Puts a shard in a lane, in place of any that was there.
  void connect(std::size_t lane, std::shared_ptr<Shard> shard);

  // Gives up on a lane's shard and on its reply.
  void disconnect(std::size_t lane);

  // Empties every request. The last round must be over.
  void begin_round();

  // Sends the requests that are not empty, to the shards that are not lost.
  void send();

  // Lets shards that live in this process do their work.
  void work();

  // Takes in the replies that have come, and returns whether the round is over.
  bool gather();

  // As gather(), but blocks until the round is over, a shard is lost, a signal comes or
  // `timeout` passes.
  bool wait(Clock::duration timeout);

  [[nodiscard]] bool round_is_over() const { return busy_ == 0 && queued_ == 0; }
  [[nodiscard]] std::vector<Lane>& lanes() { return lanes_; }

 private:
  void start_queued();
  bool sleep(Clock::duration timeout, bool on_all);

  std::size_t max_busy_;
  std::size_t busy_ = 0;
  std::size_t queued_ = 0;
  std::vector<Lane> lanes_;
  std::vector<pollfd> watched_;
  std::vector<std::size_t> watched_lanes_;
  Patience patience_;
  bool slept_this_round_ = false;
};

}  // namespace fastenv
