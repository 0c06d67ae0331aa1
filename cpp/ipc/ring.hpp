// A queue of messages in a shared file, from one writing thread to one reading thread.
//
// Writing never blocks: a writer that finds no room moves to a larger ring, and leaves a mark that
// the reader follows. The two queues of a file have the sides 0 and 1, and a ring of C bytes lies
// at (2 + side) * C, so no two rings overlap and the start of the file is free for a header.
//
// A Doorbell must order each write before its read.
#pragma once

#include <atomic>
#include <cstdint>

#include "ipc/memory.hpp"
#include "ipc/wire.hpp"

namespace fastenv {

// Positions only grow, and a ring's capacity is a power of two.
class RingEnd {
 protected:
  // The reader has finished with all that precedes the position in `released`.
  RingEnd(const Descriptor& file, unsigned side, std::atomic<std::uint64_t>& released);

  [[nodiscard]] Mapping map(std::size_t capacity) const;
  void move_to(Mapping ring);
  [[nodiscard]] std::size_t room_before_end() const { return ring_.size() - offset(); }
  [[nodiscard]] std::size_t offset() const { return position_ & (ring_.size() - 1); }
  [[nodiscard]] std::byte* here() const { return ring_.data() + offset(); }

  const Descriptor* file_;
  unsigned side_;
  std::atomic<std::uint64_t>* released_;
  Mapping ring_;
  std::uint64_t position_ = 0;
};

class RingWriter : RingEnd {
 public:
  RingWriter(const Descriptor& file, unsigned side, std::atomic<std::uint64_t>& released)
      : RingEnd(file, side, released) {}

  void write(Bytes message);

 private:
  [[nodiscard]] bool has_room(std::size_t bytes);
  void make_room(std::size_t bytes);

  std::uint64_t free_before_ = 0;  // Spares most reads of the other process's cache line.
};

class RingReader : RingEnd {
 public:
  RingReader(const Descriptor& file, unsigned side, std::atomic<std::uint64_t>& released)
      : RingEnd(file, side, released) {}

  // A message must be there. It is valid until the next read.
  Bytes read();
};

// The length of a file whose rings have not grown. The header fits into the first half.
std::size_t first_ring_file_bytes();

}  // namespace fastenv
