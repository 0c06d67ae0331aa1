// Functions with no branches and no library calls, so that a loop over them is vectorised and
// gives the same bits with every instruction set.
#pragma once

#include <bit>
#include <cstdint>
#include <numbers>

// Inlined code is compiled for the instruction set of its caller.
#define FASTENV_INLINE [[gnu::always_inline]] inline

namespace fastenv::envs {

inline constexpr double kPi = std::numbers::pi;

// Adding this rounds to a whole number, which is then in the low bits.
inline constexpr double kRounder = 0x1.8p52;

template <typename Real>
FASTENV_INLINE Real clamped(Real value, Real low, Real high) {
  const Real raised = value < low ? low : value;
  return raised > high ? high : raised;
}

// The same angle, between -pi and pi.
FASTENV_INLINE double wrapped(double angle) {
  const double turns = ((angle * (0.5 / kPi)) + kRounder) - kRounder;
  return angle - (turns * (2 * kPi));
}

// 1/Power! - square/(Power + 2)! + ..., up to the power `Last`.
template <int Power, int Last>
FASTENV_INLINE double taylor_tail(double square) {
  constexpr double kTerm = [] {
    double factorial = 1;
    for (int factor = 2; factor <= Power; ++factor) {
      factorial *= factor;
    }
    return 1 / factorial;
  }();
  if constexpr (Power == Last) {
    return kTerm;
  } else {
    return kTerm - (square * taylor_tail<Power + 2, Last>(square));
  }
}

struct Direction {
  double sin;
  double cos;
};

// Within 1e-15 for angles up to 1e8.
FASTENV_INLINE Direction direction(double angle) {
  // A quarter turn in three parts. The first two are short, so their multiples are exact.
  constexpr double kHigh = 0x1.921fb5p0;
  constexpr double kMiddle = (kPi / 2) - kHigh;
  constexpr double kLow = 6.123233995736766e-17;
  const double shifted = (angle * (2 / kPi)) + kRounder;
  const double quarters = shifted - kRounder;
  const double rest = ((angle - (quarters * kHigh)) - (quarters * kMiddle)) - (quarters * kLow);
  const double square = rest * rest;
  const auto sine = std::bit_cast<std::uint64_t>(rest * taylor_tail<1, 15>(square));
  const auto cosine = std::bit_cast<std::uint64_t>(taylor_tail<0, 16>(square));

  // An odd quadrant swaps the two, and the quadrant's second bit gives the signs.
  const auto quadrant = std::bit_cast<std::uint64_t>(shifted);
  const std::uint64_t swap = (sine ^ cosine) & (0 - (quadrant & 1U));
  return {.sin = std::bit_cast<double>(sine ^ swap ^ ((quadrant & 2U) << 62U)),
          .cos = std::bit_cast<double>(cosine ^ swap ^ (((quadrant + 1) & 2U) << 62U))};
}

}  // namespace fastenv::envs
