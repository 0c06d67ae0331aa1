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

// A doze outlasts the test's time limit, so a wake-up that is lost shows as a hang.
void every_dozer_wakes_whether_called_alone_or_with_all() {
  constexpr std::uint32_t kDozers = 40;
  constexpr std::uint32_t kRounds = 200;
  const Descriptor file = Descriptor::anonymous_file();
  const Alarm alarm(file);
  std::array<std::atomic<std::uint32_t>, kDozers> asked{};
  std::atomic<std::uint32_t> answers = 0;
  std::vector<std::thread> dozers;
  dozers.reserve(kDozers);
  for (std::uint32_t group = 0; group < kDozers; ++group) {
    dozers.emplace_back([&, group] {
      for (std::uint32_t done = 0; done < kRounds; ++done, ++answers) {
        const auto has_work = [&] { return asked.at(group) > done; };
        while (!has_work()) {
          check(alarm.doze(group, 1h, has_work));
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
    const std::uint32_t first = round % kDozers;
    ++asked.at(first);
    alarm.sound_for(first);
    await_answers((round * kDozers) + 1);
    for (std::atomic<std::uint32_t>& each : asked) {
      each = round + 1;
    }
    alarm.sound_for_all();
    await_answers((round + 1) * kDozers);
  }
  for (std::thread& dozer : dozers) {
    dozer.join();
  }
  check(answers == kDozers * kRounds);
}

}  // namespace

int main() { return run({every_dozer_wakes_whether_called_alone_or_with_all}); }
