#include "core/channel.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <bit>
#include <cstring>
#include <utility>

namespace fastenv {
namespace {

static_assert(std::atomic<Progress>::is_always_lock_free);

Mapping map_part(const Descriptor& file, std::size_t offset, std::size_t bytes) {
  file.reserve(offset + bytes);
  return {file, offset, bytes};
}

}  // namespace

Channel::Channel(End end, Descriptor file, Descriptor socket)
    : file_(std::move(file)),
      socket_(std::move(socket)),
      header_(map_part(file_, 0, round_up_to_pages(sizeof(Header)))),
      doorbell_(end == End::kCaller ? header().request : header().reply,
                end == End::kCaller ? header().reply : header().request, socket_.number()) {}

void Channel::fit(std::size_t message_size) {
  if (message_size > kMaxMessageBytes) {
    throw MalformedMessage();
  }
  if (message_size > mailbox_.size()) {
    mailbox_ = map_part(file_, header_.size(), round_up_to_pages(std::bit_ceil(message_size)));
  }
}

void Channel::send(Bytes message) {
  if (!message.empty()) {
    fit(message.size());
    std::memcpy(mailbox_.data(), message.data(), message.size());
  }
  doorbell_.ring(message.size());
}

Bytes Channel::receive() {
  const std::size_t size = doorbell_.answer();
  fit(size);
  return {mailbox_.data(), size};
}

Channel::Wake Channel::await_message(platform::HomeCpu& home) {
  if (patience_.poll([this] { return has_message(); })) {
    home.return_home();
    return Wake::kMessage;
  }
  if (!patience_.is_crowded()) {  // Or else the kernel should pick whichever CPU is free.
    home.pin();
  }
  Wake wake = Wake::kMessage;
  while (wake == Wake::kMessage && !has_message()) {
    pollfd socket{.fd = begin_sleep(), .events = POLLIN, .revents = 0};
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

void Channel::hang_up() const { shutdown(socket_.number(), SHUT_WR); }

}  // namespace fastenv
