#include "ipc/channel.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <utility>

namespace fastenv {
namespace {

// A futex waiter does not notice that the main process has died, so it soon goes on to sleep on its
// socket.
constexpr auto kFutexWait = std::chrono::milliseconds(100);

static_assert(std::atomic<Progress>::is_always_lock_free);

// The main process's end is made first, so the file is never lengthened here while a ring grows.
Mapping map_header(const Descriptor& file, std::size_t bytes) {
  file.reserve(first_ring_file_bytes());
  return {file, 0, round_up_to_pages(bytes)};
}

}  // namespace

Channel::Channel(End end, Descriptor file, Descriptor socket, const Descriptor& alarm_file)
    : file_(std::move(file)),
      socket_(std::move(socket)),
      header_(map_header(file_, sizeof(Header))),
      side_(static_cast<unsigned>(end)),
      outgoing_(file_, side_, header().from[side_].released),
      incoming_(file_, 1 - side_, header().from[1 - side_].released),
      doorbell_(outgoing_bell(), incoming_bell(), socket_.number()) {
  if (alarm_file.is_open() && platform::has_futexes()) {
    alarm_.emplace(alarm_file);
  }
}

// As with a sleeper, the ring precedes the look at `futex_group`, and a futex waiter does the
// reverse.
void Channel::send(Bytes message) {
  outgoing_.write(message);
  doorbell_.ring();
  wake_futex_waiter();
}

bool Channel::broadcast(Bytes message) {
  outgoing_.write(message);
  if (wake_proxy_) {
    doorbell_.ring_quietly();
    return true;
  }
  doorbell_.ring();
  return outgoing_bell().futex_group.load() != 0;
}

void Channel::wake_futex_waiter() const {
  if (const std::uint32_t group = outgoing_bell().futex_group.load(); group != 0 && alarm_) {
    alarm_->sound_for(group);
  }
}

void Channel::wake_all() {
  if (wake_proxy_) {
    wake_proxy_->doorbell_.knock();
  } else if (alarm_) {
    alarm_->sound_for_all();
  }
}

// Returns false after a signal.
bool Channel::wait_on_futex() {
  const auto has_work = [this] {
    incoming_bell().futex_group.store(futex_group_);
    return messages() != 0 || is_hung_up();
  };
  const auto end = Clock::now() + kFutexWait;
  bool is_undisturbed = true;
  while (alarm_ && is_undisturbed && messages() == 0 && !is_hung_up() && Clock::now() < end) {
    is_undisturbed = alarm_->wait(futex_group_, kFutexWait, has_work);
  }
  incoming_bell().futex_group.store(0);
  return is_undisturbed;
}

Bytes Channel::receive() {
  const Bytes message = incoming_.read();
  doorbell_.answer();
  return message;
}

Channel::Wake Channel::await_message(platform::HomeCpu& home) {
  if (spin_.poll([this] { return messages() != 0; })) {
    home.return_home();
    return Wake::kMessage;
  }
  home.pin();  // Or the kernel may wake two workers on one CPU.
  const Wake wake = sleep();
  home.unpin();
  return wake;
}

Channel::Wake Channel::sleep() {
  Wake wake = wait_on_futex() ? Wake::kMessage : Wake::kSignal;
  while (wake == Wake::kMessage && messages() == 0) {
    pollfd socket{.fd = begin_sleep(1), .events = POLLIN, .revents = 0};
    const int ready = messages() != 0 ? 0 : poll(&socket, 1, -1);
    if (!end_sleep(ready > 0)) {
      wake = Wake::kHungUp;
    } else if (ready < 0) {
      wake = Wake::kSignal;
    }
  }
  return wake;
}

void Channel::hang_up() const {
  header().is_hung_up.store(true);
  shutdown(socket_.number(), SHUT_WR);
  wake_futex_waiter();
}

}  // namespace fastenv
