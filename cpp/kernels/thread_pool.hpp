// Threads that help their caller through the parts of a job. For use by one thread at a time.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace fastenv::envs {

// The helpers start with the first job, and sleep soon after each. The caller takes parts too, so
// it never waits for a helper to wake. A forked child starts helpers of its own.
class ThreadPool {
 public:
  using Job = std::function<void(std::size_t)>;

  explicit ThreadPool(std::size_t helpers);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ThreadPool(ThreadPool&&) = delete;
  ThreadPool& operator=(ThreadPool&&) = delete;
  ~ThreadPool();

  // Calls `job`, which must not throw, once with each number below `parts`.
  void run(std::size_t parts, const Job& job);

  // Ends the helpers. Another job would start them again.
  void dismiss();

 private:
  class Shift;

  void forget_if_forked();

  std::size_t helpers_;
  std::unique_ptr<Shift> shift_;
};

}  // namespace fastenv::envs
