// A signal between two processes that costs no system call while the listener is awake.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace fastenv {

// Two 64-byte lines, because CPUs fetch lines in pairs.
inline constexpr std::size_t kCacheLine = 128;

// Lives in shared memory, where all zeros is its first state.
struct alignas(kCacheLine) Bell {
  std::atomic<std::uint64_t> rings;
  std::atomic<std::uint64_t> wake_at;      // The ring that a sleeping listener awaits, or 0.
  std::atomic<std::uint32_t> futex_group;  // Of a listener that waits on an Alarm, or 0.
};

static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

// One end of a pair of bells. A sleeper is woken through a socket, whose end of file also tells
// that the peer has gone. One thread may ring while another listens.
class Doorbell {
 public:
  Doorbell(Bell& outgoing, Bell& incoming, int socket)
      : outgoing_(&outgoing), incoming_(&incoming), socket_(socket) {}

  // Publishes all that this thread has written so far.
  void ring();
  // The two halves of a ring, for a ringer that knows better when to wake. Any thread may knock.
  void ring_quietly() { outgoing_->rings.fetch_add(1); }
  void knock() const;

  [[nodiscard]] std::size_t unanswered() const { return incoming_->rings.load() - heard_; }
  void answer() { ++heard_; }

  // To sleep until `count` rings are unanswered: begin_sleep(), check unanswered() once more, poll
  // the descriptor, end_sleep().
  int begin_sleep(std::size_t count);
  // Returns false if the peer has hung up.
  bool end_sleep(bool readable);

 private:
  Bell* outgoing_;
  Bell* incoming_;
  int socket_;
  std::uint64_t heard_ = 0;
};

}  // namespace fastenv
