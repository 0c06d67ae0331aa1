// Requests and replies with any number of shards. For use by one thread at a time.
//
// A round sends each shard at most one request, and is over when all have answered. Posts go out
// at any time, also during a round, and their replies are collected as they arrive.
#pragma once

#include <poll.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "ipc/adaptive_spin.hpp"
#include "ipc/openmp_threads.hpp"
#include "ipc/shard.hpp"
#include "ipc/time_split.hpp"

namespace fastenv {

class Exchange {
 public:
  // A connection's part in the round.
  enum class State : std::uint8_t { kIdle, kQueued, kBusy, kAnswered, kLost };

  struct Connection {
    std::shared_ptr<Shard> shard;
    State state = State::kLost;
    Writer request;
    Bytes reply;  // Without its first byte and its Effort.

    std::size_t arrivals_due = 0;
    std::uint64_t generation = 0;  // Changes when the arrivals that were due are given up.
    bool was_cut = false;          // Lost with arrivals due.
    bool streams = false;
    Writer kept_reply;

    [[nodiscard]] bool is_awaited() const { return state == State::kBusy || arrivals_due != 0; }
  };

  // At most `max_busy` shards work on a round at once; 0 means all.
  explicit Exchange(std::size_t max_busy = 0) : max_busy_(max_busy) {}

  // Puts a shard in a connection, in place of any that was there.
  void connect(std::size_t index, std::shared_ptr<Shard> shard);

  // Gives up on a connection's shard and on its replies.
  void disconnect(std::size_t index);

  // Empties every request. The last round must be over.
  void begin_round();

  // Sends the requests that are not empty, to the shards that are not lost.
  void send();

  // Sends a request that `replies` messages of the kind Reply::kOne will answer.
  void post(std::size_t index, Bytes request, std::size_t replies);

  // Lets shards that live in this process do their work.
  void work();

  // Takes in the replies that have come, and returns whether the round is over.
  bool gather();

  // As gather(), but blocks until the round is over, a shard is lost, a signal comes or
  // `timeout` passes.
  bool wait(Clock::duration timeout);

  // Likewise, until `count` arrivals are at hand or no more are due.
  void await_arrivals(std::size_t count, Clock::duration timeout);

  // Finds the awaited shards that have gone, without blocking.
  void look_for_losses();

  // For code that does its own waiting: one of these turns readable at the next message or
  // loss. None means that there is nothing to wait for. Any wait may follow.
  std::vector<int> descriptors_to_await();

  // The replies to posts, trimmed as a connection's, each with its size in front.
  [[nodiscard]] Bytes arrivals() const { return arrivals_.bytes(); }
  void clear_arrivals();

  // Changes with any connection's generation.
  [[nodiscard]] std::uint64_t cuts() const { return cuts_; }
  [[nodiscard]] bool round_is_over() const { return busy_ == 0 && queued_ == 0; }
  [[nodiscard]] std::vector<Connection>& connections() { return connections_; }

  TimeSplit time_split;
  bool shares_cpus = false;  // Whether the shards are other processes of this machine.

 private:
  void free_cpus();
  void start_queued();
  void take_message(Connection& connection);
  void cut(Connection& connection);
  bool watch(std::size_t index, std::size_t messages);
  bool sleep(Clock::duration timeout, bool on_all);
  bool sleep_for_arrivals(Clock::duration timeout, std::size_t missing);
  bool poll_watched(Clock::duration timeout);

  std::size_t max_busy_;
  std::size_t busy_ = 0;
  std::size_t queued_ = 0;
  std::vector<Connection> connections_;
  Writer arrivals_;
  std::size_t arrived_ = 0;
  std::size_t arrivals_due_ = 0;
  std::uint64_t cuts_ = 0;
  std::vector<pollfd> watched_;
  std::vector<std::size_t> watched_indices_;
  AdaptiveSpin spin_;
  OpenMpThreads openmp_;
  bool slept_this_round_ = false;
};

}  // namespace fastenv
