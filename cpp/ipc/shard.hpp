// The main process's view of a shard: requests go in as bytes, and replies come out as bytes.
#pragma once

#include "ipc/wire.hpp"

namespace fastenv {

// For use by one thread at a time.
class Shard {
 public:
  Shard() = default;
  Shard(const Shard&) = delete;
  Shard& operator=(const Shard&) = delete;
  Shard(Shard&&) = delete;
  Shard& operator=(Shard&&) = delete;
  virtual ~Shard() = default;

  // Never blocks, however many requests are unanswered.
  virtual void send(Bytes message) = 0;

  // As send(), but it may leave the shard waiting on its futex, and then returns true. One call of
  // wake_all(), on any such shard, must follow.
  virtual bool broadcast(Bytes message) {
    send(message);
    return false;
  }
  virtual void wake_all() {}

  // A shard that has no process of its own does its work here.
  virtual void work() {}

  // How many are waiting to be received.
  [[nodiscard]] virtual std::size_t messages() const = 0;

  // A message must be waiting. The bytes are valid until the next receive() or work().
  virtual Bytes receive() = 0;

  // Returns a descriptor that turns readable when `count` messages wait or the peer goes; or -1,
  // if messages come only from work().
  virtual int begin_sleep(std::size_t count) = 0;

  // Returns false if the peer has gone.
  virtual bool end_sleep(bool readable) = 0;
};

}  // namespace fastenv
