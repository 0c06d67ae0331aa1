#include "core/doorbell.hpp"

#include <sys/socket.h>

#include <array>
#include <cerrno>

namespace fastenv {

// The ringer writes `rings` and then reads `listener_sleeps`; the sleeper does the reverse. All
// four accesses are sequentially consistent, so at least one side sees the other's write.
void Doorbell::ring(std::uint64_t message_size) {
  outgoing_->message_size = message_size;
  outgoing_->rings.fetch_add(1);
  if (outgoing_->listener_sleeps.load() != 0) {
    // A full socket will wake the peer anyway, and a dead peer shows when we next sleep.
    const char wake = 0;
    send(socket_, &wake, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

std::uint64_t Doorbell::answer() {
  ++heard_;
  return incoming_->message_size;
}

int Doorbell::begin_sleep() {
  incoming_->listener_sleeps.store(1);
  return socket_;
}

bool Doorbell::end_sleep(bool readable) {
  incoming_->listener_sleeps.store(0);
  if (!readable) {
    return true;
  }
  std::array<char, 64> wakes{};
  const auto received = recv(socket_, wakes.data(), wakes.size(), MSG_DONTWAIT);
  return received > 0 || (received < 0 && (errno == EAGAIN || errno == EINTR));
}

}  // namespace fastenv
