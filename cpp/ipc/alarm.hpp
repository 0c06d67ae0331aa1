// Wakes many workers for the price of one. Any thread may use it.
//
// A worker that has just had work waits here for a while before it sleeps on its socket. To wake
// them all, the main process wakes two, and each that wakes passes it on to two more. Should that
// chain break, as at a death, the rest find their requests when their wait runs out.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "ipc/memory.hpp"
#include "ipc/platform.hpp"

namespace fastenv {

class Alarm {
 public:
  // The workers of a batch share the first page of `file`, and use it for nothing else.
  static std::size_t file_bytes() { return round_up_to_pages(1); }
  explicit Alarm(const Descriptor& file) : page_(map(file)) {}

  // Returns when woken, or after `timeout`, and false after a signal. `has_work` must announce the
  // wait to the main process and then look for a request, in that order.
  template <typename HasWork>
  bool wait(std::uint32_t group, std::chrono::milliseconds timeout, const HasWork& has_work) const {
    const std::uint32_t soundings = words().soundings.load();
    const std::uint32_t general = words().general.load();
    if (has_work()) {
      return true;
    }
    const bool is_undisturbed =
        platform::wait_on(words().soundings, soundings, bit(group), timeout);
    if (words().general.load() != general) {
      platform::wake_on(words().soundings, kFanOut, kEveryGroup);
    }
    return is_undisturbed;
  }

  // Groups are few, so this may wake some others too.
  void sound_for(std::uint32_t group) const {
    words().soundings.fetch_add(1);
    platform::wake_on(words().soundings, INT32_MAX, bit(group));
  }

  // Waiters wake in the order that they came, so one that is back for the next request cannot
  // take the turn of one that still awaits this.
  void sound_for_all() const {
    words().general.fetch_add(1);
    words().soundings.fetch_add(1);
    platform::wake_on(words().soundings, kFanOut, kEveryGroup);
  }

 private:
  static constexpr int kFanOut = 2;
  static constexpr std::uint32_t kEveryGroup = UINT32_MAX;

  struct Words {
    std::atomic<std::uint32_t> soundings;
    std::atomic<std::uint32_t> general;  // How many were for all.
  };

  static Mapping map(const Descriptor& file) {
    file.reserve(file_bytes());
    return {file, 0, file_bytes()};
  }
  static std::uint32_t bit(std::uint32_t group) { return 1U << (group % 32U); }
  [[nodiscard]] Words& words() const { return *reinterpret_cast<Words*>(page_.data()); }

  Mapping page_;
};

}  // namespace fastenv
