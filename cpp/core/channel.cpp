#include "core/channel.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <utility>

namespace fastenv {
namespace {

static_assert(std::atomic<Progress>::is_always_lock_free);

// The caller's end is made first, so the file is never lengthened here while a ring grows.
Mapping map_header(const Descriptor& file, std::size_t bytes) {
  file.reserve(first_ring_file_bytes());
  return {file, 0, round_up_to_pages(bytes)};
}

}  // namespace

Channel::Channel(End end, Descriptor file, Descriptor socket)
    : file_(std::move(file)),
      socket_(std::move(socket)),
      header_(map_header(file_, sizeof(Header))),
      side_(static_cast<unsigned>(end)),
      outgoing_(file_, side_, header().from[side_].released),
      incoming_(file_, 1 - side_, header().from[1 - side_].released),
      doorbell_(header().from[side_].bell, header().from[1 - side_].bell, socket_.number()) {}

void Channel::send(Bytes message) {
  outgoing_.write(message);
  doorbell_.ring();
}

Bytes Channel::receive() {
  const Bytes message = incoming_.read();
  doorbell_.answer();
  return message;
}

Channel::Wake Channel::await_message(platform::HomeCpu& home) {
  const auto has_message = [this] { return messages() != 0; };
  if (patience_.poll(has_message)) {
    home.return_home();
    return Wake::kMessage;
  }
  if (!patience_.is_crowded()) {  // Or else the kernel should pick whichever CPU is free.
    home.pin();
  }
  Wake wake = Wake::kMessage;
  while (wake == Wake::kMessage && !has_message()) {
    pollfd socket{.fd = begin_sleep(1), .events = POLLIN, .revents = 0};
    const int ready = has_message() ? 0 : poll(&socket, 1, -1);
    if (!end_sleep(ready > 0)) {
      wake = Wake::kHungUp;
    } else if (ready < 0) {
      wake = Wake::kSignal;
    }
  }
  home.unpin();
  return wake;
}

void Channel::hang_up() const {
  header().is_hung_up.store(true);
  shutdown(socket_.number(), SHUT_WR);
}

}  // namespace fastenv
