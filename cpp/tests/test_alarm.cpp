#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "ipc/alarm.hpp"
#include "tests/check.hpp"

using namespace fastenv;
using namespace fastenv::testing;
using namespace std::chrono_literals;

namespace {

// A wait outlasts the test's time limit, so a wake-up that is lost shows as a hang.
void every_waiter_wakes_whether_called_alone_or_with_all() {
  constexpr std::uint32_t kWaiters = 40;
  constexpr std::uint32_t kRounds = 200;
  const Descriptor file = Descriptor::anonymous_file();
  const Alarm alarm(file);
  std::array<std::atomic<std::uint32_t>, kWaiters> asked{};
  std::atomic<std::uint32_t> answers = 0;
  std::vector<std::thread> waiters;
  waiters.reserve(kWaiters);
  for (std::uint32_t group = 0; group < kWaiters; ++group) {
    waiters.emplace_back([&, group] {
      for (std::uint32_t done = 0; done < kRounds; ++done, ++answers) {
        const auto has_work = [&] { return asked.at(group) > done; };
        while (!has_work()) {
          check(alarm.wait(group, 1h, has_work));
        }
      }
    });
  }
  const auto await_answers = [&](std::uint32_t count) {
    while (answers < count) {
      std::this_thread::yield();
    }
  };
  for (std::uint32_t round = 0; round < kRounds; ++round) {
    const std::uint32_t first = round % kWaiters;
    ++asked.at(first);
    alarm.sound_for(first);
    await_answers((round * kWaiters) + 1);
    for (std::atomic<std::uint32_t>& each : asked) {
      each = round + 1;
    }
    alarm.sound_for_all();
    await_answers((round + 1) * kWaiters);
  }
  for (std::thread& waiter : waiters) {
    waiter.join();
  }
  check(answers == kWaiters * kRounds);
}

}  // namespace

int main() { return run({every_waiter_wakes_whether_called_alone_or_with_all}); }
