// The stream of NumPy's default generator, PCG64 (O'Neill's XSL RR 128/64), from a given state.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace fastenv::envs {

class Generator {
 public:
  // The state and then the increment, each with its high half first.
  using Words = std::array<std::uint64_t, 4>;

  Generator() = default;
  explicit Generator(const Words& words)
      : state_(joined(words[0], words[1])), increment_(joined(words[2], words[3])) {}

  [[nodiscard]] Words words() const {
    return {high(state_), low(state_), high(increment_), low(increment_)};
  }

  double uniform(double least, double most) {
    state_ = (state_ * joined(0x2360ed051fc65da4, 0x4385df649fccf645)) + increment_;
    const std::uint64_t bits =
        std::rotr(high(state_) ^ low(state_), static_cast<int>(high(state_) >> 58U));
    return least + ((most - least) * (static_cast<double>(bits >> 11U) * 0x1p-53));
  }

 private:
  using Wide = __uint128_t;

  static constexpr Wide joined(std::uint64_t upper, std::uint64_t lower) {
    return (Wide{upper} << 64U) | lower;
  }
  static std::uint64_t high(Wide value) { return static_cast<std::uint64_t>(value >> 64U); }
  static std::uint64_t low(Wide value) { return static_cast<std::uint64_t>(value); }

  Wide state_ = 0;
  Wide increment_ = 1;
};

}  // namespace fastenv::envs
