#include "kernels/thread_pool.hpp"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "ipc/adaptive_spin.hpp"

namespace fastenv::envs {

// The helpers of one process.
class ThreadPool::Shift {
 public:
  explicit Shift(std::size_t helpers) {
    threads_.reserve(helpers);
    // Threads inherit the mask, so signals go on reaching the threads that expect them.
    sigset_t all;
    sigset_t usual;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    try {
      while (threads_.size() < helpers) {
        threads_.emplace_back([this] { serve(); });
      }
    } catch (const std::system_error&) {  // NOLINT(*-empty-catch): fewer helpers will do.
    }
    pthread_sigmask(SIG_SETMASK, &usual, nullptr);
  }
  Shift(const Shift&) = delete;
  Shift& operator=(const Shift&) = delete;
  Shift(Shift&&) = delete;
  Shift& operator=(Shift&&) = delete;

  ~Shift() {
    is_over_ = true;
    wake();
    for (std::thread& thread : threads_) {
      thread.join();
    }
  }

  void run(std::size_t parts, const Job& job) {
    job_ = &job;
    unfinished_ = parts;
    unclaimed_ = parts;
    if (sleepers_ != 0) {
      wake();
    }
    take_parts();
    while (unfinished_ != 0) {
      sched_yield();
    }
  }

  [[nodiscard]] bool is_foreign() const { return owner_ != getpid(); }

 private:
  void wake() {
    const std::scoped_lock lock(mutex_);
    bell_.notify_all();
  }

  // The job is read only with a part in hand, which keeps its caller waiting.
  void take_parts() {
    for (std::size_t left = unclaimed_; left != 0; left = unclaimed_) {
      if (unclaimed_.compare_exchange_weak(left, left - 1)) {
        (*job_)(left - 1);
        --unfinished_;
      }
    }
  }

  void serve() {
    const auto is_wanted = [this] { return unclaimed_ != 0 || is_over_; };
    AdaptiveSpin spin;
    while (!is_over_) {
      if (!spin.poll(is_wanted)) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        bell_.wait(lock, is_wanted);
        --sleepers_;
      }
      take_parts();
    }
  }

  pid_t owner_ = getpid();
  const Job* job_ = nullptr;
  std::atomic<std::size_t> unclaimed_ = 0;
  std::atomic<std::size_t> unfinished_ = 0;
  std::atomic<std::size_t> sleepers_ = 0;
  std::atomic<bool> is_over_ = false;
  std::mutex mutex_;
  std::condition_variable bell_;
  std::vector<std::thread> threads_;
};

ThreadPool::ThreadPool(std::size_t helpers) : helpers_(helpers) {}

ThreadPool::~ThreadPool() { dismiss(); }

void ThreadPool::run(std::size_t parts, const Job& job) {
  forget_if_forked();
  if (!shift_) {
    shift_ = std::make_unique<Shift>(helpers_);
  }
  shift_->run(parts, job);
}

void ThreadPool::dismiss() {
  forget_if_forked();
  shift_.reset();
}

void ThreadPool::forget_if_forked() {
  if (shift_ && shift_->is_foreign()) {
    // NOLINTNEXTLINE(*-unused-return-value): its threads are not here, and one may hold its lock.
    static_cast<void>(shift_.release());
  }
}

}  // namespace fastenv::envs
