// Bounds-checked writing and reading of messages. Neither class is thread safe.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <vector>

namespace fastenv {

using Bytes = std::span<const std::byte>;

inline constexpr std::size_t kMaxMessageBytes = std::size_t{1} << 30U;

class MalformedMessage : public std::runtime_error {
 public:
  MalformedMessage() : std::runtime_error("a message between fastenv's processes is malformed") {}
};

class MessageTooLarge : public std::length_error {
 public:
  MessageTooLarge()
      : std::length_error(
            "the actions, infos or call values of one worker exceed the limit of 1 GiB a message; "
            "send less at a time, or use more workers") {}
};

// A memcpy that makes no call for the sizes of single numbers.
inline void copy_bytes(void* target, const void* source, std::size_t count) {
  if (count == sizeof(std::uint64_t)) {
    std::memcpy(target, source, sizeof(std::uint64_t));
  } else if (count != 0) {
    std::memcpy(target, source, count);
  }
}

class Writer {
 public:
  // Makes room for `count` bytes. The pointer is valid until the next write.
  [[gnu::always_inline]] std::byte* extend(std::size_t count) {
    if (count > buffer_.size() - size_) {
      grow(count);
    }
    std::byte* start = buffer_.data() + size_;
    size_ += count;
    return start;
  }

  void append(const void* data, std::size_t count) { copy_bytes(extend(count), data, count); }

  // Several values at once cost one check of the room.
  template <typename... Values>
  [[gnu::always_inline]] void put(Values... values) {
    static_assert((std::is_trivially_copyable_v<Values> && ...));
    std::byte* at = extend((sizeof(Values) + ...));
    ((std::memcpy(at, &values, sizeof(Values)), at += sizeof(Values)), ...);
  }

  template <typename T>
  void patch(std::size_t position, T value) {
    std::memcpy(buffer_.data() + position, &value, sizeof(T));
  }

  // Runs `write`, and puts the size of what it wrote in front of it.
  template <typename Write>
  void sized(const Write& write) {
    const std::size_t start = size_;
    put<std::uint32_t>(0);
    write();
    patch(start, static_cast<std::uint32_t>(size_ - start - sizeof(std::uint32_t)));
  }

  void rewind(std::size_t position = 0) { size_ = position; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] Bytes bytes() const { return {buffer_.data(), size_}; }

 private:
  [[gnu::noinline]] void grow(std::size_t count) {
    if (count > kMaxMessageBytes - size_) {
      throw MessageTooLarge();
    }
    buffer_.resize(std::min(kMaxMessageBytes, std::max(size_ + count, 2 * buffer_.size())));
  }

  std::vector<std::byte> buffer_;
  std::size_t size_ = 0;
};

class Reader {
 public:
  explicit Reader(Bytes bytes) : rest_(bytes) {}

  Bytes take(std::size_t count) {
    if (count > rest_.size()) {
      refuse();
    }
    const Bytes taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }

  template <typename T>
  T get() {
    static_assert(std::is_trivially_copyable_v<T>);
    T value{};
    std::memcpy(&value, take(sizeof(T)).data(), sizeof(T));
    return value;
  }

  Bytes sized() { return take(get<std::uint32_t>()); }
  [[nodiscard]] bool done() const { return rest_.empty(); }
  [[nodiscard]] Bytes rest() const { return rest_; }

 private:
  // Out of line, so that reads are small enough to inline.
  [[noreturn, gnu::noinline]] static void refuse() { throw MalformedMessage(); }

  Bytes rest_;
};

}  // namespace fastenv
