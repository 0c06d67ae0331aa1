// Messages between the caller and one worker, through shared memory.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/doorbell.hpp"
#include "core/memory.hpp"
#include "core/patience.hpp"
#include "core/platform.hpp"
#include "core/protocol.hpp"
#include "core/shard.hpp"

namespace fastenv {

// The two ends take turns, so one mailbox serves both directions. It grows to fit any message.
// Each end is for one thread at a time, except that hang_up() and progress() may come from any.
class Channel final : public Shard {
 public:
  enum class End : std::uint8_t { kCaller, kWorker };

  // Both ends get the same file, which starts empty, and one socket of a pair.
  Channel(End end, Descriptor file, Descriptor socket);

  void send(Bytes message) override;
  [[nodiscard]] bool has_message() const override { return doorbell_.has_rung(); }
  Bytes receive() override;
  int begin_sleep() override { return doorbell_.begin_sleep(); }
  bool end_sleep(bool readable) override { return doorbell_.end_sleep(readable); }

  enum class Wake : std::uint8_t { kMessage, kSignal, kHungUp };

  // Blocks until something happens.
  Wake await_message(platform::HomeCpu& home);

  // Ends the peer's next wait, even if other processes hold copies of the socket.
  void hang_up() const;

  [[nodiscard]] std::atomic<Progress>& progress() const { return header().progress; }

 private:
  struct Header {
    Bell request;
    Bell reply;
    alignas(kCacheLine) std::atomic<Progress> progress;
  };

  [[nodiscard]] Header& header() const { return *reinterpret_cast<Header*>(header_.data()); }
  void fit(std::size_t message_size);

  Descriptor file_;
  Descriptor socket_;
  Mapping header_;
  Mapping mailbox_;
  Doorbell doorbell_;
  Patience patience_;
};

}  // namespace fastenv
