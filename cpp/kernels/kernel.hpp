// Many envs of one model, stepped together. For use by one thread at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/generator.hpp"
#include "kernels/thread_pool.hpp"

namespace fastenv::envs {

// Those that this CPU can run, fastest first. They all give the same bits.
std::vector<std::string_view> instruction_sets();

// Arrays with one entry per row.
struct Results {
  float* observations;
  double* rewards;
  std::uint8_t* terminated;
};

inline constexpr std::size_t kBlockRows = 32;
inline constexpr std::size_t kMaxStateSize = 4;

using Lanes = std::array<double, kBlockRows>;

// Each state variable of some neighbouring envs, as an array that vector instructions can load.
struct alignas(64) Block {
  std::array<Lanes, kMaxStateSize> variables;
};

struct Routines;

// A kernel knows nothing of episodes: `BulkStepper` tells it which envs to reset and to step.
class Kernel {
 public:
  // The action of an env that stays as it is, with no reward and no flag.
  static constexpr double kRest = std::numeric_limits<double>::quiet_NaN();

  // Uses as many of `max_threads` as `rows` pay for.
  Kernel(std::string_view model, double setting, std::size_t rows, std::string_view instruction_set,
         std::size_t max_threads);

  [[nodiscard]] std::size_t rows() const { return generators_.size(); }
  [[nodiscard]] std::size_t threads() const { return threads_; }
  [[nodiscard]] std::size_t observation_size() const;
  // How many discrete actions there are; 0 if an action is a real number.
  [[nodiscard]] int choices() const;

  [[nodiscard]] std::span<double> actions() { return std::span(actions_).first(rows()); }
  void step(Results results);

  void reset(std::size_t row);
  void observe(std::size_t row, float* observation) const;

  [[nodiscard]] std::vector<double> state(std::size_t row) const;
  void set_state(std::size_t row, std::span<const double> state);
  [[nodiscard]] Generator& generator(std::size_t row) { return generators_.at(row); }

  void stop_threads() { pool_.dismiss(); }

 private:
  [[nodiscard]] std::size_t block_of(std::size_t row) const;

  const Routines* routines_;
  std::size_t instruction_set_;
  double setting_;
  std::vector<Block> blocks_;
  std::vector<double> actions_;  // Padded to whole blocks.
  std::vector<Generator> generators_;
  std::size_t threads_;
  ThreadPool pool_;
};

}  // namespace fastenv::envs
