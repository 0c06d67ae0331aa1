// The caller's view of a shard: a request goes in as bytes, and one reply comes out as bytes.
#pragma once

#include "core/wire.hpp"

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

  // Never blocks. `message` stays valid until the reply has been received.
  virtual void send(Bytes message) = 0;

  // A shard that has no process of its own does its work here.
  virtual void work() {}

  [[nodiscard]] virtual bool has_message() const = 0;

  // Call once after has_message(). The bytes are valid until the next send().
  virtual Bytes receive() = 0;

  // Returns a descriptor that turns readable when a message comes or the peer goes.
  virtual int begin_sleep() = 0;

  // Returns false if the peer has gone.
  virtual bool end_sleep(bool readable) = 0;
};

}  // namespace fastenv
