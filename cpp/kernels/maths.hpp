// Functions with no branches and no library calls, so that a loop over them is vectorised and
// gives the same bits with every instruction set.
#pragma once

#include <array>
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

constexpr double inverse_factorial(int number) {
  double factorial = 1;
  for (int factor = 2; factor <= number; ++factor) {
    factorial *= factor;
  }
  return 1 / factorial;
}

// Eight terms of 1/First! - square/(First + 2)! + ..., summed in pairs and not in one chain, as
// a kernel's speed is bound by its longest chain of operations.
template <int First>
FASTENV_INLINE double taylor_series(double square) {
  constexpr auto kTerms = [] {
    std::array<double, 8> terms{};
    int power = First;
    for (double& term : terms) {
      term = inverse_factorial(power);
      power += 2;
    }
    return terms;
  }();
  const double fourth = square * square;
  const double early =
      (kTerms[0] - (kTerms[1] * square)) + (fourth * (kTerms[2] - (kTerms[3] * square)));
  const double late =
      (kTerms[4] - (kTerms[5] * square)) + (fourth * (kTerms[6] - (kTerms[7] * square)));
  return early + (fourth * fourth * late);
}

struct Direction {
  double sin;
  double cos;
};

// Within 2e-15 for angles up to 1e8.
FASTENV_INLINE Direction direction(double angle) {
  // A quarter turn in three parts. The first two are short, so their multiples are exact.
  constexpr double kHigh = 0x1.921fb5p0;
  constexpr double kMiddle = (kPi / 2) - kHigh;
  constexpr double kLow = 6.123233995736766e-17;
  const double shifted = (angle * (2 / kPi)) + kRounder;
  const double quarters = shifted - kRounder;
  const double rest = ((angle - (quarters * kHigh)) - (quarters * kMiddle)) - (quarters * kLow);
  const double square = rest * rest;
  const auto sine = std::bit_cast<std::uint64_t>(rest * taylor_series<1>(square));
  const auto cosine = std::bit_cast<std::uint64_t>(taylor_series<0>(square));

  // An odd quadrant swaps the two, and the quadrant's second bit gives the signs.
  const auto quadrant = std::bit_cast<std::uint64_t>(shifted);
  // GCC 14 does not vectorise the plainer mask, 0 - (quadrant & 1).
  const std::uint64_t swap = (sine ^ cosine) & (((quadrant + 1) & 1U) - 1);
  return {.sin = std::bit_cast<double>(sine ^ swap ^ ((quadrant & 2U) << 62U)),
          .cos = std::bit_cast<double>(cosine ^ swap ^ (((quadrant + 1) & 2U) << 62U))};
}

}  // namespace fastenv::envs
