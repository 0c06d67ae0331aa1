#include "ipc/ring.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace fastenv {
namespace {

// Each entry starts with one word: a message's size, or a mark.
using Word = std::uint64_t;
constexpr Word kWrapMark = Word{1} << 63U;  // Go on at the start of this ring.
constexpr Word kMoveMark = Word{1} << 62U;  // Go on in the ring whose capacity is the other bits.
constexpr std::size_t kFirstCapacity = std::size_t{16} << 10U;

std::size_t first_capacity() { return round_up_to_pages(kFirstCapacity); }

std::size_t entry_bytes(std::size_t message_size) {
  return sizeof(Word) + ((message_size + sizeof(Word) - 1) / sizeof(Word) * sizeof(Word));
}

void put_word(std::byte* target, Word word) { std::memcpy(target, &word, sizeof(word)); }

}  // namespace

std::size_t first_ring_file_bytes() { return 4 * first_capacity(); }

RingEnd::RingEnd(const Descriptor& file, unsigned side, std::atomic<std::uint64_t>& released)
    : file_(&file), side_(side), released_(&released), ring_(map(first_capacity())) {}

Mapping RingEnd::map(std::size_t capacity) const {
  return {*file_, (2 + side_) * capacity, capacity};
}

void RingEnd::move_to(Mapping ring) {
  ring_ = std::move(ring);
  position_ += room_before_end();
}

// One word more always stays free, for a mark.
bool RingWriter::has_room(std::size_t bytes) {
  const auto fits = [&] { return position_ - free_before_ + bytes + sizeof(Word) <= ring_.size(); };
  if (!fits()) {
    free_before_ = std::max(free_before_, released_->load(std::memory_order_acquire));
  }
  return fits();
}

void RingWriter::make_room(std::size_t bytes) {
  const bool fits_here = bytes <= room_before_end();
  if (!fits_here && has_room(room_before_end() + bytes)) {
    put_word(here(), kWrapMark);
    position_ += room_before_end();
  } else if (!fits_here || !has_room(bytes)) {
    // Room for this message, for the one that the reader still holds, and for a wrap's waste.
    const std::size_t capacity =
        std::max(2 * ring_.size(), std::bit_ceil((3 * bytes) + sizeof(Word)));
    file_->extend_over((3 + side_) * capacity);
    Mapping larger = map(capacity);
    put_word(here(), kMoveMark | capacity);
    move_to(std::move(larger));
    free_before_ = position_;
  }
}

void RingWriter::write(Bytes message) {
  const std::size_t bytes = entry_bytes(message.size());
  make_room(bytes);
  put_word(here(), message.size());
  copy_bytes(here() + sizeof(Word), message.data(), message.size());
  position_ += bytes;
}

Bytes RingReader::read() {
  const auto word_here = [this] { return Reader({here(), sizeof(Word)}).get<Word>(); };
  Word word = word_here();
  if (word == kWrapMark) {
    position_ += room_before_end();
    word = word_here();
  } else if ((word & kMoveMark) != 0 && std::has_single_bit(word ^ kMoveMark)) {
    move_to(map(word ^ kMoveMark));
    word = word_here();
  }
  if (word > room_before_end() - sizeof(Word)) {
    throw MalformedMessage();
  }
  released_->store(position_, std::memory_order_release);
  const Bytes message(here() + sizeof(Word), word);
  position_ += entry_bytes(word);
  return message;
}

}  // namespace fastenv
