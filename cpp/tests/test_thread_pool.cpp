#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <ctime>
#include <thread>
#include <vector>

#include "kernels/thread_pool.hpp"
#include "tests/check.hpp"

using namespace fastenv;
using namespace fastenv::testing;

namespace {

using envs::ThreadPool;
using std::chrono::milliseconds;

// Returns only if two threads are in the job at once.
void meet(ThreadPool& pool) {
  std::atomic<int> present = 0;
  pool.run(2, [&](std::size_t) {
    ++present;
    while (present < 2) {
      std::this_thread::yield();
    }
  });
}

void each_part_runs_once() {
  ThreadPool pool(3);
  for (std::size_t round = 0; round < 3000; ++round) {
    std::vector<int> runs(round % 13);  // Plain, so that ThreadSanitizer checks the ordering.
    pool.run(runs.size(), [&](std::size_t part) { ++runs[part]; });
    check(std::ranges::all_of(runs, [](int count) { return count == 1; }));
    if (round % 500 == 0) {
      meet(pool);
    }
  }
}

void helpers_sleep_when_unused_and_wake_again() {
  ThreadPool pool(2);
  meet(pool);
  std::this_thread::sleep_for(milliseconds(50));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(milliseconds(200));
  check(std::clock() - before < CLOCKS_PER_SEC / 20);
  meet(pool);
  pool.dismiss();
  meet(pool);
}

void a_forked_child_leaves_its_parents_helpers_alone() {
  ThreadPool pool(1);
  meet(pool);
  const pid_t child = fork();
  if (child == 0) {
#ifndef __SANITIZE_THREAD__  // It cannot follow a thread that starts after such a fork.
    meet(pool);
#endif
    pool.dismiss();
    _exit(0);
  }
  int status = -1;
  check(waitpid(child, &status, 0) == child && status == 0);
  meet(pool);
}

}  // namespace

int main() {
  return run({each_part_runs_once, helpers_sleep_when_unused_and_wake_again,
              a_forked_child_leaves_its_parents_helpers_alone});
}
