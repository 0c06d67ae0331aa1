#include "fusion/atari/pixels.hpp"

#include <algorithm>
#include <cstring>

#include "fusion/atari/vectorised.hpp"

namespace fastenv::atari {
namespace {

constexpr std::size_t kRun = 16;  // Pixels that are compared with those above at a time.
constexpr std::size_t kVectorSize = 32;

// Unlike memcmp, this is inlined and has no branches.
template <std::size_t kSize>
bool have_same_bytes(const std::uint8_t* first, const std::uint8_t* second) {
  std::uint64_t difference = 0;
  for (std::size_t at = 0; at < kSize; at += sizeof(difference)) {
    std::uint64_t one = 0;
    std::uint64_t other = 0;
    std::memcpy(&one, first + at, sizeof(one));
    std::memcpy(&other, second + at, sizeof(other));
    difference |= one ^ other;
  }
  return difference == 0;
}

// A memcpy of this size would become a slower string instruction.
template <std::size_t kSize>
void copy_bytes(const std::uint8_t* from, std::uint8_t* to) {
  using Vector [[gnu::vector_size(kVectorSize)]] = std::uint8_t;
  static_assert(kSize % kVectorSize == 0);
#pragma GCC unroll 16
  for (std::size_t at = 0; at < kSize; at += kVectorSize) {
    Vector bytes;
    std::memcpy(&bytes, from + at, kVectorSize);
    std::memcpy(to + at, &bytes, kVectorSize);
  }
}

// Draws kRun pixels, and returns the bitwise or of their colours.
template <std::size_t kChannels>
std::uint32_t draw_run(const std::uint32_t* colours, const std::uint8_t* indices,
                       std::uint8_t* pixels) {
  std::uint32_t seen = 0;
#pragma GCC unroll 16
  for (std::size_t x = 0; x < kRun; ++x) {
    const std::uint32_t colour = colours[indices[x]];
    seen |= colour;
    // One store of four bytes is faster than three, and the next pixel overwrites the extra.
    std::memcpy(pixels + (x * kChannels), &colour, kChannels == 3 && x + 1 < kRun ? 4 : kChannels);
  }
  return seen;
}

template <typename Formula>
void convert_to_grey(const std::uint8_t* rgb, ImageShape shape, std::uint8_t* grey,
                     const Formula& formula) {
  vectorised([&] {
    const std::size_t width = shape.width;
    for (std::size_t y = 0; y < shape.height; ++y) {
      const std::uint8_t* __restrict from = rgb + (y * width * 3);
      std::uint8_t* __restrict to = grey + (y * width);
      if (y > 0 && std::memcmp(from, from - (width * 3), width * 3) == 0) {
        std::memcpy(to, to - width, width);
        continue;
      }
      for (std::size_t x = 0; x < width; ++x) {
        to[x] = formula(from[3 * x], from[(3 * x) + 1], from[(3 * x) + 2]);
      }
    }
  });
}

}  // namespace

template <std::size_t kChannels>
bool Palette::draw_rows(const std::uint8_t* indices, std::size_t height,
                        std::uint8_t* image) const {
  constexpr std::size_t kRowSize = kScreenWidth * kChannels;
  alignas(kVectorSize) std::array<std::uint8_t, kRowSize> row{};
  std::uint32_t seen = 0;
  for (std::size_t y = 0; y < height; ++y, indices += kScreenWidth, image += kRowSize) {
    if (y == 0 || !have_same_bytes<kScreenWidth>(indices, indices - kScreenWidth)) {
      for (std::size_t start = 0; start < kScreenWidth; start += kRun) {
        if (y == 0 || !have_same_bytes<kRun>(indices + start, indices + start - kScreenWidth)) {
          seen |= draw_run<kChannels>(colours_.data(), indices + start, &row[start * kChannels]);
        }
      }
    }
    copy_bytes<kRowSize>(row.data(), image);
  }
  return (seen & kUnknown) == 0;
}

bool Palette::draw(const std::uint8_t* indices, ImageShape shape, std::uint8_t* image) const {
  bool is_complete = false;
  vectorised([&] {
    is_complete = shape.channels == 1 ? draw_rows<1>(indices, shape.height, image)
                                      : draw_rows<3>(indices, shape.height, image);
  });
  return is_complete;
}

void Palette::learn(const std::uint8_t* indices, ImageShape shape, const std::uint8_t* image) {
  for (std::size_t pixel = 0; pixel < shape.height * shape.width; ++pixel) {
    if (std::uint32_t& colour = colours_[indices[pixel]]; colour == kUnknown) {
      colour = 0;
      std::memcpy(&colour, image + (pixel * shape.channels), shape.channels);
    }
  }
}

void maximum(const std::uint8_t* first, const std::uint8_t* second, std::size_t size,
             std::uint8_t* result) {
  vectorised([=] {
    std::transform(first, first + size, second, result,
                   [](std::uint8_t one, std::uint8_t other) { return std::max(one, other); });
  });
}

void grey_like_opencv(const std::uint8_t* rgb, ImageShape shape, std::uint8_t* grey) {
  // The weights of ITU-R BT.601, in 15-bit fixed point.
  convert_to_grey(rgb, shape, grey, [](unsigned red, unsigned green, unsigned blue) {
    const unsigned sum = (red * 9798) + (green * 19235) + (blue * 3735);
    return static_cast<std::uint8_t>((sum + 16384) >> 15U);
  });
}

void grey_like_gymnasium(const std::uint8_t* rgb, ImageShape shape, std::uint8_t* grey) {
  convert_to_grey(rgb, shape, grey, [](int red, int green, int blue) {
    return static_cast<std::uint8_t>((red * 0.2125) + (green * 0.7154) + (blue * 0.0721));
  });
}

}  // namespace fastenv::atari
