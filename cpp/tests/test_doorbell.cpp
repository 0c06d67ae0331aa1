// Both ends use the same addresses here, which ThreadSanitizer needs in order to see a race.
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <thread>

#include "ipc/adaptive_spin.hpp"
#include "ipc/doorbell.hpp"
#include "ipc/memory.hpp"
#include "tests/check.hpp"

using namespace fastenv;
using namespace fastenv::testing;

namespace {

struct Pair {
  Pair() {
    std::array<int, 2> ends{};
    check(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
    near_end = Descriptor(ends[0]);
    far_end = Descriptor(ends[1]);
  }
  Bell there{};
  Bell back{};
  Descriptor near_end;
  Descriptor far_end;
};

// A lost wake-up shows as a poll that times out.
void sleep_until_rung(Doorbell& bell) {
  while (bell.unanswered() == 0) {
    pollfd socket{.fd = bell.begin_sleep(1), .events = POLLIN, .revents = 0};
    const bool must_sleep = bell.unanswered() == 0;
    check(!must_sleep || poll(&socket, 1, 20'000) == 1);
    check(bell.end_sleep(must_sleep));
  }
}

void play(bool sleeps_at_once) {
  constexpr std::uint64_t kRounds = 20'000;
  Pair pair;
  std::uint64_t payload = 0;  // Not atomic: the bell alone orders its uses.
  const auto side = [&](Doorbell bell, bool serves) {
    AdaptiveSpin spin;
    for (std::uint64_t round = serves ? 0 : 1; round < kRounds; round += 2) {
      if (round != 0) {
        if (sleeps_at_once || !spin.poll([&] { return bell.unanswered() != 0; })) {
          sleep_until_rung(bell);
        }
        bell.answer();
      }
      check(payload++ == round);
      bell.ring();
    }
  };
  std::thread far([&] { side(Doorbell(pair.back, pair.there, pair.far_end.number()), false); });
  side(Doorbell(pair.there, pair.back, pair.near_end.number()), true);
  far.join();
  check(payload == kRounds);
}

void no_ring_is_lost_between_sleepers() { play(true); }

void no_ring_is_lost_between_pollers() { play(false); }

void a_sleeper_hears_of_a_hang_up_and_a_ringer_survives_one() {
  Pair pair;
  Doorbell bell(pair.there, pair.back, pair.near_end.number());
  pair.there.wake_at = 1;
  pair.far_end = Descriptor();
  bell.ring();
  bell.begin_sleep(1);
  check(!bell.end_sleep(true));
}

void a_sleeper_is_woken_once_and_no_sooner_than_it_asked() {
  Pair pair;
  Doorbell ringer(pair.there, pair.back, pair.near_end.number());
  Doorbell sleeper(pair.back, pair.there, pair.far_end.number());
  pollfd socket{.fd = sleeper.begin_sleep(3), .events = POLLIN, .revents = 0};
  for (int rings = 1; rings <= 5; ++rings) {
    ringer.ring();
    check(poll(&socket, 1, 0) == (rings >= 3 ? 1 : 0));
  }
  std::array<char, 8> wakes{};
  check(recv(socket.fd, wakes.data(), wakes.size(), 0) == 1);
}

void a_spin_stops_polling_after_repeated_misses() {
  AdaptiveSpin spin;
  int polls = 0;
  const auto never = [&] { return ++polls < 0; };
  for (unsigned miss = 0; miss <= AdaptiveSpin::kMissesForgiven; ++miss) {
    polls = 0;
    check(!spin.poll(never) && polls > 1);
  }
  polls = 0;
  check(!spin.poll(never) && polls == 1);
}

}  // namespace

int main() {
  return run({no_ring_is_lost_between_sleepers, no_ring_is_lost_between_pollers,
              a_sleeper_hears_of_a_hang_up_and_a_ringer_survives_one,
              a_sleeper_is_woken_once_and_no_sooner_than_it_asked,
              a_spin_stops_polling_after_repeated_misses});
}
