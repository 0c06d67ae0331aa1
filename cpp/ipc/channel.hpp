// Messages between the main process and one worker, through shared memory.
#pragma once

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "ipc/adaptive_spin.hpp"
#include "ipc/alarm.hpp"
#include "ipc/doorbell.hpp"
#include "ipc/memory.hpp"
#include "ipc/platform.hpp"
#include "ipc/protocol.hpp"
#include "ipc/ring.hpp"
#include "ipc/shard.hpp"

namespace fastenv {

// A queue in each direction. At each end one thread at a time may send, and one may listen;
// hang_up() and progress() may come from any.
class Channel final : public Shard {
 public:
  enum class End : std::uint8_t { kMain, kWorker };

  // Both ends get the same file, which starts empty, and one socket of a pair. The file of an
  // Alarm, if open, is the same for both ends of all a batch's channels.
  Channel(End end, Descriptor file, Descriptor socket, const Descriptor& alarm_file = {});

  void send(Bytes message) override;
  bool broadcast(Bytes message) override;
  void wake_all() override;
  // For channels that one thread serves: a broadcast wakes it once, through this other one.
  void broadcast_through(std::shared_ptr<const Channel> wake_proxy) {
    wake_proxy_ = std::move(wake_proxy);
  }
  [[nodiscard]] std::size_t messages() const override { return doorbell_.unanswered(); }
  Bytes receive() override;
  int begin_sleep(std::size_t count) override { return doorbell_.begin_sleep(count); }
  bool end_sleep(bool readable) override { return doorbell_.end_sleep(readable); }

  enum class Wake : std::uint8_t { kMessage, kSignal, kHungUp };

  // Blocks until something happens.
  Wake await_message(platform::HomeCpu& home);

  // Ends the peer's next wait, even if other processes hold copies of the socket.
  void hang_up() const;
  // Whether either end has, so that work which nobody awaits can be left undone.
  [[nodiscard]] bool is_hung_up() const { return header().is_hung_up.load(); }

  [[nodiscard]] std::atomic<Progress>& progress() const { return header().progress; }
  // Where turns overlap, progress() is the oldest of them, and this is the one that has the CPU.
  [[nodiscard]] std::atomic<Progress>& running() const { return header().running; }

 private:
  struct Direction {
    Bell bell;
    alignas(kCacheLine) std::atomic<std::uint64_t> released;
  };
  struct Header {
    std::array<Direction, 2> from;  // By End.
    alignas(kCacheLine) std::atomic<Progress> progress;
    std::atomic<Progress> running;
    std::atomic<bool> is_hung_up;
  };

  [[nodiscard]] Header& header() const { return *reinterpret_cast<Header*>(header_.data()); }
  [[nodiscard]] Bell& outgoing_bell() const { return header().from[side_].bell; }
  [[nodiscard]] Bell& incoming_bell() const { return header().from[1 - side_].bell; }
  void wake_futex_waiter() const;
  bool wait_on_futex();
  Wake sleep();

  Descriptor file_;
  Descriptor socket_;
  Mapping header_;
  unsigned side_;
  RingWriter outgoing_;
  RingReader incoming_;
  Doorbell doorbell_;
  AdaptiveSpin spin_;
  std::optional<Alarm> alarm_;
  std::shared_ptr<const Channel> wake_proxy_;
  std::uint32_t futex_group_ = static_cast<std::uint32_t>(getpid());
};

}  // namespace fastenv
