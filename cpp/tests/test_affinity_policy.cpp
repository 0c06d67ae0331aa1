#include <chrono>

#include "ipc/affinity_policy.hpp"
#include "tests/check.hpp"

using namespace fastenv;
using namespace fastenv::testing;
using namespace std::chrono_literals;

namespace {

void crowd_out(AffinityPolicy& policy) {
  for (int request = 0; request < 8 && policy.wants_home(); ++request) {
    policy.note_request(500us, 500us, false);
  }
  check(!policy.wants_home());
}

unsigned requests_until_home(AffinityPolicy& policy) {
  unsigned requests = 0;
  for (; !policy.wants_home(); ++requests) {
    policy.note_request(1us, 500us, false);
  }
  return requests;
}

void delays_that_are_rare_or_slight_keep_a_worker_at_home() {
  AffinityPolicy policy;
  for (int round = 0; round < 1000; ++round) {
    policy.note_request(5ms, 500us, false);
    policy.note_request(1us, 500us, false);
    policy.note_request(1us, 1us, false);
    policy.note_request(150us, 10us, true);  // An idle CPU is slow to wake.
    policy.note_request(1ms, 10ms, false);
    check(policy.wants_home());
  }
}

void absences_grow_while_a_rival_stays_and_shrink_when_it_goes() {
  AffinityPolicy policy;
  for (const unsigned times : {1U, 4U, 16U, 32U, 32U}) {
    crowd_out(policy);
    check(requests_until_home(policy) == times * AffinityPolicy::kFirstAbsence);
  }
  for (unsigned request = 0; request < AffinityPolicy::kMaxDebt; ++request) {
    policy.note_request(1us, 500us, false);
  }
  crowd_out(policy);
  check(requests_until_home(policy) == AffinityPolicy::kFirstAbsence);
}

}  // namespace

int main() {
  return run({delays_that_are_rare_or_slight_keep_a_worker_at_home,
              absences_grow_while_a_rival_stays_and_shrink_when_it_goes});
}
