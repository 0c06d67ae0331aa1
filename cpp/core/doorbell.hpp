// A signal between two processes that costs no system call while the listener is awake.
#pragma once

#include <atomic>
#include <cstdint>

namespace fastenv {

// Two 64-byte lines, because CPUs fetch lines in pairs.
inline constexpr std::size_t kCacheLine = 128;

// Lives in shared memory, where all zeros is its first state.
struct alignas(kCacheLine) Bell {
  std::atomic<std::uint32_t> rings;
  std::atomic<std::uint32_t> listener_sleeps;
  std::uint64_t message_size;  // Published by the ring.
};

static_assert(std::atomic<std::uint32_t>::is_always_lock_free);

// One end of a pair of bells. A sleeper is woken through a socket, whose end of file also tells
// that the peer has gone. For use by one thread.
class Doorbell {
 public:
  Doorbell(Bell& outgoing, Bell& incoming, int socket)
      : outgoing_(&outgoing), incoming_(&incoming), socket_(socket) {}

  // Publishes all that this thread has written so far.
  void ring(std::uint64_t message_size);

  [[nodiscard]] bool has_rung() const { return incoming_->rings.load() != heard_; }

  // Accepts the ring that has_rung() saw, and returns its message's size.
  std::uint64_t answer();

  // To sleep: begin_sleep(), check has_rung() once more, poll the descriptor, end_sleep().
  int begin_sleep();
  // Returns false if the peer has hung up.
  bool end_sleep(bool readable);

 private:
  Bell* outgoing_;
  Bell* incoming_;
  int socket_;
  std::uint32_t heard_ = 0;
};

}  // namespace fastenv
