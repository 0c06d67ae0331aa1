// The classic control problems, one env at a time, with Gymnasium's constants and precisions.
//
// A model has `start`, `bearing`, `advance`, `judge` and `observe`. All but the first run in
// vectorised loops, so they choose between values and never branch. `bearing` is the sine and
// cosine that `advance` needs first, and `setting` is the env's one keyword.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <string_view>

#include "kernels/generator.hpp"
#include "kernels/maths.hpp"

namespace fastenv::envs {

struct Verdict {
  double reward;
  double terminated;
};

// Truth is a number here, 0 or 1, as `&&` and `||` would branch.
FASTENV_INLINE double truth(bool holds) { return holds ? 1.0 : 0.0; }

FASTENV_INLINE float single(double value) { return static_cast<float>(value); }

// Barto, Sutton and Anderson's pole on a cart, without friction, by Euler's method.
struct CartPole {
  using State = std::array<double, 4>;  // Position, its rate, angle, its rate.
  static constexpr std::string_view kName = "CartPole";
  static constexpr int kChoices = 2;
  static constexpr std::size_t kRowsPerThread = 32768;

  static State start(Generator& generator) {
    State state{};
    for (double& value : state) {
      value = generator.uniform(-0.05, 0.05);
    }
    return state;
  }

  FASTENV_INLINE static Direction bearing(const State& state) { return direction(state[2]); }

  FASTENV_INLINE static State advance(const State& state, Direction pole, double action,
                                      double /*setting*/) {
    constexpr double kGravity = 9.8;
    constexpr double kMass = 1.1;
    constexpr double kPoleShare = 0.1 / kMass;
    constexpr double kHalfPole = 0.5;
    constexpr double kSeconds = 0.02;
    const auto [position, speed, angle, spin] = state;
    const double push = action > 0 ? 10 / kMass : -10 / kMass;
    const double drive = push + (kPoleShare * kHalfPole * spin * spin * pole.sin);
    const double spin_rate = ((kGravity * pole.sin) - (pole.cos * drive)) /
                             (kHalfPole * ((4.0 / 3) - (kPoleShare * pole.cos * pole.cos)));
    const double speed_rate = drive - (kPoleShare * kHalfPole * spin_rate * pole.cos);
    return {position + (kSeconds * speed), speed + (kSeconds * speed_rate),
            angle + (kSeconds * spin), spin + (kSeconds * spin_rate)};
  }

  FASTENV_INLINE static Verdict judge(const State& /*before*/, const State& after,
                                      double /*action*/, double only_punishes) {
    const double is_off_track = truth(std::fabs(after[0]) > 2.4);
    const double failed = std::fabs(after[2]) > 24 * kPi / 360 ? 1 : is_off_track;
    return {.reward = 1 - (only_punishes * (1 + failed)), .terminated = failed};
  }

  FASTENV_INLINE static std::array<float, 4> observe(const State& state) {
    return {single(state[0]), single(state[1]), single(state[2]), single(state[3])};
  }
};

// A rod of unit mass and length that a weak motor must swing up, by semi-implicit Euler.
struct Pendulum {
  using State = std::array<double, 2>;  // Angle from upright, its rate.
  static constexpr std::string_view kName = "Pendulum";
  static constexpr int kChoices = 0;
  static constexpr std::size_t kRowsPerThread = 8192;

  static State start(Generator& generator) {
    return {generator.uniform(-kPi, kPi), generator.uniform(-1, 1)};
  }

  FASTENV_INLINE static Direction bearing(const State& state) { return direction(state[0]); }

  FASTENV_INLINE static State advance(const State& state, Direction rod, double action,
                                      double gravity) {
    constexpr double kSeconds = 0.05;
    const double motor = single(3 * clamped(action, -2.0, 2.0));
    const double spin_rate = (1.5 * gravity * rod.sin) + motor;
    const double spin = clamped(state[1] + (spin_rate * kSeconds), -8.0, 8.0);
    return {state[0] + (spin * kSeconds), spin};
  }

  FASTENV_INLINE static Verdict judge(const State& before, const State& /*after*/, double action,
                                      double /*setting*/) {
    const double lean = wrapped(before[0]);
    const double torque = clamped(action, -2.0, 2.0);
    const double cost = (lean * lean) + (0.1 * before[1] * before[1]) + (0.001 * torque * torque);
    return {.reward = -cost, .terminated = 0};
  }

  FASTENV_INLINE static std::array<float, 3> observe(const State& state) {
    const Direction rod = direction(state[0]);
    return {single(rod.cos), single(rod.sin), single(state[1])};
  }
};

// Two links with a motor at the elbow, as in Sutton and Barto's book, by one Runge-Kutta step.
struct Acrobot {
  using State = std::array<double, 4>;  // Shoulder angle, elbow angle, and their rates.
  static constexpr std::string_view kName = "Acrobot";
  static constexpr int kChoices = 3;
  static constexpr std::size_t kRowsPerThread = 1024;

  static State start(Generator& generator) {
    State state{};
    for (double& value : state) {
      value = single(generator.uniform(-0.1, 0.1));
    }
    return state;
  }

