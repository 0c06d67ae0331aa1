#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "batch/slots.hpp"
#include "tests/check.hpp"

using namespace fastenv;
using namespace fastenv::testing;

namespace {

constexpr std::size_t kBytes = 100'000;

struct Ends {
  Descriptor file = Descriptor::anonymous_file();
  std::unique_ptr<Slots> main =
      std::make_unique<Slots>(Descriptor::duplicate(file.number()), kBytes, 3);
  Slots worker{Descriptor::duplicate(file.number()), kBytes, 3};

  Slots::Lease step(int value) const {
    const std::uint32_t slot = main->choose();
    std::memset(worker.data(slot), value, kBytes);
    return main->lease(slot);
  }
};

bool holds(const Slots::Lease& lease, int value) {
  return std::all_of(lease->data(), lease->data() + kBytes,
                     [&](std::byte each) { return each == static_cast<std::byte>(value); });
}

void a_slot_is_reused_only_after_its_lease() {
  Ends ends;
  Slots::Lease first = ends.step(1);
  const Slots::Lease second = ends.step(2);
  check(ends.main->choose() == 0);
  check(holds(first, 1) && holds(second, 2));
  first.reset();
  check(ends.main->choose() == 1);
}

void a_lease_outlives_the_slots_and_no_longer_follows_the_worker() {
  Ends ends;
  const Slots::Lease lease = ends.step(1);
  ends.main.reset();
  std::memset(ends.worker.data(1), 9, kBytes);
  check(holds(lease, 1));
}

void a_fork_has_its_own_copy_of_a_lease() {
  Ends ends;
  Slots::Lease kept = ends.step(1);
  Slots::Lease dropped = ends.step(2);
  std::array<int, 2> gate{};
  check(pipe(gate.data()) == 0);
  const pid_t child = fork();
  char token = 0;
  if (child == 0) {
    const bool is_intact = read(gate[0], &token, 1) == 1 && holds(dropped, 2);
    std::memset(kept->data(), 7, kBytes);
    _exit(is_intact ? 0 : 1);
  }
  dropped.reset();
  check(holds(ends.step(3), 3) && holds(ends.step(4), 4));
  check(ends.main->choose() != 0);  // A fork costs no slot.
  check(write(gate[1], &token, 1) == 1);
  int status = -1;
  check(waitpid(child, &status, 0) == child && status == 0);
  check(holds(kept, 1));
}

}  // namespace

int main() {
  return run({a_slot_is_reused_only_after_its_lease,
              a_lease_outlives_the_slots_and_no_longer_follows_the_worker,
              a_fork_has_its_own_copy_of_a_lease});
}
