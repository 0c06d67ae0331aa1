// Owners of descriptors and of mapped memory. Not thread safe.
#pragma once

#include <cstddef>
#include <utility>

namespace fastenv {

[[noreturn]] void throw_system_error(const char* what);

std::size_t round_up_to_pages(std::size_t bytes);

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  static Descriptor anonymous_file();
  static Descriptor duplicate(int number);

  // Lengthens the file to at least `bytes`. Pages take memory only once they are touched.
  void reserve(std::size_t bytes) const;
  // Likewise, but safe while another process does the same. It zeroes the last of those bytes.
  void extend_over(std::size_t bytes) const;

  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] bool is_open() const { return number_ >= 0; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_ = -1;
};

class Mapping {
 public:
  Mapping() = default;
  // Maps part of `file` for sharing or, if the file is not open, private memory.
  Mapping(const Descriptor& file, std::size_t offset, std::size_t bytes);
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(offset_, other.offset_);
    std::swap(size_, other.size_);
    return *this;
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  // Turns a shared mapping into a private copy at the same address, even while other threads
  // use it. Returns false if the kernel refuses.
  [[nodiscard]] bool make_private(const Descriptor& file) noexcept;

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  std::size_t offset_ = 0;
  std::size_t size_ = 0;
};

}  // namespace fastenv
