#include "ipc/doorbell.hpp"

#include <sys/socket.h>

#include <array>
#include <cerrno>

namespace fastenv {

// The ringer writes `rings` and then reads `wake_at`; the sleeper does the reverse. All four
// accesses are sequentially consistent, so at least one side sees the other's write.
void Doorbell::ring() {
  const std::uint64_t rings = outgoing_->rings.fetch_add(1) + 1;
  std::uint64_t awaited = outgoing_->wake_at.load();
  // Taking the request down makes one sleep cost one system call. If it has changed meanwhile, the
  // listener has begun another sleep, and sees this ring by itself.
  if (awaited != 0 && rings >= awaited && outgoing_->wake_at.compare_exchange_strong(awaited, 0)) {
    knock();
  }
}

// A full socket will wake the peer anyway, and a dead peer shows when we next sleep.
void Doorbell::knock() const {
  const char wake = 0;
  send(socket_, &wake, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

int Doorbell::begin_sleep(std::size_t count) {
  incoming_->wake_at.store(heard_ + count);
  return socket_;
}

bool Doorbell::end_sleep(bool readable) {
  incoming_->wake_at.store(0);
  if (!readable) {
    return true;
  }
  std::array<char, 64> wakes{};
  const auto received = recv(socket_, wakes.data(), wakes.size(), MSG_DONTWAIT);
  return received > 0 || (received < 0 && (errno == EAGAIN || errno == EINTR));
}

}  // namespace fastenv
