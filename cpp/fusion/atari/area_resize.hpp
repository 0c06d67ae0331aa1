// Shrinks 8-bit images as OpenCV's INTER_AREA does when the scale is not a whole number.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "fusion/atari/pixels.hpp"

namespace fastenv::atari {

// An output pixel is the mean of the area that it covers. The last bit depends on the order of
// operations: float32 products are summed from left to right, those sums are weighted and summed
// from top to bottom, and the total is rounded to even.
//
// Not thread-safe: it holds scratch rows.
class AreaResize {
 public:
  // Throws std::invalid_argument if the result would be empty, or larger in either direction.
  AreaResize(ImageShape from, std::size_t height, std::size_t width);

  [[nodiscard]] ImageShape from() const { return from_; }
  [[nodiscard]] ImageShape to() const { return to_; }

  void apply(const std::uint8_t* image, std::uint8_t* result);

 private:
  static constexpr std::size_t kLanes = 8;
  static constexpr std::size_t kWindow = 16;  // The bytes that one shuffle can pick from.

  struct alignas(32) Floats {
    std::array<float, kLanes> lanes{};
  };

  // The source pixels along one axis that an output pixel covers.
  struct Coverage {
    std::size_t first = 0;
    std::vector<float> weights;
  };

  // Where each of kLanes neighbouring output values has its first source byte.
  struct alignas(32) Sources {
    std::array<std::uint32_t, kLanes> shuffle{};  // Relative to the first of each four lanes.
    std::array<std::uint32_t, kLanes> offsets{};
  };

  static std::vector<Coverage> coverages(std::size_t from, std::size_t to);
  void shrink_row(const std::uint8_t* row);
  void shrink_row_with_shuffles();

  ImageShape from_;
  ImageShape to_;
  std::vector<Coverage> rows_;
  std::size_t taps_ = 0;  // The most source pixels in a row that an output pixel covers.
  std::vector<Sources> sources_;
  std::vector<Floats> weights_;  // taps_ for each of sources_, padded with zeros.
  bool can_shuffle_ = false;

  std::vector<std::uint8_t> padded_row_;
  std::vector<float> shrunk_row_;  // These two are padded to whole blocks of kLanes.
  std::vector<float> sums_;
};

}  // namespace fastenv::atari
