#include "ipc/platform.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <string>

#if defined(__linux__) && !defined(FASTENV_PORTABLE)
#define FASTENV_LINUX
#include <dlfcn.h>
#include <link.h>
#include <linux/futex.h>
#include <linux/memfd.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cerrno>
#include <csignal>
#include <ctime>
#endif

namespace fastenv::platform {
namespace {

int create_unlinked_file() {
  const char* folder = std::getenv("TMPDIR");
  std::string path = std::string(folder != nullptr ? folder : "/tmp") + "/fastenv-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor >= 0) {
    unlink(path.c_str());
  }
  return descriptor;
}

}  // namespace

#ifdef FASTENV_LINUX

int create_anonymous_file() {
  // glibc has a wrapper only from 2.27, and a sandbox may refuse the call.
  const auto descriptor = static_cast<int>(syscall(SYS_memfd_create, "fastenv", MFD_CLOEXEC));
  return descriptor >= 0 ? descriptor : create_unlinked_file();
}

void die_with_parent() { prctl(PR_SET_PDEATHSIG, SIGKILL); }

void adopt_orphans() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

bool has_futexes() { return true; }

bool wait_on(const std::atomic<std::uint32_t>& word, std::uint32_t seen, std::uint32_t bits,
             std::chrono::milliseconds timeout) {
  const std::chrono::nanoseconds end =
      std::chrono::steady_clock::now().time_since_epoch() + timeout;
  const timespec deadline{.tv_sec = end / std::chrono::seconds(1),
                          .tv_nsec = (end % std::chrono::seconds(1)).count()};
  return syscall(SYS_futex, &word, FUTEX_WAIT_BITSET, seen, &deadline, nullptr, bits) == 0 ||
         errno != EINTR;
}

void wake_on(const std::atomic<std::uint32_t>& word, int waiters, std::uint32_t bits) {
  syscall(SYS_futex, &word, FUTEX_WAKE_BITSET, waiters, nullptr, nullptr, bits);
}

std::vector<OpenMpEnder> openmp_enders() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
        if (std::strstr(library->dlpi_name, "/libgomp") != nullptr) {
          static_cast<std::vector<std::string>*>(found)->emplace_back(library->dlpi_name);
        }
        return 0;
      },
      &paths);
  std::vector<OpenMpEnder> enders;
  for (const std::string& path : paths) {
    // The handle is never closed, so that the function stays loaded.
    void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (void* end = library != nullptr ? dlsym(library, "omp_pause_resource_all") : nullptr) {
      enders.push_back(reinterpret_cast<OpenMpEnder>(end));
    }
  }
  return enders;
}

void HomeCpu::pin() {
  cpu_set_t mask;
  // The mask is read each time because an env, or an operator, may have narrowed it.
  if (cpu_ < 0 || sched_getaffinity(0, sizeof(mask), &mask) != 0 || !CPU_ISSET(cpu_, &mask)) {
    return;
  }
  saved_mask_.resize(sizeof(mask));
  std::memcpy(saved_mask_.data(), &mask, sizeof(mask));
  CPU_ZERO(&mask);
  CPU_SET(cpu_, &mask);
  sched_setaffinity(0, sizeof(mask), &mask);
}

void HomeCpu::unpin() {
  if (saved_mask_.empty()) {
    return;
  }
  cpu_set_t mask;
  std::memcpy(&mask, saved_mask_.data(), sizeof(mask));
  sched_setaffinity(0, sizeof(mask), &mask);
  saved_mask_.clear();
}

void HomeCpu::return_home() {
  if (cpu_ >= 0 && sched_getcpu() != cpu_) {
    pin();
    unpin();
  }
}

#else

int create_anonymous_file() { return create_unlinked_file(); }
void die_with_parent() {}
void adopt_orphans() {}
bool has_futexes() { return false; }
bool wait_on(const std::atomic<std::uint32_t>& /*word*/, std::uint32_t /*seen*/,
             std::uint32_t /*bits*/, std::chrono::milliseconds /*timeout*/) {
  return true;
}
void wake_on(const std::atomic<std::uint32_t>& /*word*/, int /*waiters*/, std::uint32_t /*bits*/) {}
std::vector<OpenMpEnder> openmp_enders() { return {}; }
void HomeCpu::pin() { static_cast<void>(cpu_); }
void HomeCpu::unpin() {}
void HomeCpu::return_home() {}

#endif

}  // namespace fastenv::platform
