#include "ipc/memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "ipc/platform.hpp"

namespace fastenv {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;

std::size_t page_size() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

}  // namespace

void throw_system_error(const char* what) {
  throw std::system_error(errno, std::generic_category(), what);
}

std::size_t round_up_to_pages(std::size_t bytes) {
  const std::size_t page = page_size();
  return (bytes + page - 1) / page * page;
}

Descriptor::~Descriptor() {
  if (is_open()) {
    close(number_);
  }
}

Descriptor Descriptor::anonymous_file() {
  Descriptor file(platform::create_anonymous_file());
  if (!file.is_open()) {
    throw_system_error("cannot create shared memory");
  }
  return file;
}

Descriptor Descriptor::duplicate(int number) {
  Descriptor copy(fcntl(number, F_DUPFD_CLOEXEC, 0));
  if (!copy.is_open()) {
    throw_system_error("cannot duplicate a descriptor");
  }
  return copy;
}

void Descriptor::reserve(std::size_t bytes) const {
  struct stat status{};
  const auto length = static_cast<off_t>(bytes);
  if (fstat(number_, &status) != 0 ||
      (status.st_size < length && ftruncate(number_, length) != 0)) {
    throw_system_error("cannot grow shared memory");
  }
}

void Descriptor::extend_over(std::size_t bytes) const {
  const char zero = 0;
  if (pwrite(number_, &zero, 1, static_cast<off_t>(bytes - 1)) != 1) {
    throw_system_error("cannot grow shared memory");
  }
}

Mapping::Mapping(const Descriptor& file, std::size_t offset, std::size_t bytes) {
  void* address =
      file.is_open()
          ? mmap(nullptr, bytes, kReadWrite, MAP_SHARED, file.number(), static_cast<off_t>(offset))
          : mmap(nullptr, bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) {
    throw_system_error("cannot map memory");
  }
  data_ = static_cast<std::byte*>(address);
  offset_ = offset;
  size_ = bytes;
}

Mapping::~Mapping() {
  if (data_ != nullptr) {
    munmap(data_, size_);
  }
}

bool Mapping::make_private(const Descriptor& file) noexcept {
  if (mmap(data_, size_, kReadWrite, MAP_PRIVATE | MAP_FIXED, file.number(),
           static_cast<off_t>(offset_)) == MAP_FAILED) {
    return false;
  }
  // A page follows the file until it is first written. An atomic write of the same value cuts
  // that tie and cannot undo another thread's write.
  const std::size_t page = page_size();
  for (std::size_t at = 0; at < size_; at += page) {
    auto* first = reinterpret_cast<volatile unsigned char*>(data_ + at);
    unsigned char seen = *first;
    __atomic_compare_exchange_n(first, &seen, seen, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  }
  return true;
}

}  // namespace fastenv