  // Each link has unit mass, length and inertia, and its centre of mass halfway along.
  FASTENV_INLINE static State rates(const State& state, Direction elbow, double torque) {
    constexpr double kGravity = 9.8;
    constexpr double kElbowInertia = 1.25;
    const Direction shoulder = direction(state[0]);
    const double shoulder_inertia = 3.5 + elbow.cos;
    const double coupling = kElbowInertia + (0.5 * elbow.cos);
    const double lower_weight =
        0.5 * kGravity * ((shoulder.sin * elbow.cos) + (shoulder.cos * elbow.sin));
    const double on_shoulder = (elbow.sin * state[3] * ((0.5 * state[3]) + state[2])) -
                               (1.5 * kGravity * shoulder.sin) - lower_weight;
    const double on_elbow = torque - (0.5 * elbow.sin * state[2] * state[2]) - lower_weight;
    const double scale = 1 / ((shoulder_inertia * kElbowInertia) - (coupling * coupling));
    return {state[2], state[3], ((kElbowInertia * on_shoulder) - (coupling * on_elbow)) * scale,
            ((shoulder_inertia * on_elbow) - (coupling * on_shoulder)) * scale};
  }

  FASTENV_INLINE static State moved(const State& state, const State& rate, double time) {
    return {state[0] + (time * rate[0]), state[1] + (time * rate[1]), state[2] + (time * rate[2]),
            state[3] + (time * rate[3])};
  }

  FASTENV_INLINE static Direction bearing(const State& state) { return direction(state[1]); }

  FASTENV_INLINE static State rates(const State& state, double torque) {
    return rates(state, bearing(state), torque);
  }

  FASTENV_INLINE static State advance(const State& state, Direction elbow, double action,
                                      double /*setting*/) {
    constexpr double kSeconds = 0.2;
    const double torque = action - 1;
    const State first = rates(state, elbow, torque);
    const State second = rates(moved(state, first, kSeconds / 2), torque);
    const State third = rates(moved(state, second, kSeconds / 2), torque);
    const State fourth = rates(moved(state, third, kSeconds), torque);
    const State sum = moved(moved(moved(first, second, 2), third, 2), fourth, 1);
    const State next = moved(state, sum, kSeconds / 6);
    return {wrapped(next[0]), wrapped(next[1]), clamped(next[2], -4 * kPi, 4 * kPi),
            clamped(next[3], -9 * kPi, 9 * kPi)};
  }

  FASTENV_INLINE static Verdict judge(const State& /*before*/, const State& after,
                                      double /*action*/, double /*setting*/) {
    const Direction shoulder = direction(after[0]);
    const Direction elbow = direction(after[1]);
    const double height = (shoulder.sin * elbow.sin) - (shoulder.cos * elbow.cos) - shoulder.cos;
    const double is_up = truth(height > 1);
    return {.reward = is_up - 1, .terminated = is_up};
  }

  FASTENV_INLINE static std::array<float, 6> observe(const State& state) {
    const Direction shoulder = direction(state[0]);
    const Direction elbow = direction(state[1]);
    return {single(shoulder.cos), single(shoulder.sin), single(elbow.cos),
            single(elbow.sin),    single(state[2]),     single(state[3])};
  }
};

// Moore's car in a valley, with a wall on the left.
struct Valley {
  using State = std::array<double, 2>;  // Position, speed.
  static constexpr std::size_t kRowsPerThread = 32768;

  static State start(Generator& generator) { return {generator.uniform(-0.6, -0.4), 0}; }

  template <typename Real>
  FASTENV_INLINE static State roll(Real position, Real speed, Direction hill, Real engine) {
    constexpr auto kWall = static_cast<Real>(-1.2);
    constexpr auto kTopSpeed = static_cast<Real>(0.07);
    const auto slope = static_cast<Real>(0.0025 * hill.cos);
    speed = clamped(speed + (engine - slope), -kTopSpeed, kTopSpeed);
    position = clamped(position + speed, kWall, static_cast<Real>(0.6));
    const Real least_speed = position == kWall ? 0 : -kTopSpeed;
    return {position, speed < least_speed ? least_speed : speed};
  }

  FASTENV_INLINE static std::array<float, 2> observe(const State& state) {
    return {single(state[0]), single(state[1])};
  }
};

struct MountainCar : Valley {
  static constexpr std::string_view kName = "MountainCar";
  static constexpr int kChoices = 3;

  FASTENV_INLINE static Direction bearing(const State& state) { return direction(3 * state[0]); }

  FASTENV_INLINE static State advance(const State& state, Direction hill, double action,
                                      double /*setting*/) {
    return roll(state[0], state[1], hill, (action - 1) * 0.001);
  }

  FASTENV_INLINE static Verdict judge(const State& /*before*/, const State& after,
                                      double /*action*/, double goal_speed) {
    return {.reward = -1, .terminated = truth(after[0] >= 0.5) * truth(after[1] >= goal_speed)};
  }
};

// Gymnasium keeps this one in single precision, which decides the step that reaches the goal.
struct MountainCarContinuous : Valley {
  static constexpr std::string_view kName = "MountainCarContinuous";
  static constexpr int kChoices = 0;

  FASTENV_INLINE static Direction bearing(const State& state) {
    return direction(3 * single(state[0]));
  }

  FASTENV_INLINE static State advance(const State& state, Direction hill, double action,
                                      double /*setting*/) {
    return roll(single(state[0]), single(state[1]), hill,
                single(clamped(action, -1.0, 1.0)) * 0.0015F);
  }

  FASTENV_INLINE static Verdict judge(const State& /*before*/, const State& after, double action,
                                      double goal_speed) {
    const double arrived = truth(after[0] >= 0.45F) * truth(after[1] >= single(goal_speed));
    return {.reward = (100 * arrived) - (action * action * 0.1), .terminated = arrived};
  }
};

}  // namespace fastenv::envs
