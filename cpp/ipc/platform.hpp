// All that is particular to Linux. FASTENV_PORTABLE selects plain POSIX instead.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

namespace fastenv::platform {

// A file with no name, closed on exec. Returns -1 and sets errno on failure.
int create_anonymous_file();

// Has the kernel kill this process when its parent dies, where it can.
void die_with_parent();

// Makes this process the parent of its descendants' orphans, where it can.
void adopt_orphans();

// Whether processes can wait on a word of shared memory. If not, the next two do nothing.
bool has_futexes();
// Waits while `word` is `seen`, for a wake that has one of `bits`. Returns false after a signal.
bool wait_on(const std::atomic<std::uint32_t>& word, std::uint32_t seen, std::uint32_t bits,
             std::chrono::milliseconds timeout);
void wake_on(const std::atomic<std::uint32_t>& word, int waiters, std::uint32_t bits);

// `omp_pause_resource_all` of each copy of GNU's OpenMP runtime that is loaded. It ends the
// threads that the calling thread has used.
using OpenMpEnder = int (*)(int);
inline constexpr int kOpenMpSoftPause = 1;
std::vector<OpenMpEnder> openmp_enders();

// Keeps a thread near one CPU without confining what it runs: the thread is pinned only while it
// waits, so the threads and processes that an env starts inherit the whole affinity mask.
// For use by one thread.
class HomeCpu {
 public:
  // A negative number means that there is no home.
  explicit HomeCpu(int cpu) : cpu_(cpu) {}

  void pin();
  void unpin();
  void return_home();

 private:
  int cpu_;
  std::vector<unsigned char> saved_mask_;  // Empty unless pinned.
};

}  // namespace fastenv::platform
