#include <chrono>

#include "core/homing.hpp"
#include "tests/check.hpp"

using namespace fastenv;
using namespace fastenv::testing;
using namespace std::chrono_literals;

namespace {

void crowd_out(Homing& homing) {
  for (int request = 0; request < 8 && homing.wants_home(); ++request) {
    homing.note_request(500us, 500us, false);
  }
  check(!homing.wants_home());
}

unsigned requests_until_home(Homing& homing) {
  unsigned requests = 0;
  for (; !homing.wants_home(); ++requests) {
    homing.note_request(1us, 500us, false);
  }
  return requests;
}

void delays_that_are_rare_or_slight_keep_a_worker_at_home() {
  Homing homing;
  for (int round = 0; round < 1000; ++round) {
    homing.note_request(5ms, 500us, false);
    homing.note_request(1us, 500us, false);
    homing.note_request(1us, 1us, false);
    homing.note_request(150us, 10us, true);  // An idle CPU is slow to wake.
    homing.note_request(1ms, 10ms, false);
    check(homing.wants_home());
  }
}

void absences_grow_while_a_rival_stays_and_shrink_when_it_goes() {
  Homing homing;
  for (const unsigned times : {1U, 4U, 16U, 32U, 32U}) {
    crowd_out(homing);
    check(requests_until_home(homing) == times * Homing::kFirstAbsence);
  }
  for (unsigned request = 0; request < Homing::kMaxDebt; ++request) {
    homing.note_request(1us, 500us, false);
  }
  crowd_out(homing);
  check(requests_until_home(homing) == Homing::kFirstAbsence);
}

}  // namespace

int main() {
  return run({delays_that_are_rare_or_slight_keep_a_worker_at_home,
              absences_grow_while_a_rival_stays_and_shrink_when_it_goes});
}
