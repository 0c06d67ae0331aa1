#include "fusion/atari/area_resize.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

#include "fusion/atari/vectorised.hpp"

namespace fastenv::atari {
namespace {

void add_weighted(const float* __restrict values, float weight, std::size_t size,
                  float* __restrict sums) {
  for (std::size_t at = 0; at < size; ++at) {
    sums[at] += weight * values[at];
  }
}

void round_to_bytes(const float* __restrict values, std::size_t size,
                    std::uint8_t* __restrict bytes) {
  constexpr float kShift = 0x1p23F;  // Adding it rounds to even, into the low bits.
  for (std::size_t at = 0; at < size; ++at) {
    bytes[at] = static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(values[at] + kShift));
  }
}

}  // namespace

std::vector<AreaResize::Coverage> AreaResize::coverages(std::size_t from, std::size_t to) {
  constexpr double kSliver = 1e-3;  // OpenCV ignores a pixel of which less is covered.
  const auto length = static_cast<double>(from);
  const double scale = 1 / (static_cast<double>(to) / length);  // Not always length / to.
  std::vector<Coverage> all(to);
  for (std::size_t output = 0; output < to; ++output) {
    const double begin = static_cast<double>(output) * scale;
    const double area = std::min(scale, length - begin);
    Coverage& coverage = all[output];
    for (auto pixel = static_cast<std::size_t>(begin); pixel < from; ++pixel) {
      const auto edge = static_cast<double>(pixel);
      const double covered = std::min(edge + 1, begin + scale) - std::max(edge, begin);
      if (covered > kSliver) {
        coverage.first = pixel - coverage.weights.size();
        coverage.weights.push_back(static_cast<float>(covered / area));
      }
    }
  }
  return all;
}

AreaResize::AreaResize(ImageShape from, std::size_t height, std::size_t width)
    : from_(from), to_{.height = height, .width = width, .channels = from.channels} {
  if (to_.size() == 0 || height > from.height || width > from.width) {
    throw std::invalid_argument("an area resize must shrink the image, to at least one pixel");
  }
  rows_ = coverages(from.height, height);
  const std::vector<Coverage> columns = coverages(from.width, width);
  for (const Coverage& column : columns) {
    taps_ = std::max(taps_, column.weights.size());
  }
  const std::size_t blocks = (to_.row_size() + kLanes - 1) / kLanes;
  sources_.resize(blocks);
  weights_.resize(blocks * taps_);
#ifdef __x86_64__
  can_shuffle_ = has_avx2();
#endif
  for (std::size_t value = 0; value < to_.row_size(); ++value) {
    const Coverage& column = columns[value / from.channels];
    const std::size_t block = value / kLanes;
    const std::size_t lane = value % kLanes;
    Sources& sources = sources_[block];
    sources.offsets[lane] =
        static_cast<std::uint32_t>((column.first * from.channels) + (value % from.channels));
    const std::uint32_t distance = sources.offsets[lane] - sources.offsets[lane / 4 * 4];
    can_shuffle_ = can_shuffle_ && distance < kWindow;
    sources.shuffle[lane] = distance | 0x80808000;  // A set top bit gives a zero byte.
    for (std::size_t tap = 0; tap < column.weights.size(); ++tap) {
      weights_[(block * taps_) + tap].lanes[lane] = column.weights[tap];
    }
  }
  padded_row_.resize(from.row_size() + (taps_ * from.channels) + kWindow);
  shrunk_row_.resize(blocks * kLanes);
  sums_.resize(blocks * kLanes);
}

#ifdef __x86_64__

[[gnu::target("avx2")]] void AreaResize::shrink_row_with_shuffles() {
  const Floats* weights = weights_.data();
  float* result = shrunk_row_.data();
  for (const Sources& sources : sources_) {
    const __m256i shuffle =
        _mm256_load_si256(reinterpret_cast<const __m256i*>(sources.shuffle.data()));
    const std::uint8_t* row = padded_row_.data();
    __m256 sum = _mm256_setzero_ps();
    for (std::size_t tap = 0; tap < taps_; ++tap, row += from_.channels, ++weights) {
      const __m256i windows =
          _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(row + sources.offsets[4]),
                              reinterpret_cast<const __m128i*>(row + sources.offsets[0]));
      const __m256 values = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(windows, shuffle));
      sum += values * _mm256_load_ps(weights->lanes.data());
    }
    _mm256_storeu_ps(result, sum);
    result += kLanes;
  }
}

#endif

void AreaResize::shrink_row(const std::uint8_t* row) {
  std::memcpy(padded_row_.data(), row, from_.row_size());
#ifdef __x86_64__
  if (can_shuffle_) {
    shrink_row_with_shuffles();
    return;
  }
#endif
  for (std::size_t block = 0; block < sources_.size(); ++block) {
    Floats sum;
    for (std::size_t tap = 0; tap < taps_; ++tap) {
      const std::uint8_t* shifted = padded_row_.data() + (tap * from_.channels);
      for (std::size_t lane = 0; lane < kLanes; ++lane) {
        const auto value = static_cast<float>(shifted[sources_[block].offsets[lane]]);
        sum.lanes[lane] += value * weights_[(block * taps_) + tap].lanes[lane];
      }
    }
    std::ranges::copy(sum.lanes, &shrunk_row_[block * kLanes]);
  }
}

void AreaResize::apply(const std::uint8_t* image, std::uint8_t* result) {
  vectorised([&] {
    const std::size_t row_size = from_.row_size();
    const std::uint8_t* shrunk = nullptr;  // A row whose result is in shrunk_row_.
    for (const Coverage& coverage : rows_) {
      std::ranges::fill(sums_, 0.0F);
      const std::uint8_t* row = image + (coverage.first * row_size);
      for (const float weight : coverage.weights) {
        if (row != shrunk && (shrunk == nullptr || std::memcmp(row, shrunk, row_size) != 0)) {
          shrink_row(row);
        }
        shrunk = row;
        row += row_size;
        add_weighted(shrunk_row_.data(), weight, sums_.size(), sums_.data());
      }
      round_to_bytes(sums_.data(), to_.row_size(), result);
      result += to_.row_size();
    }
  });
}

}  // namespace fastenv::atari
