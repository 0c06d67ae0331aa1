// Sends requests to several shards of a batch at one go. For use by one thread.
#pragma once

#include <cstddef>

#include "ipc/shard.hpp"

namespace fastenv {

class Dispatch {
 public:
  // Waking them all is cheaper than waking most of them one by one.
  Dispatch(std::size_t addressed, std::size_t shards)
      : is_broadcast_(addressed > 1 && 2 * addressed > shards) {}
  Dispatch(const Dispatch&) = delete;
  Dispatch& operator=(const Dispatch&) = delete;
  Dispatch(Dispatch&&) = delete;
  Dispatch& operator=(Dispatch&&) = delete;

  // Even if a later send throws, the earlier ones will be awaited.
  ~Dispatch() {
    if (waiter_ != nullptr) {
      waiter_->wake_all();
    }
  }

  // The shard must outlive this object.
  void send(Shard& shard, Bytes request) {
    if (!is_broadcast_) {
      shard.send(request);
    } else if (shard.broadcast(request)) {
      waiter_ = &shard;
    }
  }

 private:
  bool is_broadcast_;
  Shard* waiter_ = nullptr;
};

}  // namespace fastenv
