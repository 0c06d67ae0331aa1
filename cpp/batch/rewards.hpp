// One reward per row, in one contiguous array. Not thread safe.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "ipc/wire.hpp"

namespace fastenv {

// A reward is `width` doubles. The first reward fixes the width, because a wrapper may have made
// a scalar of the vector that an env declares.
class Rewards {
 public:
  explicit Rewards(std::size_t rows) : rows_(rows), values_(rows) {}

  void add(std::size_t row, Bytes reward) {
    double* total = fitted(row, reward);
    for (Reader values(reward); !values.done(); ++total) {
      *total += values.get<double>();
    }
  }

  void set(std::size_t row, Bytes reward) {
    double* target = fitted(row, reward);
    for (Reader values(reward); !values.done(); ++target) {
      *target = values.get<double>();
    }
  }

  // All rows, for a writer whose rewards are single numbers.
  std::span<double> scalars() {
    const double sample = 0;
    return {fitted(0, std::as_bytes(std::span(&sample, 1))), rows_};
  }

  void clear(std::size_t row) { std::fill_n(&values_[row * width_], width_, 0.0); }
  void clear() { std::ranges::fill(values_, 0.0); }

  [[nodiscard]] std::size_t width() const { return width_; }
  [[nodiscard]] bool is_fixed() const { return is_fixed_; }
  [[nodiscard]] std::span<const double> values() const { return values_; }
  [[nodiscard]] std::span<const double> of(std::size_t row) const {
    return values().subspan(row * width_, width_);
  }

 private:
  double* fitted(std::size_t row, Bytes reward) {
    if (!is_fixed_ || reward.size() != width_ * sizeof(double)) {
      fix_width(row, reward);
    }
    return &values_[row * width_];
  }

  [[gnu::noinline]] void fix_width(std::size_t row, Bytes reward) {
    const std::size_t width = reward.size() / sizeof(double);
    if (width == 0 || reward.size() % sizeof(double) != 0) {
      throw MalformedMessage();
    }
    if (is_fixed_) {
      throw std::invalid_argument("env " + std::to_string(row) + " gave a reward of " +
                                  std::to_string(width) + " values after rewards of " +
                                  std::to_string(width_) +
                                  "; give every reward of a batch the same size");
    }
    width_ = width;
    values_.assign(rows_ * width, 0.0);
    is_fixed_ = true;
  }

  std::size_t rows_;
  std::size_t width_ = 1;
  bool is_fixed_ = false;
  std::vector<double> values_;
};

}  // namespace fastenv
