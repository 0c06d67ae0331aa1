// Finding the few rows that are flagged, in arrays of zeros and ones.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>

namespace fastenv {

// Calls `visit` with each row that is 1 in either array, in order.
template <typename Visit>
void for_each_flagged(std::span<const std::uint8_t> some, std::span<const std::uint8_t> others,
                      const Visit& visit) {
  constexpr std::size_t kGroup = 64;
  constexpr std::uint64_t kGather = 0x0102040810204080;  // Eight flags into the top byte.
  std::size_t first = 0;
  // A bit a row, so that a branch is mispredicted once a group and not once a flag.
  for (; std::endian::native == std::endian::little && first + kGroup <= some.size();
       first += kGroup) {
    std::uint64_t bits = 0;
    for (std::size_t offset = 0; offset < kGroup; offset += sizeof(bits)) {
      std::uint64_t left = 0;
      std::uint64_t right = 0;
      std::memcpy(&left, &some[first + offset], sizeof(left));
      std::memcpy(&right, &others[first + offset], sizeof(right));
      bits |= (((left | right) * kGather) >> 56U) << offset;
    }
    for (; bits != 0; bits &= bits - 1) {
      visit(first + static_cast<std::size_t>(std::countr_zero(bits)));
    }
  }
  for (std::size_t row = first; row < some.size(); ++row) {
    if (some[row] != 0 || others[row] != 0) {
      visit(row);
    }
  }
}

}  // namespace fastenv
