#include "kernels/kernel.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

#include "kernels/models.hpp"

namespace fastenv::envs {
namespace {

// A run of rows that starts at the start of a block.
struct Task {
  Block* blocks;
  const double* actions;
  std::size_t rows;
  double setting;
  Results results;
};

constexpr std::array<std::string_view, 3> kInstructionSets = {"avx512", "avx2", "portable"};

}  // namespace

struct Routines {
  std::string_view name;
  std::size_t state_size;
  std::size_t observation_size;
  int choices;
  std::size_t rows_per_thread;
  void (*reset)(Block&, std::size_t lane, Generator&);
  void (*observe)(const Block&, std::size_t lane, float*);
  std::array<void (*)(const Task&), kInstructionSets.size()> step;
};

namespace {

// Enough that a helper that comes late still finds some.
constexpr std::size_t kPartsPerThread = 4;

template <typename Model>
constexpr std::size_t kStateSize = std::tuple_size_v<typename Model::State>;

template <typename Model>
constexpr std::size_t kObservationSize = std::tuple_size_v<decltype(Model::observe({}))>;

template <typename Model>
FASTENV_INLINE auto load(const Block& block, std::size_t lane) {
  typename Model::State state{};
#pragma GCC unroll 8
  for (std::size_t index = 0; index < kStateSize<Model>; ++index) {
    state[index] = block.variables[index][lane];
  }
  return state;
}

template <typename Model>
FASTENV_INLINE void store(const typename Model::State& state, Block& block, std::size_t lane) {
#pragma GCC unroll 8
  for (std::size_t index = 0; index < kStateSize<Model>; ++index) {
    block.variables[index][lane] = state[index];
  }
}

template <typename Model>
void reset_one(Block& block, std::size_t lane, Generator& generator) {
  store<Model>(Model::start(generator), block, lane);
}

template <typename Model>
void observe_one(const Block& block, std::size_t lane, float* observation) {
  std::ranges::copy(Model::observe(load<Model>(block, lane)), observation);
}

// One block's results, laid out as the block is.
template <typename Model>
struct alignas(Block) Columns {
  std::array<std::array<float, kBlockRows>, kObservationSize<Model>> observations;
  Lanes rewards;
  Lanes terminated;
};

FASTENV_INLINE void overrule_resting(Lanes& values, const Lanes& at_rest, const double* actions) {
  for (std::size_t lane = 0; lane < kBlockRows; ++lane) {
    const double moved = values[lane];
    const double kept = at_rest[lane];
    values[lane] = std::isnan(actions[lane]) ? kept : moved;
  }
}

// Several plain loops, as compilers give up on vectorising a single long one, and a CPU overlaps
// the rounds of short ones.
template <typename Model>
FASTENV_INLINE void step_block(Block& block, const double* actions, double setting,
                               Columns<Model>& columns) {
  Lanes sines;
  Lanes cosines;
  for (std::size_t lane = 0; lane < kBlockRows; ++lane) {
    const Direction bearing = Model::bearing(load<Model>(block, lane));
    sines[lane] = bearing.sin;
    cosines[lane] = bearing.cos;
  }
  Block next;
  for (std::size_t lane = 0; lane < kBlockRows; ++lane) {
    const Direction bearing{.sin = sines[lane], .cos = cosines[lane]};
    store<Model>(Model::advance(load<Model>(block, lane), bearing, actions[lane], setting), next,
                 lane);
  }
  for (std::size_t index = 0; index < kStateSize<Model>; ++index) {
    overrule_resting(next.variables[index], block.variables[index], actions);
  }
  for (std::size_t lane = 0; lane < kBlockRows; ++lane) {
    const auto after = load<Model>(next, lane);
    const Verdict verdict = Model::judge(load<Model>(block, lane), after, actions[lane], setting);
    columns.rewards[lane] = verdict.reward;
    columns.terminated[lane] = verdict.terminated;
    const auto observation = Model::observe(after);
#pragma GCC unroll 8
    for (std::size_t index = 0; index < kObservationSize<Model>; ++index) {
      columns.observations[index][lane] = observation[index];
    }
  }
  overrule_resting(columns.rewards, {}, actions);
  overrule_resting(columns.terminated, {}, actions);
  for (std::size_t lane = 0; lane < kBlockRows; ++lane) {
    store<Model>(load<Model>(next, lane), block, lane);
  }
}

template <typename Model>
FASTENV_INLINE void write_rows(const Columns<Model>& columns, Results results, std::size_t first,
                               std::size_t count) {
  float* observations = results.observations + (first * kObservationSize<Model>);
  for (std::size_t lane = 0; lane < count; ++lane) {
    for (std::size_t index = 0; index < kObservationSize<Model>; ++index) {
      observations[(lane * kObservationSize<Model>)+index] = columns.observations[index][lane];
    }
  }
  for (std::size_t lane = 0; lane < count; ++lane) {
    results.rewards[first + lane] = columns.rewards[lane];
  }
  for (std::size_t lane = 0; lane < count; ++lane) {
    results.terminated[first + lane] = static_cast<std::uint8_t>(columns.terminated[lane]);
  }
}

template <typename Model>
FASTENV_INLINE void step_rows(const Task task) {
  Columns<Model> columns;
  for (std::size_t first = 0; first < task.rows; first += kBlockRows) {
    step_block(task.blocks[first / kBlockRows], task.actions + first, task.setting, columns);
    if (task.rows - first >= kBlockRows) {
      write_rows(columns, task.results, first, kBlockRows);  // A known count is unrolled.
    } else {
      write_rows(columns, task.results, first, task.rows - first);
    }
  }
}

template <typename Model>
void step_portable(const Task& task) {
  step_rows<Model>(task);
}

#ifdef __x86_64__

template <typename Model>
[[gnu::target("avx2")]] void step_avx2(const Task& task) {
  step_rows<Model>(task);
}

template <typename Model>
[[gnu::target("avx512f,avx512dq,avx512vl,avx512bw")]] void step_avx512(const Task& task) {
  step_rows<Model>(task);
}

template <typename Model>
constexpr decltype(Routines::step) kSteps = {step_avx512<Model>, step_avx2<Model>,
                                             step_portable<Model>};

std::array<bool, kInstructionSets.size()> supported() {
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
  const bool has_avx2 = __builtin_cpu_supports("avx2");
  return {has_avx512, has_avx2, true};
}

#else

template <typename Model>
constexpr decltype(Routines::step) kSteps = {nullptr, nullptr, step_portable<Model>};

std::array<bool, kInstructionSets.size()> supported() { return {false, false, true}; }

#endif

template <typename Model>
constexpr Routines kRoutinesOf = {.name = Model::kName,
                                  .state_size = kStateSize<Model>,
                                  .observation_size = kObservationSize<Model>,
                                  .choices = Model::kChoices,
                                  .rows_per_thread = Model::kRowsPerThread,
                                  .reset = reset_one<Model>,
                                  .observe = observe_one<Model>,
                                  .step = kSteps<Model>};

constexpr std::array kModels = {kRoutinesOf<CartPole>, kRoutinesOf<Pendulum>, kRoutinesOf<Acrobot>,
                                kRoutinesOf<MountainCar>, kRoutinesOf<MountainCarContinuous>};

const Routines* find_model(std::string_view name) {
  for (const Routines& routines : kModels) {
    if (routines.name == name) {
      return &routines;
    }
  }
  throw std::invalid_argument("there is no kernel for " + std::string(name));
}

std::size_t find_instruction_set(std::string_view name) {
  for (std::size_t index = 0; index < kInstructionSets.size(); ++index) {
    if (kInstructionSets[index] == name && supported()[index]) {
      return index;
    }
  }
  throw std::invalid_argument("this CPU has no instruction set " + std::string(name));
}

std::size_t divided_up(std::size_t count, std::size_t size) { return (count + size - 1) / size; }

}  // namespace

std::vector<std::string_view> instruction_sets() {
  std::vector<std::string_view> names;
  for (std::size_t index = 0; index < kInstructionSets.size(); ++index) {
    if (supported()[index]) {
      names.push_back(kInstructionSets[index]);
    }
  }
  return names;
}

Kernel::Kernel(std::string_view model, double setting, std::size_t rows,
               std::string_view instruction_set, std::size_t max_threads)
    : routines_(find_model(model)),
      instruction_set_(find_instruction_set(instruction_set)),
      setting_(setting),
      blocks_(divided_up(rows, kBlockRows)),
      actions_(blocks_.size() * kBlockRows, kRest),
      generators_(rows),
      threads_(std::max<std::size_t>(std::min(rows / routines_->rows_per_thread, max_threads), 1)),
      pool_(threads_ - 1) {}

std::size_t Kernel::observation_size() const { return routines_->observation_size; }

int Kernel::choices() const { return routines_->choices; }

void Kernel::step(Results results) {
  const auto step_range = [&](std::size_t first, std::size_t count) {
    routines_->step[instruction_set_](
        {.blocks = &blocks_[first / kBlockRows],
         .actions = &actions_[first],
         .rows = count,
         .setting = setting_,
         .results = {.observations = results.observations + (first * observation_size()),
                     .rewards = results.rewards + first,
                     .terminated = results.terminated + first}});
  };
  if (threads_ == 1) {
    step_range(0, rows());
    return;
  }
  const std::size_t size = divided_up(blocks_.size(), threads_ * kPartsPerThread) * kBlockRows;
  pool_.run(divided_up(rows(), size), [&](std::size_t part) {
    step_range(part * size, std::min(size, rows() - (part * size)));
  });
}

std::size_t Kernel::block_of(std::size_t row) const {
  if (row >= rows()) {
    throw std::out_of_range("no such env");
  }
  return row / kBlockRows;
}

void Kernel::reset(std::size_t row) {
  Block& block = blocks_[block_of(row)];
  routines_->reset(block, row % kBlockRows, generators_[row]);
}

void Kernel::observe(std::size_t row, float* observation) const {
  routines_->observe(blocks_[block_of(row)], row % kBlockRows, observation);
}

std::vector<double> Kernel::state(std::size_t row) const {
  std::vector<double> state(routines_->state_size);
  for (std::size_t index = 0; index < state.size(); ++index) {
    state[index] = blocks_[block_of(row)].variables[index][row % kBlockRows];
  }
  return state;
}

void Kernel::set_state(std::size_t row, std::span<const double> state) {
  if (state.size() != routines_->state_size) {
    throw std::invalid_argument("the state has the wrong size");
  }
  for (std::size_t index = 0; index < state.size(); ++index) {
    blocks_[block_of(row)].variables[index][row % kBlockRows] = state[index];
  }
}

}  // namespace fastenv::envs
