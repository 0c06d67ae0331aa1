// Where each env of a pool is, and the order in which they became ready. Not thread safe.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <vector>

namespace fastenv {

class Roster {
 public:
  enum class State : std::uint8_t {
    kIdle,   // It awaits a command.
    kBusy,   // Its shard has the command.
    kHeld,   // Its rows are unfinished or unwanted, and the engine must decide what follows.
    kReady,  // Its rows are queued to be handed out.
  };

  explicit Roster(std::size_t envs) : states_(envs) {}

  // `rows` is how many the env owns, the same on every call.
  void move(std::uint32_t env, std::size_t rows, State state) {
    State& current = states_.at(env);
    if (current == State::kReady) {
      if (ready_.front() == env) {
        ready_.pop_front();
      } else {
        ready_.erase(std::ranges::find(ready_, env));
      }
    }
    if (state == State::kReady) {
      ready_.push_back(env);
    }
    rows_[static_cast<std::size_t>(current)] -= rows;
    rows_[static_cast<std::size_t>(state)] += rows;
    current = state;
  }

  // Makes an env ready, ahead of all others.
  void put_first(std::uint32_t env, std::size_t rows) {
    move(env, rows, State::kReady);
    ready_.pop_back();
    ready_.push_front(env);
  }

  [[nodiscard]] State state(std::size_t env) const { return states_.at(env); }
  [[nodiscard]] const std::vector<State>& states() const { return states_; }
  [[nodiscard]] const std::deque<std::uint32_t>& ready() const { return ready_; }

  // For any state but kIdle.
  [[nodiscard]] std::size_t rows_in(State state) const {
    return rows_[static_cast<std::size_t>(state)];
  }

 private:
  std::vector<State> states_;
  std::deque<std::uint32_t> ready_;
  std::array<std::size_t, 4> rows_{};
};

}  // namespace fastenv
